"""Images and labels from an `.npz` file, and their augmentation."""

import keras
import numpy as np
from keras import ops


def load(path, validation):
    """Training data, and data to judge on: the test set, or `validation` training images."""
    with np.load(path) as file:
        x, y, x_test, y_test = (file[key] for key in ("x_train", "y_train", "x_test", "y_test"))
    if x.ndim == 3:
        x, x_test = x[..., None], x_test[..., None]
    y, y_test = y.reshape(-1).astype("int32"), y_test.reshape(-1).astype("int32")
    if not validation:
        return (x, y), (x_test, y_test)
    # The same split for every seed, so that runs can be compared.
    held, kept = np.split(np.random.default_rng(0).permutation(len(x)), [validation])
    return (x[kept], y[kept]), (x[held], y[held])


class WholeBatches(keras.utils.PyDataset):
    """Shuffled batches of one size, since a short last batch would be compiled separately."""

    def __init__(self, x, y, batch_size, seed):
        super().__init__()
        self.x, self.y, self.batch_size = x, y, batch_size
        self.generator = np.random.default_rng(seed)
        self.on_epoch_end()

    def __len__(self):
        return len(self.x) // self.batch_size

    def __getitem__(self, index):
        rows = self.order[index * self.batch_size : (index + 1) * self.batch_size]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        self.order = self.generator.permutation(len(self.x))


@keras.saving.register_keras_serializable("snapshot_paper")
class CropAndFlip(keras.layers.Layer):
    """Pads with zeros, and then crops and flips each image in its own way, on the device."""

    def __init__(self, padding=4, **kwargs):
        super().__init__(**kwargs)
        self.padding = padding
        self.seeds = keras.random.SeedGenerator()

    def call(self, images, training=False):
        if not training:
            return images
        count, (height, width), pad = ops.shape(images)[0], images.shape[1:3], self.padding
        offsets = keras.random.randint((2, count, 1), 0, 2 * pad + 1, seed=self.seeds)
        flipped = keras.random.uniform((count, 1), dtype="float32", seed=self.seeds) < 0.5
        rows = offsets[0] + ops.arange(height)
        columns = offsets[1] + ops.where(flipped, width - 1 - ops.arange(width), ops.arange(width))
        images = ops.pad(images, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
        images = ops.take_along_axis(images, rows[:, :, None, None], axis=1)
        return ops.take_along_axis(images, columns[:, None, :, None], axis=2)

    def compute_output_shape(self, input_shape):
        return input_shape
