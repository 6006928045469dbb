"""The paper's complex-valued convnet."""

import keras
from keras import layers, ops

PAPER_WIDTHS = (16, 64, 256, 256)
SMALLEST_SIDE = 48  # The four stages leave one pixel of it.


def modulus(parts):
    """The absolute values of complex channels, given as the real parts and then the imaginary."""
    real, imaginary = ops.split(parts, 2, axis=-1)
    return ops.sqrt(real * real + imaginary * imaginary + 1e-12)  # The root has no slope at 0.


def build(image_shape, num_classes, widths):
    """A model from images with pixels in [0, 1] to logits."""
    images = keras.Input(image_shape)
    x = images - ops.mean(images, axis=(1, 2, 3), keepdims=True)
    deviation = ops.sqrt(ops.mean(x * x, axis=(1, 2, 3)))
    # Half the variance for each part, so that a stage keeps the size of its input.
    initializer = {"class_name": "VarianceScaling", "config": {"scale": 0.5}}
    for width, size in zip(widths, (5, 3, 3, 3), strict=True):
        # A stage's input is real, so a complex filter is two real ones.
        x = layers.Conv2D(2 * width, size, use_bias=False, kernel_initializer=initializer)(x)
        x = layers.AveragePooling2D(2)(modulus(x))
    features = layers.Concatenate()([layers.Flatten()(x), deviation[:, None]])
    return keras.Model(images, layers.Dense(num_classes)(features))
