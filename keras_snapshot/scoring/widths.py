"""Learning, on plain arrays, where a real-valued prediction tends to be further from the truth.

The log of the error is regressed on the prediction and the members' spread, and what that leaves
on the inputs. Each counts through a piecewise linear curve that is level beyond the data.
"""

import dataclasses
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from keras_snapshot.utils.batches import Array

_OWN_KNOTS, _INPUT_KNOTS = 6, 2
_TAIL = 0.01
_FLOOR = 0.3  # Of a constant half-width. Errors far under that say little about the interval.
_POWERS = (1.5, 1.0, 0.5)  # The first makes up for the floor, which flattens the fit.
_LEAST_SAVING = 0.01
_PENALTIES = np.geomspace(1e-3, 1e2, 11)
_STANDARD_ERRORS = 2.0


@dataclasses.dataclass(frozen=True)
class Curves:
    """A curve for each feature. `knots` has a row more than `slopes`: where the curves end."""

    knots: Array
    slopes: Array
    offset: float

    def __call__(self, features: Any, ops: ModuleType = np) -> Any:
        """The sum of the curves over the last axis, with the `ops` of NumPy or of Keras."""
        hinges = _hinges(features, self.knots, ops)
        return ops.sum(hinges * _like(self.slopes, hinges, ops), axis=(-2, -1)) + self.offset

    def times(self, factor: float) -> "Curves":
        return Curves(self.knots, factor * self.slopes, factor * self.offset)


@dataclasses.dataclass(frozen=True)
class Scale:
    """How much wider than usual one unit's interval is. Without curves, it is constant."""

    of_members: Curves | None = None
    of_inputs: Curves | None = None

    def __call__(self, mean: Any, spread: Any, table: Any, ops: ModuleType = np) -> Any:
        log = ops.zeros_like(mean)
        if self.of_members:
            log = log + self.of_members(ops.stack([mean, spread], axis=-1), ops)
        if self.of_inputs:
            log = log + self.of_inputs(table, ops)
        return ops.exp(log)

    def to_json(self) -> dict[str, Any]:
        return {
            name: {key: np.asarray(value).tolist() for key, value in vars(curves).items()}
            for name, curves in vars(self).items()
            if curves
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Scale":
        each = {
            name: Curves(np.array(one["knots"]), np.array(one["slopes"]), one["offset"])
            for name, one in data.items()
        }
        return cls(**each)


def fit_scale(errors: Array, mean: Array, spread: Array, table: Any, coverage: float) -> Scale:
    """Each argument has a row for each prediction. `table` is `None` if no inputs are used."""
    if not (floor := _FLOOR * np.quantile(errors, coverage)):
        return Scale()
    logs = np.log(errors + floor)
    logs -= logs.mean()
    of_members, left = _fit_curves(np.stack([mean, spread], -1), logs, _OWN_KNOTS)
    of_inputs, left = (None, left) if table is None else _fit_curves(table, left, _INPUT_KNOTS)
    # Several levels, since one quantile is noisy.
    levels = coverage + 0.2 * min(coverage, 1 - coverage) * np.linspace(-1, 1, 9)

    def width(power: float) -> float:
        """The mean, with each row's scale fitted to the other rows."""
        scales = np.exp(power * (logs - left))
        return float(np.quantile(errors / scales, levels).mean() * scales.mean())

    if width(power := min(_POWERS, key=width)) > (1 - _LEAST_SAVING) * width(0):
        return Scale()
    return Scale(*(one and one.times(power) for one in (of_members, of_inputs)))


def _fit_curves(features: Array, targets: Array, num_knots: int) -> tuple[Curves | None, Array]:
    """Ridge regression, with each row's error when left out. `None` unless it clearly helps."""
    count = len(targets)
    levels = [_TAIL, *np.arange(1, num_knots) / num_knots, 1 - _TAIL]
    knots = np.quantile(features, levels, axis=0)
    design = _hinges(features, knots, np).reshape(count, -1)
    centres, deviations = design.mean(axis=0), design.std(axis=0)
    deviations[deviations == 0] = 1
    design = (design - centres) / deviations
    squares, directions = np.linalg.eigh(design.T @ design)
    design = design @ directions
    inverses = 1 / (squares[:, None] + count * _PENALTIES)
    solutions = inverses * (targets @ design)[:, None]
    errors = (targets[:, None] - design @ solutions) / (1 - 1 / count - design**2 @ inverses)
    best = int((errors**2).sum(axis=0).argmin())
    gains = targets**2 - errors[:, best] ** 2
    if not gains.mean() > _STANDARD_ERRORS * gains.std() / math.sqrt(count):
        return None, targets
    slopes = directions @ solutions[:, best] / deviations
    return Curves(knots, slopes.reshape(num_knots, -1), -float(centres @ slopes)), errors[:, best]


def _hinges(features: Any, knots: Array, ops: ModuleType) -> Any:
    """`(..., knots, features)`: how far each feature lies past each knot, up to the last."""
    starts, ends = (_like(part, features, ops) for part in (knots[:-1], knots[-1:]))
    return ops.maximum(ops.minimum(ops.expand_dims(features, -2), ends) - starts, 0)


def _like(values: Sequence[float] | Array, tensor: Any, ops: ModuleType) -> Any:
    return ops.array(values, dtype=tensor.dtype)
