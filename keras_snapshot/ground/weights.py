"""One quick look at a model's weights."""

import zlib
from collections.abc import Iterable

import keras
import numpy as np

_SAMPLE = 1024


def inspect(weights: Iterable[keras.Variable]) -> tuple[int, str | None]:
    """A number that tells these values from a later step's, and the first weight not finite."""
    fingerprint, broken = 0, None
    for weight in weights:
        if not keras.backend.is_float_dtype(weight.dtype):
            continue
        values = np.asarray(weight.numpy())
        sample = values.ravel()[:: max(values.size // _SAMPLE, 1)].astype("<f4")
        fingerprint += zlib.crc32(sample.tobytes())  # A sum, so that the order does not count.
        # An attention mask may be kept as a constant with minus infinity in it.
        if not (np.isfinite(values).all() or (not weight.trainable and (values < np.inf).all())):
            broken = broken or weight.path
    return fingerprint % 2**32, broken
