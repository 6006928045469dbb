"""The rule by which momentum falls during one descent, and comes back at a restart."""

import dataclasses
from typing import Any, NamedTuple

from keras_snapshot.ground.backend import scalars

_RISE = 1 + 1e-5  # Less than this is rounding, near the top of a long cosine.


class Descent(NamedTuple):
    """What is known of the updates since the rate last rose. All start at zero."""

    peak_rate: Any
    lowest_rate: Any
    batch_size: Any  # Smoothed, as is `cv`.
    cv: Any
    highest_noise: Any


@dataclasses.dataclass(frozen=True)
class Rule:
    start: float
    end: float
    smoothing: float

    def advanced(self, descent: Descent, rate: Any, count: Any, cv: Any) -> Descent:
        """`descent` after an update at `rate`, whose `count` samples varied by `cv`."""
        restart = rate > descent.lowest_rate * _RISE
        measured = (count > 0) & scalars.is_finite(cv)
        gain = scalars.where(measured, 1 - self.smoothing, 0.0)
        size = scalars.where(descent.batch_size > 0, descent.batch_size, count)
        size = size + gain * (count - size)
        root = scalars.sqrt(size)
        # Losses of one sign cannot vary by more; others can, by any amount, as their mean passes 0.
        cv = scalars.where(measured, scalars.minimum(cv, root), 0.0)
        # A short last batch says little, and its own size says nothing of the batches to come.
        gain = gain * scalars.minimum(scalars.divide_no_nan(count, size), 1.0)
        smoothed = scalars.where(restart, 0.0, descent.cv + gain * (cv - descent.cv))
        noise = scalars.maximum(descent.highest_noise, scalars.divide_no_nan(smoothed, root))
        return Descent(
            peak_rate=scalars.where(restart, rate, descent.peak_rate),
            lowest_rate=scalars.where(restart, rate, scalars.minimum(rate, descent.lowest_rate)),
            batch_size=size,
            cv=smoothed,
            highest_noise=scalars.where(restart, 0.0, noise),
        )

    def momentum(self, descent: Descent, full: Any, cyclic: bool) -> Any:
        """The momentum to use, between `full` and 0."""
        share = (self.end - descent.highest_noise) / (self.end - self.start)
        least = 0.0
        if cyclic:  # A cycle's first half is meant to be noisy: that is how it leaves a minimum.
            least = 2 * scalars.divide_no_nan(descent.lowest_rate, descent.peak_rate)
        share = scalars.minimum(scalars.maximum(share, least), 1.0)
        # Momentum lengthens steps by 1 / (1 - momentum), so that is what falls at an even pace.
        return 1 - (1 - full) ** share
