"""The moments of a batch's per-sample losses, and their coefficient of variation."""

import functools
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_snapshot.compat import distribution
from keras_snapshot.compat.train_step import LossTerm
from keras_snapshot.momentum import scalars
from keras_snapshot.momentum.scalars import DTYPE

MAX_CV = 1e6  # What losses that differ, with a mean of zero, come to.
_DECAY = 0.9  # Of the running moments, for each batch.


class Moments(NamedTuple):
    """Of the losses of some samples. The variance divides by `count`, as NumPy's does."""

    count: Any
    mean: Any
    variance: Any

    def is_usable(self) -> Any:
        return (self.count > 0) & scalars.is_finite(self.mean + self.variance)

    def pooled_with(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        share, gap = scalars.divide_no_nan(other.count, count), other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance
        return Moments(count, self.mean + share * gap, variance + share * (1 - share) * gap * gap)


class Running(NamedTuple):
    """Moments over recent batches. All start at zero."""

    weight: Any  # Rises to 1, and makes up for that start.
    mean: Any
    last_mean: Any
    squared_cv: Any


def variation(batch: Moments, running: keras.Variable) -> Any:
    """The CV of `batch`, which joins the `Running` moments that stand in for a batch of one."""
    before = Running(*scalars.unpack(running))
    weight = _DECAY * before.weight + (1 - _DECAY)
    gain = (1 - _DECAY) / weight
    mean = before.mean + gain * (batch.mean - before.mean)
    # Half the squared change from one loss to the next estimates their variance. Deviations from
    # the running mean, which lags, would take a steep descent for noise.
    change = scalars.where(before.weight > 0, batch.mean - before.last_mean, 0.0)
    alone = batch.count == 1
    deviation = scalars.sqrt(scalars.where(alone, change * change / 2, batch.variance))
    level = scalars.maximum(abs(scalars.where(alone, mean, batch.mean)), deviation / MAX_CV)
    cv = scalars.divide_no_nan(deviation, level)
    squared_cv = before.squared_cv + gain * (cv * cv - before.squared_cv)
    usable = batch.is_usable() & scalars.is_finite(cv)
    scalars.store(running, Running(weight, mean, batch.mean, squared_cv), only_if=usable)
    return scalars.where(alone, scalars.sqrt(squared_cv), cv)


def moments_of(terms: list[LossTerm]) -> Moments:
    """The moments over all replicas. A sample that is all masked or of no weight is left out."""
    losses, counted = _of_all_outputs(terms)
    count = ops.shape(losses)[0] if counted is None else ops.sum(ops.cast(counted, DTYPE))
    sums = distribution.sum_over_replicas(scalars.pack([count, scalars.number(ops.sum(losses))]))
    count, total = scalars.unpack(sums)
    mean = scalars.divide_no_nan(total, count)
    # A second pass: at a poor start the losses are too alike for a difference of squares.
    deviations = losses - mean if counted is None else ops.where(counted, losses - mean, 0.0)
    squares = scalars.number(distribution.sum_over_replicas(ops.sum(deviations * deviations)))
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
        rows = ops.cast(ops.shape(parts[0])[0], DTYPE)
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
    totals, sizes = ops.sum(values, axes), ops.sum(ops.cast(counted, DTYPE), axes)
    return totals if term.is_sum else ops.divide_no_nan(totals, sizes), sizes > 0


def _constant(values: Any) -> Any:
    return ops.cast(ops.stop_gradient(ops.convert_to_tensor(values)), DTYPE)


def _with_rank(tensor: Any, rank: int) -> Any:
    for _ in range(rank - len(tensor.shape)):
        tensor = ops.expand_dims(tensor, -1)
    return tensor
