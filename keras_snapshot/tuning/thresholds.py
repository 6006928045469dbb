"""A cascade's order and thresholds, on plain arrays.

Which rows a cascade gets right and its ensemble wrong, or the reverse, is mostly luck, and a search
would fit that luck. So a changed answer is charged the accuracy that it is expected to lose, by the
fitted chance of each class, and the thresholds have at most two free numbers between them.
"""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from keras_snapshot.ground import predictions, probabilities
from keras_snapshot.ground.predictions import Predictions
from keras_snapshot.ground.probabilities import Array
from keras_snapshot.tuning.class_losses import ClassLosses, Stage
from keras_snapshot.tuning.temperature import fit_temperature

NEVER = 2.0  # No lead is this large.

_STANDARD_ERRORS = 2.5
_LEVELS = (
    NEVER,
    1.75,
    1.5,
    1.25,
    1,
    *(1 - np.geomspace(1e-6, 0.004, 19)),
    *np.linspace(0.995, 0, 200),
)
# The powers of the weight still to come that the thresholds may follow. A rare class needs the 0.
_FALLS = (1.0, 0.0, 1.5, 2.0)
_LEAST = 1e-7  # One member's certainty must not rule a class out.


@dataclasses.dataclass(frozen=True)
class Stages:
    order: list[int]
    thresholds: list[float]
    mean_members: float


@dataclasses.dataclass(frozen=True)
class _Sample:
    """The data, less the rows of weight 0. Each array's axes begin `(rows, places)`."""

    values: list[Array]  # Each member's probabilities.
    weights: Array
    chances: Array  # Of each class.
    labels: Array | None
    answers: Array  # The ensemble's.

    def by_row(self, costs: Array) -> Array:
        return np.asarray((costs * self.weights).sum(axis=1) / self.weights.sum(axis=1))

    def regret_of(self, answers: Array) -> Array:
        """What it is expected to cost to give `answers` in place of the ensemble's."""
        if self.labels is None:
            return self.by_row(answers != self.answers)
        both = np.take_along_axis(self.chances, np.stack([self.answers, answers], -1), -1)
        return self.by_row(both[..., 0] - both[..., 1])

    def log_loss_of(self, mean: Array) -> Array:
        """On the labels, or else on the ensemble's answers."""
        truth = self.answers if self.labels is None else self.labels
        return self.by_row(-np.log(np.take_along_axis(mean, truth[..., None], -1)[..., 0] + _LEAST))

    def accuracy_lost_by(self, answers: Array) -> Array:
        if self.labels is None:
            return np.zeros(len(answers))
        return self.by_row((self.answers == self.labels) * 1.0 - (answers == self.labels))


def fit_stages(
    parts: Iterable[Predictions],
    shares: Sequence[float],
    tolerance: float,
    per_class: bool = True,
    units: int = 1,
) -> Stages:
    """The stages that run the fewest members and lose no more than `tolerance`.

    `units` is the number of sigmoids along the last axis, each of which has two classes.
    """
    sample = _sample(parts, shares)
    order, total, so_far = [], np.zeros_like(sample.values[0]), 0.0
    weights = sample.weights.sum(axis=1) / sample.weights.sum()
    leads, regrets, losses, to_come, sure, stages = [], [], [], [], [], []
    left = [index for index in reversed(range(len(shares))) if shares[index]]  # Newest first.
    while left:
        tried = ((total + shares[i] * sample.values[i]) / (so_far + shares[i]) for i in left)
        order.append(left.pop(int(np.argmin([sample.log_loss_of(one) @ weights for one in tried]))))
        total += shares[order[-1]] * sample.values[order[-1]]
        so_far += shares[order[-1]]
        top = np.argpartition(total, -2, axis=-1)[..., -2:]
        gaps = np.diff(np.take_along_axis(total, top, -1))[..., 0] / so_far
        leads.append(gaps.min(axis=1))
        answers = total.argmax(axis=-1) if left else sample.answers
        regrets.append(sample.regret_of(answers))
        losses.append(sample.accuracy_lost_by(answers))
        to_come.append(sum(shares[index] for index in left))
        sure.append(min(1.001 * to_come[-1] / so_far, NEVER))  # No member can overturn this lead.
        rivals = np.where(top[..., 0] == answers, top[..., 1], top[..., 0])
        stages.append(Stage(answers.astype(np.int32), rivals.astype(np.int32), gaps < sure[-1]))
    if len(order) == 1:
        return Stages(order, [], 1.0)
    worst = 1.0 if sample.labels is None else 0.5
    classes = ClassLosses(stages, sample.chances, sample.labels, sample.weights, units)
    tables = _Tables(
        leads=np.array(leads[:-1]),
        regrets=np.array(regrets),
        losses=np.array(losses),
        sure=np.array(sure[:-1]),
        weights=weights,
        worst=worst,
        classes=classes if per_class else None,
    )
    if tables.count < (needed := (1 + _STANDARD_ERRORS) * worst / tolerance):
        warnings.warn(
            f"{tables.count:.0f} samples cannot show a loss under {tolerance:g}, so the cascade "
            "runs every member that could change an answer. Give well over "
            f"{needed:,.0f} samples, or raise `tolerance`.",
            stacklevel=3,
        )
    # Without labels a cost is 0 or 1, and too few are 1 to choose by.
    falls = _FALLS[:2] if sample.labels is None else _FALLS
    shapes = [(np.array(to_come[:-1]) / to_come[0]) ** fall for fall in falls]
    best = min((tables.lowest(shape, tolerance) for shape in shapes), key=tables.mean_members)
    return Stages(order, best.tolist(), tables.mean_members(best))


