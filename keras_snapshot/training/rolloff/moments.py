"""The coefficient of variation of a batch, even of a batch of one."""

from typing import Any, NamedTuple

import keras

from keras_snapshot.ground.backend import scalars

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
