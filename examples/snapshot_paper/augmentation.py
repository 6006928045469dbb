"""The paper's augmentation, as a layer, so that it runs on the device."""

import keras
from keras import ops


@keras.saving.register_keras_serializable("snapshot_paper")
class CropAndFlip(keras.layers.Layer):
    """Pads with zeros, and then crops and flips each image in its own way.

    The crops are smaller than the image by `margin` on every side. Outside training, the layer
    takes the middle one. Keras's `RandomCrop` would crop a whole batch at one place.
    """

    def __init__(self, padding=4, margin=0, **kwargs):
        super().__init__(**kwargs)
        self.padding, self.margin = padding, margin
        self.seeds = keras.random.SeedGenerator()

    def call(self, images, training=False):
        _, height, width, channels = self.compute_output_shape(images.shape)
        count, pad, margin = ops.shape(images)[0], self.padding, self.margin
        if not training:
            return images[:, margin : margin + height, margin : margin + width]
        offsets = keras.random.randint((2, count, 1), 0, 2 * (pad + margin) + 1, seed=self.seeds)
        flipped = keras.random.uniform((count, 1), dtype="float32", seed=self.seeds) < 0.5
        images = ops.pad(images, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
        rows = offsets[0] + ops.arange(height) + ops.arange(count)[:, None] * images.shape[1]
        columns = offsets[1] + ops.where(flipped, width - 1 - ops.arange(width), ops.arange(width))
        # One gather of whole pixels: `take_along_axis` would need an index for every channel.
        pixels = rows[:, :, None] * images.shape[2] + columns[:, None, :]
        return ops.take(ops.reshape(images, (-1, channels)), pixels, axis=0)

    def compute_output_shape(self, input_shape):
        count, height, width, channels = input_shape
        return count, height - 2 * self.margin, width - 2 * self.margin, channels
