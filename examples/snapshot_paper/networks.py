"""The networks. Each takes raw pixels and gives class probabilities."""

from functools import partial

import keras
import numpy as np
from keras import layers

from examples.snapshot_paper.augmentation import CropAndFlip


def convolution(x, filters, size=3, strides=1, padding="same"):
    options = {"use_bias": False, "kernel_initializer": "he_normal"}
    return layers.Conv2D(filters, size, strides, padding, **options)(x)


def normalized(x):
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)


def activated(x):
    return layers.ReLU()(normalized(x))


def dropped(x, rate):
    return layers.Dropout(rate)(x) if rate else x


def convnet(x, dropout):
    """Two convolutions and a dense layer: small enough for a CPU."""
    for filters in (16, 32):
        x = activated(layers.MaxPooling2D()(convolution(x, filters)))
    return dropped(activated(layers.Dense(128, use_bias=False)(layers.Flatten()(x))), dropout)


def cifar_convnet(x, dropout):
    """Three convolutions, and no hidden dense layer."""
    for filters in (32, 64, 128):
        x = activated(layers.MaxPooling2D()(convolution(x, filters)))
    return dropped(layers.Flatten()(x), dropout)


def mlp(x, dropout):
    """Three dense layers, for rows of a table."""
    x = layers.Flatten()(x)
    for _ in range(3):
        x = dropped(activated(layers.Dense(128, use_bias=False)(x)), dropout)
    return x


def resnet(x, dropout, depth, width=1):
    """He et al. (2016), for CIFAR: three stages of basic blocks, with zero-padded shortcuts."""
    x = activated(convolution(x, 16 * width))
    for filters in (16 * width, 32 * width, 64 * width):
        for _ in range((depth - 2) // 6):
            if added := filters - x.shape[-1]:
                shortcut = layers.MaxPooling2D(pool_size=1, strides=2)(x)
                shortcut = keras.ops.pad(shortcut, [(0, 0), (0, 0), (0, 0), (0, added)])
                # With a stride, "same" pads one side only, a pixel off from the shortcut.
                x = convolution(layers.ZeroPadding2D()(x), filters, strides=2, padding="valid")
            else:
                shortcut, x = x, convolution(x, filters)
            x = normalized(convolution(dropped(activated(x), dropout), filters))
            x = layers.ReLU()(layers.Add()([x, shortcut]))
    return layers.GlobalAveragePooling2D()(x)


def preactivation_blocks(x, dropout, filters_and_strides):
    for filters, strides in filters_and_strides:
        start = activated(x)
        shortcut = x if x.shape[-1] == filters else convolution(start, filters, 1, strides)
        x = dropped(activated(convolution(start, filters, 3, strides)), dropout)
        x = layers.Add()([convolution(x, filters), shortcut])
    return layers.GlobalAveragePooling2D()(activated(x))


def wide_resnet16_4(x, dropout):
    """Zagoruyko and Komodakis (2016): three stages of two pre-activation blocks."""
    blocks = [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)]
    return preactivation_blocks(convolution(x, 16), dropout, blocks)


def small_resnet(x, dropout):
    """The last stage of a Wide-ResNet, on a strided stem: its stand-in on a CPU."""
    return preactivation_blocks(convolution(x, 32, 6, 4), dropout, [(64, 2), (64, 1)])


def densenet(x, dropout, depth, growth):
    """Huang et al. (2017): three dense blocks, with no bottleneck and no compression."""
    x = convolution(x, 16)
    for block in range(3):
        if block:
            x = dropped(convolution(activated(x), x.shape[-1], 1), dropout)
            x = layers.AveragePooling2D(2)(x)
        for _ in range((depth - 4) // 3):
            x = layers.Concatenate()([x, dropped(convolution(activated(x), growth), dropout)])
    return layers.GlobalAveragePooling2D()(activated(x))


def resnet50(x, dropout):
    options = {"weights": None, "include_top": False, "pooling": "avg"}
    return dropped(keras.applications.ResNet50(input_shape=x.shape[1:], **options)(x), dropout)


NETWORKS = {
    "resnet110": partial(resnet, depth=110),
    "wide_resnet32": partial(resnet, depth=32, width=4),
    "densenet40": partial(densenet, depth=40, growth=12),
    "densenet100": partial(densenet, depth=100, growth=24),
    "resnet50": resnet50,
    "resnet20": partial(resnet, depth=20),
    "wide_resnet16_4": wide_resnet16_4,
    "small_resnet": small_resnet,
    "cifar_convnet": cifar_convnet,
    "convnet": convnet,
    "mlp": mlp,
}


def build(name, sample, num_classes, *, augment, dropout, l2, margin=0):
    """The network `name`, with its inputs standardized as for the images in `sample`.

    It sees crops that are smaller than those images by `margin` on every side.
    """
    inputs = keras.Input(sample.shape[1:], dtype=sample.dtype.name, name="image")
    mean, deviation = (of(sample, axis=(0, 1, 2), dtype="float64") for of in (np.mean, np.std))
    scale = 1 / np.where(deviation > 0, deviation, 1)
    x = layers.Rescaling(scale.tolist(), (-mean * scale).tolist(), dtype="float32")(inputs)
    if augment:
        x = CropAndFlip(0 if margin else 4, margin)(x)
    elif margin:
        x = layers.Cropping2D(margin)(x)
    x = NETWORKS[name](x, dropout)
    model = keras.Model(
        inputs, layers.Dense(num_classes, "softmax", dtype="float32", name="label")(x)
    )
    # The paper adds l2 times each weight to its gradient. Keras's `weight_decay` is not that.
    for weight in model.trainable_weights:
        weight.regularizer = keras.regularizers.L2(l2 / 2)
    return model
