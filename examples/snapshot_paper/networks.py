"""The networks. Each takes raw pixels and gives class probabilities."""

import keras
from keras import layers

from examples.snapshot_paper.data import CropAndFlip


def convolution(x, filters, size=3, strides=1):
    options = {"padding": "same", "use_bias": False, "kernel_initializer": "he_normal"}
    return layers.Conv2D(filters, size, strides, **options)(x)


def activated(x):
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x))


def dropped(x, rate):
    return layers.Dropout(rate)(x) if rate else x


def convnet(x, dropout):
    """Two convolutions and a dense layer: small enough for a CPU."""
    for filters in (16, 32):
        x = activated(layers.MaxPooling2D()(convolution(x, filters)))
    return dropped(activated(layers.Dense(128, use_bias=False)(layers.Flatten()(x))), dropout)


def wide_resnet16_4(x, dropout):
    """Zagoruyko and Komodakis (2016): three stages of two pre-activation blocks."""
    x = convolution(x, 16)
    for filters, strides in [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)]:
        start = activated(x)
        shortcut = x if x.shape[-1] == filters else convolution(start, filters, 1, strides)
        x = dropped(activated(convolution(start, filters, 3, strides)), dropout)
        x = layers.Add()([convolution(x, filters), shortcut])
    return layers.GlobalAveragePooling2D()(activated(x))


NETWORKS = {"convnet": convnet, "wide_resnet16_4": wide_resnet16_4}


def build(name, images, num_classes, *, augment, dropout, l2):
    """The network `name`, with its inputs standardized as for `images`."""
    inputs = keras.Input(images.shape[1:], dtype=images.dtype.name, name="image")
    sample = images[:: max(len(images) // 5000, 1)]
    mean, deviation = sample.mean(axis=(0, 1, 2)), sample.std(axis=(0, 1, 2))
    x = layers.Rescaling((1 / deviation).tolist(), (-mean / deviation).tolist(), dtype="float32")(
        inputs
    )
    x = NETWORKS[name](CropAndFlip()(x) if augment else x, dropout)
    model = keras.Model(
        inputs, layers.Dense(num_classes, "softmax", dtype="float32", name="label")(x)
    )
    # The paper adds l2 times each weight to its gradient. Keras's `weight_decay` is not that.
    for weight in model.trainable_weights:
        weight.regularizer = keras.regularizers.L2(l2 / 2)
    return model
