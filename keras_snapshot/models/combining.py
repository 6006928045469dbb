"""Turning the members' outputs into the ensemble's."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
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
        terms = [_widened(value) for value in values]
        if len(set(shares)) == 1:
            mean = functools.reduce(operator.add, terms) * shares[0]
        else:
            mean = functools.reduce(operator.add, map(operator.mul, terms, shares))
        mean = ops.cast(mean, dtype)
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
    stacked = _widened(ops.stack(logits))
    log_shares = _by_member([math.log(share) for share in shares], stacked, stacked.dtype)

    def log_mean(logs: Any) -> Any:
        return ops.logsumexp(logs + log_shares, axis=0)

    if output.kind in ("softmax", "softmax_logits"):
        return log_mean(ops.log_softmax(stacked, axis=output.axis + (output.axis >= 0)))
    return log_mean(ops.log_sigmoid(stacked)) - log_mean(ops.log_sigmoid(-stacked))


def _vote(values: list[Any], shares: Sequence[float]) -> Any:
    """The value with the most weight behind it, for labels and ids, which have no mean."""
    stacked = ops.stack(values)
    weights = _by_member(shares, stacked, "float32")
    winner, most = values[0], 0.0
    for value in values:  # Oldest first, so that the newest wins a tie.
        support = ops.sum(ops.cast(stacked == value, "float32") * weights, axis=0)
        winner, most = ops.where(support >= most - 1e-6, value, winner), ops.maximum(support, most)
    return winner


def _by_member(numbers: Sequence[float], stacked: Any, dtype: Any) -> Any:
    """One number for each member, shaped to go with their `stacked` outputs."""
    return ops.convert_to_tensor(
        np.reshape(numbers, (-1,) + (1,) * (len(stacked.shape) - 1)), dtype
    )


def _widened(value: Any) -> Any:
    """`value` in at least single precision, in which a sum of many members does not stall."""
    is_half = keras.backend.standardize_dtype(value.dtype) in ("float16", "bfloat16")
    return ops.cast(value, "float32") if is_half else value
