"""Turning the members' outputs into the ensemble's."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.compat import backend, layer_utils
from keras_snapshot.scoring import predictions
from keras_snapshot.scoring.signature import Output

_LOG_OF_NOTHING = -1e4  # For a class ruled out by a logit of minus infinity: 0 * inf is NaN.


def combined(values: list[Any], shares: Sequence[float], output: Output, temperature: float) -> Any:
    """One output of the ensemble, from that of every member. It has the newest one's mask."""
    if keras.backend.is_float_dtype(values[0].dtype):
        result = tempered(mean_of(values, shares, output), output, temperature)
    else:
        result = _vote(values, shares)
    return layer_utils.with_mask(result, layer_utils.mask_of(values[-1]))


def plain_mean(results: list[Any], shares: Sequence[float]) -> Any:
    """The mean, or the vote, of each tensor in the members' `results`, whatever it stands for."""

    def of_tensor(*values: Any) -> Any:
        return combined(list(map(ops.convert_to_tensor, values)), shares, Output("", "values"), 1)

    return keras.tree.map_structure(of_tensor, *results)


def as_logits(value: Any, output: Output) -> Any:
    """The logits of an output that has classes. Those of probabilities are finite."""
    near_zero, near_one = predictions.ROUNDED_AWAY[keras.backend.standardize_dtype(value.dtype)]
    value = widened(value)
    if output.is_logits:
        return value
    logs = ops.log(ops.maximum(value, near_zero))
    if output.is_sigmoid:
        return logs - ops.log(ops.maximum(1 - value, near_one))
    return logs


def log_probabilities(value: Any, output: Output, temperature: float = 1.0) -> Any:
    """Of an output that has classes: with those last, and two of them for a sigmoid."""
    logits = as_logits(finite(value) if output.is_logits else value, output) / temperature
    if output.is_sigmoid:
        logs = ops.log_sigmoid(ops.stack([-logits, logits], axis=-1))
    else:
        logs = ops.log_softmax(ops.moveaxis(logits, output.axis, -1), axis=-1)
    return ops.maximum(logs, _LOG_OF_NOTHING)


def finite(logits: Any) -> Any:
    """`logits` with a finite number for each infinite one, whose gradient would be NaN."""
    return ops.where(ops.isinf(logits), ops.sign(logits) * -_LOG_OF_NOTHING, logits)


def mean_of(
    values: list[Any], shares: Sequence[float], output: Output, with_logits: bool = True
) -> Any:
    """The mean of real `values`, as suits their kind, `with_logits` behind it as Keras has them."""
    dtype = values[0].dtype
    if output.is_logits:
        return ops.cast(_logits_of_mean(values, shares, output), dtype)
    terms = [widened(value) for value in values]
    if len(set(shares)) == 1:
        mean = functools.reduce(operator.add, terms) * shares[0]
    else:
        mean = functools.reduce(operator.add, map(operator.mul, terms, shares))
    mean = ops.cast(mean, dtype)
    logits = [layer_utils.hidden_logits(value) for value in values]
    with_logits = with_logits and output.has_classes
    if (
        with_logits
        and backend.losses_read_hidden_logits()
        and all(one is not None for one in logits)
    ):
        # Without them the loss would clip at 16.1, where the model's own does not.
        hidden = _logits_of_mean(logits, shares, output)
        layer_utils.set_hidden_logits(mean, ops.cast(hidden, dtype))
    return mean


def tempered(mean: Any, output: Output, temperature: float) -> Any:
    """`mean` with its logits divided by `temperature`, which keeps its classes in order.

    The result is not narrowed to half precision, in which close classes would come to tie.
    """
    if temperature == 1:
        return mean
    logits = as_logits(mean, output) / temperature
    is_sigmoid = output.is_sigmoid
    if not is_sigmoid:  # The members may give log probabilities.
        logits = ops.log_softmax(logits, axis=output.axis)
    if output.is_logits:
        return logits
    result = ops.sigmoid(logits) if is_sigmoid else ops.exp(logits)
    if backend.losses_read_hidden_logits():
        layer_utils.set_hidden_logits(result, logits)
    return result


def _logits_of_mean(logits: list[Any], shares: Sequence[float], output: Output) -> Any:
    """The logits of the mean probability, found without leaving the log domain."""
    stacked = widened(ops.stack(logits))
    if not output.is_sigmoid:
        return log_mean(ops.log_softmax(stacked, axis=output.axis + (output.axis >= 0)), shares)
    return log_mean(ops.log_sigmoid(stacked), shares) - log_mean(ops.log_sigmoid(-stacked), shares)


def log_mean(logs: Any, shares: Sequence[float]) -> Any:
    """The log of the mean probability, from the members' stacked `logs`."""
    if len(shares) == 1:  # Which also spares a class that is ruled out a gradient of NaN.
        return logs[0]
    return ops.logsumexp(logs + by_member(list(map(math.log, shares)), logs, logs.dtype), axis=0)


def _vote(values: list[Any], shares: Sequence[float]) -> Any:
    """The value with the most weight behind it, for labels and ids, which have no mean."""
    stacked = ops.stack(values)
    weights = by_member(shares, stacked, "float32")
    winner, most = values[0], 0.0
    for value in values:  # Oldest first, so that the newest wins a tie.
        support = ops.sum(ops.cast(stacked == value, "float32") * weights, axis=0)
        winner, most = ops.where(support >= most - 1e-6, value, winner), ops.maximum(support, most)
    return winner


def by_member(numbers: Sequence[float], stacked: Any, dtype: Any) -> Any:
    """One number for each member, shaped to go with their `stacked` outputs."""
    return ops.convert_to_tensor(
        np.reshape(numbers, (-1,) + (1,) * (len(stacked.shape) - 1)), dtype
    )


def widened(value: Any) -> Any:
    """`value` in at least single precision, in which a sum of many members does not stall."""
    is_half = keras.backend.standardize_dtype(value.dtype) in ("float16", "bfloat16")
    return ops.cast(value, "float32") if is_half else value
