"""From the unreduced terms of a loss to the moments of one loss for each sample."""

import functools
from typing import Any

from keras import ops

from keras_snapshot.ground.backend import replica_sums, scalars
from keras_snapshot.ground.backend.loss_taps import LossTerm
from keras_snapshot.training.rolloff.moments import Moments


def moments(terms: list[LossTerm]) -> Moments:
    """The moments over all replicas. A sample that is all masked or of no weight is left out."""
    losses, counted = _of_all_outputs(terms)
    count = ops.shape(losses)[0] if counted is None else ops.sum(ops.cast(counted, scalars.DTYPE))
    sums = replica_sums.summed(scalars.pack([count, scalars.number(ops.sum(losses))]))
    count, total = scalars.unpack(sums)
    mean = scalars.divide_no_nan(total, count)
    # A second pass: at a poor start the losses are too alike for a difference of squares.
    deviations = losses - mean if counted is None else ops.where(counted, losses - mean, 0.0)
    squares = scalars.number(replica_sums.summed(ops.sum(deviations * deviations)))
    return Moments(count, mean, scalars.divide_no_nan(squares, count))


def _of_all_outputs(terms: list[LossTerm]) -> tuple[Any, Any]:
    """Each sample's loss, and which samples count, or `None` if all do."""
    parts, flags = map(list, zip(*map(_of_one_output, terms), strict=True))
    if len({part.shape[0] for part in parts} - {None}) > 1:
        rows = {term.name: part.shape[0] for term, part in zip(terms, parts, strict=True)}
        raise ValueError(
            f"The losses of a sample cannot be added up, since their numbers of rows are {rows}. "
            "Have each loss keep the batch as its first axis."
        )
    if len({term.is_sum for term in terms}) > 1:  # A mean weighs each sample less than a sum does.
        rows = ops.cast(ops.shape(parts[0])[0], scalars.DTYPE)
        parts = [p if term.is_sum else p / rows for term, p in zip(terms, parts, strict=True)]
    losses = functools.reduce(ops.add, parts)
    if any(flag is None for flag in flags):
        return losses, None
    return losses, functools.reduce(ops.logical_or, flags)


def _of_one_output(term: LossTerm) -> tuple[Any, Any]:
    values = None if term.values is None else _constant(term.values)
    if values is None or not len(values.shape):
        raise ValueError(
            f"The variation of '{term.name}' cannot be measured: it is one number for the whole "
            "batch. Give a loss for each sample, with the batch as its first axis, and leave the "
            "mean to Keras. A `keras.Loss` returns these from `call`."
        )
    factors = [_constant(one) for one in (term.sample_weight, *term.masks) if one is not None]
    rank = max(len(one.shape) for one in (values, *factors))
    values, axes = _with_rank(values, rank), tuple(range(1, rank))
    if term.loss_weight is not None:
        factors.append(_constant(term.loss_weight))
    if not factors:
        reduce = ops.sum if term.is_sum else ops.mean
        return reduce(values, axes) if axes else values, None
    weights = functools.reduce(ops.multiply, [_with_rank(one, rank) for one in factors])
    values = values * weights
    counted = ops.broadcast_to(ops.not_equal(weights, 0), ops.shape(values))
    values = ops.where(counted, values, 0.0)  # Padding may have any loss, even NaN.
    if not axes:
        return values, counted
    totals, sizes = ops.sum(values, axes), ops.sum(ops.cast(counted, scalars.DTYPE), axes)
    return totals if term.is_sum else ops.divide_no_nan(totals, sizes), sizes > 0


def _constant(values: Any) -> Any:
    return ops.cast(ops.stop_gradient(ops.convert_to_tensor(values)), scalars.DTYPE)


def _with_rank(tensor: Any, rank: int) -> Any:
    for _ in range(rank - len(tensor.shape)):
        tensor = ops.expand_dims(tensor, -1)
    return tensor
