"""Turning the members' outputs into the ensemble's."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_snapshot.ground import backend, internals
from keras_snapshot.ground.output_kinds import Output


class Combine(keras.layers.Layer):
    """Combines one output of every member. A layer, so that Keras carries its mask along."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.supports_masking = True
        self.built = True

    def call(self, values: list[Any], *, shares: Sequence[float], output: Output) -> Any:
        dtype = keras.backend.standardize_dtype(values[0].dtype)
        if not keras.backend.is_float_dtype(dtype):
            return _vote(values, shares)
        logits = [internals.hidden_logits(value) for value in values]
        if output.kind in ("softmax_logits", "sigmoid_logits"):
            return ops.cast(_logits_of_mean(values, shares, output), dtype)
        terms = [_widened(value) * share for value, share in zip(values, shares, strict=True)]
        mean = ops.cast(functools.reduce(ops.add, terms), dtype)
        probabilities = output.kind in ("softmax", "sigmoid")
        if probabilities and backend.losses_read_hidden_logits() and logits[0] is not None:
            # Without them the loss would clip at 16.1, where the model's own does not.
            hidden = _logits_of_mean(logits, shares, output)
            internals.set_hidden_logits(mean, ops.cast(hidden, dtype))
        return mean

    def compute_mask(self, values: list[Any], mask: Any = None) -> Any:
        return mask and mask[-1]


def _logits_of_mean(logits: list[Any], shares: Sequence[float], output: Output) -> Any:
    """The logits of the mean probability, found without leaving the log domain."""

    def log_mean(logs: list[Any]) -> Any:
        terms = [log + math.log(share) for log, share in zip(logs, shares, strict=True)]
        return ops.logsumexp(ops.stack(terms), axis=0)

    logits = [_widened(value) for value in logits]
    if output.kind in ("softmax", "softmax_logits"):
        return log_mean([ops.log_softmax(value, axis=output.axis) for value in logits])
    for_it = log_mean([ops.log_sigmoid(value) for value in logits])
    return for_it - log_mean([ops.log_sigmoid(-value) for value in logits])


def _vote(values: list[Any], shares: Sequence[float]) -> Any:
    """The value with the most weight behind it, for labels and ids, which have no mean."""
    stacked = ops.stack(values)
    weights = ops.reshape(
        ops.convert_to_tensor(shares, "float32"), (-1,) + (1,) * len(values[0].shape)
    )
    winner, most = values[0], 0.0
    for value in values:  # Oldest first, so that the newest wins a tie.
        support = ops.sum(ops.cast(stacked == value, "float32") * weights, axis=0)
        winner, most = ops.where(support >= most - 1e-6, value, winner), ops.maximum(support, most)
    return winner


def _widened(value: Any) -> Any:
    return ops.cast(value, keras.backend.result_type(value.dtype, "float32"))
