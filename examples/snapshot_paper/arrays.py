"""Labelled images in memory, and their order in training."""

import dataclasses
import functools
import zlib

import keras
import numpy as np


@dataclasses.dataclass
class Arrays:
    images: np.ndarray
    labels: np.ndarray
    margin = 0  # The network sees the whole image.

    def __len__(self):
        return len(self.labels)

    def checksum(self):
        return zlib.crc32(np.ascontiguousarray(self.images), zlib.crc32(self.labels.tobytes()))

    def sample(self):
        """A few thousand images, for their shape and statistics."""
        return self.images[:: max(len(self) // 5000, 1)]

    def divided(self, held_out, kept):
        """`kept` images, and `held_out` others. They are the same for every seed."""
        if (held_out, kept) == (0, len(self)):
            return self, None
        order = np.random.default_rng(0).permutation(len(self))
        parts = order[held_out : held_out + kept], order[:held_out]
        return tuple(Arrays(self.images[rows], self.labels[rows]) for rows in parts)

    def for_training(self, batch_size, seed, epochs):
        """Endless batches that begin with the range `epochs`. An epoch's order is its own."""
        return _Batches(self, batch_size, seed, epochs.start)

    def for_validation(self, batch_size):
        """Arguments of `fit`."""
        return {"validation_data": (self.images, self.labels), "validation_batch_size": batch_size}

    def for_judging(self, batch_size):
        """Arguments of `evaluate`."""
        return {"x": self.images, "y": self.labels, "batch_size": batch_size}


class _Batches(keras.utils.PyDataset):
    """Batches of one size, since a short last batch would be compiled separately."""

    num_batches = None

    def __init__(self, data, batch_size, seed, first_epoch):
        super().__init__()
        self.data, self.batch_size, self.first_epoch = data, batch_size, first_epoch
        self.order = functools.lru_cache(1)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(data))
        )

    def __getitem__(self, index):
        epoch, batch = divmod(index, len(self.data) // self.batch_size)
        rows = self.order(self.first_epoch + epoch)[batch * self.batch_size :][: self.batch_size]
        return self.data.images[rows], self.data.labels[rows]