@dataclasses.dataclass(frozen=True)
class _Tables:
    """By stage and row: the lead there, and the expected and the actual cost of stopping there."""

    leads: Array
    regrets: Array
    losses: Array
    sure: Array  # By stage, the lead that is final.
    weights: Array  # By row. They sum to 1.
    worst: float  # What a row that goes badly may cost.
    classes: ClassLosses | None

    @property
    def count(self) -> float:
        """How many rows of equal weight would say as much."""
        return float(1 / (self.weights**2).sum())

    def mean_members(self, thresholds: Array) -> float:
        return float(self._exits(thresholds).mean() + 1)

    def lowest(self, shape: Array, tolerance: float) -> Array:
        """Lower thresholds of this `shape` until the first that is not safe."""
        safe, rows = self.sure, np.arange(len(self.weights))
        if self.classes:
            self.classes.reset()
        for level in _LEVELS:
            exits = self._exits(thresholds := np.minimum(level * shape, self.sure))
            regrets = self.regrets[exits, rows]
            mean = regrets @ self.weights
            # As if there were one more costly row, which stands for those that were not seen.
            unseen = self.worst / self.count
            error = math.sqrt(((regrets - mean) ** 2) @ self.weights**2 + unseen**2)
            bound = mean + unseen + _STANDARD_ERRORS * error
            if max(bound, self.losses[exits, rows] @ self.weights) > tolerance:
                break
            if self.classes and not self.classes.are_within(tolerance, exits):
                break
            safe = thresholds
        return safe

    def _exits(self, thresholds: Array) -> Array:
        exits, running = np.zeros(len(self.weights), int), np.ones(len(self.weights), bool)
        for leads, threshold in zip(self.leads, thresholds, strict=True):
            running &= leads < threshold
            exits += running
        return exits


def _sample(parts: Iterable[Predictions], shares: Sequence[float]) -> _Sample:
    def narrowed(part: Predictions) -> Predictions:
        rows = part.weights.any(axis=1)
        targets = None if part.targets is None else part.targets[rows].astype(np.float32)
        values = part.values[:, rows].astype(np.float32)
        return Predictions(part.output, values, targets, part.weights[rows])

    held = predictions.held(map(narrowed, parts))
    # Sequences may be padded to another length in each batch.
    places = max(part.weights.shape[1] for part in held)

    def joined(arrays: Iterable[Array], mode: str = "edge") -> Array:
        return np.concatenate([_padded(array, places, mode) for array in arrays])

    values = [joined(part.values[index] for part in held) for index in range(len(shares))]
    weights = joined((part.weights for part in held), "constant")
    mean = np.asarray(sum(share * own for share, own in zip(shares, values, strict=True)))
    answers = mean.argmax(axis=-1)
    if held[0].targets is None:
        return _Sample(values, weights, mean, None, answers)
    labels = joined(part.targets.argmax(axis=-1) for part in held)
    # The geometric mean, since the plain one credits a class that one member alone is sure of.
    pooled = [dataclasses.replace(part, values=_geometric_mean(part, shares)) for part in held]
    with warnings.catch_warnings(action="ignore"):  # Where none fits, 1 will do.
        temperature = fit_temperature(pooled, [1.0])
    chances = probabilities.softmax(np.log(joined(one.values[0] for one in pooled)) / temperature)
    return _Sample(values, weights, chances, labels, answers)


def _geometric_mean(part: Predictions, shares: Sequence[float]) -> Array:
    """As the values of a single member. They need not sum to 1."""
    return np.asarray(np.exp(probabilities.pooled(np.log(part.values + _LEAST), shares))[None])


def _padded(array: Array, places: int, mode: str) -> Array:
    widths = [(0, 0), (0, places - array.shape[1]), *[(0, 0)] * (array.ndim - 2)]
    padded: Array = np.pad(array, widths, mode)  # type: ignore[call-overload]
    return padded
