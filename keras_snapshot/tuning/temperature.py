"""The temperature with the least log loss, on plain arrays."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from keras_snapshot.ground import predictions, probabilities
from keras_snapshot.ground.predictions import Predictions
from keras_snapshot.ground.probabilities import Array

_LIMIT = 100.0  # Temperatures are sought from 1 / _LIMIT to _LIMIT.


@dataclasses.dataclass(frozen=True)
class _Logits:
    logits: Array  # `(rows, classes)`, with 0 the largest in each row.
    weights: Array
    at_labels: float  # The weighted sum of the logits of the true classes.


def fit_temperature(parts: Iterable[Predictions], shares: Sequence[float] | Array) -> float:
    """The `T` for which `softmax(log(mean) / T)` has the least log loss, or 1 if none has."""
    from scipy import optimize

    held = predictions.held(_logits(part, shares) for part in parts)

    @functools.cache
    def slope(log_inverse: float) -> float:
        """Of the loss against 1 / T. The loss is convex in that, so it has one root at most."""
        total = 0.0
        for part in held:
            # Below this bound the powers are denormal numbers, which are slow, and add nothing.
            powers = np.exp(np.maximum(part.logits * math.exp(log_inverse), -80))
            powers[powers < 1e-34] = 0
            expected = np.einsum("rk,rk->r", powers, part.logits) / powers.sum(axis=-1)
            total += float(expected @ part.weights) - part.at_labels
        return total

    bound = math.log(_LIMIT)
    if slope(-bound) < 0 < slope(bound):
        return math.exp(-optimize.brentq(slope, -bound, bound, xtol=1e-5))
    if slope(-bound) >= 0:
        cause = "does no better than chance on this data. Check that the labels are the right ones"
    else:
        cause = "makes no errors to learn from on this data. Use more data, unseen in training"
    warnings.warn(f"No temperature fits, so it is 1: the ensemble {cause}.", stacklevel=3)
    return 1.0


def _logits(part: Predictions, shares: Sequence[float] | Array) -> _Logits:
    counted = part.weights > 0
    logs = np.log(probabilities.pooled(part.values, shares)[counted])
    logits = (logs - logs.max(axis=-1, keepdims=True)).astype(np.float32)
    weights = part.weights[counted]
    return _Logits(logits, weights, float((logits * part.targets[counted]).sum(axis=-1) @ weights))
