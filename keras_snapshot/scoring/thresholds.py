"""What a cascade's early exits cost each class in recall, on plain arrays."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from keras_snapshot.scoring import predictions
from keras_snapshot.scoring.fitting import fit_temperature
from keras_snapshot.scoring.predictions import Predictions
from keras_snapshot.scoring.signature import Output
from keras_snapshot.utils.batches import Array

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

_RARE = 0.25  # Of the mean size of a class.


@dataclasses.dataclass(frozen=True)
class _Stage:
    """What a stage says at each `(row, place)`."""

    answers: Array
    rivals: Array  # The runners-up.
    can_change: Array  # Whether the members still to come could overturn the answer.


class _ClassLosses:
    """Sums by class, which follow the rows as they move to earlier exits.

    Args:
        stages: The last is the ensemble.
        chances: `(rows, places, classes)`.
        labels: `(rows, places)`, or `None` to take the ensemble's answers for the truth.
        weights: `(rows, places)`.
        units: How many sigmoids take turns along the places. Each has classes of its own.
    """

    def __init__(
        self, stages: list[_Stage], chances: Array, labels: Array | None, weights: Array, units: int
    ) -> None:
        self._stages, self._chances, self._labels, self._weights = stages, chances, labels, weights
        _, places, classes = chances.shape
        self._offsets, self._size = np.arange(places) % units * classes, units * classes
        self._counts = self._sum(stages[-1].answers if labels is None else labels, weights)
        self._masses = self._counts
        if labels is not None:
            by_place = np.einsum("rpk,rp->pk", chances, weights)
            self._masses = self._sum(np.arange(classes)[:, None], by_place.T)
        self._one_row = float((weights**2).sum() / weights.sum())
        self._rarity = 1 - self._masses / (_RARE * self._masses.mean())
        self.reset()

    def reset(self) -> None:
        self._exits = np.full(len(self._weights), len(self._stages) - 1)
        self._sums = np.zeros((4, self._size))

    def are_within(self, tolerance: float, exits: Array) -> bool:
        """Whether no class loses more than `tolerance`, if the rows stop at these stages."""
        moved = np.flatnonzero(exits != self._exits)
        for index, stage in enumerate(self._stages[:-1]):
            for sign, own in ((-1, self._exits), (1, exits)):
                if len(rows := moved[own[moved] == index]):
                    self._sums += sign * self._costs(stage, rows)
        self._exits = exits
        expected, squares, observed, risks = self._sums
        # One costly row that was not seen: all of it for a rare class, and else a share by how near
        # the class came to being the answer. None loses more than its chance in the rows that stop.
        shares = np.maximum(risks / max(risks.sum(), 1e-300), self._rarity)
        worst = 1.0 if self._labels is None else 0.5
        unseen = worst * np.minimum(shares * self._one_row, 2 * risks)
        bound = expected + unseen + np.sqrt(squares.clip(0))
        is_safe = (bound <= tolerance * self._masses) & (
            observed <= tolerance * self._counts + 1e-9
        )
        return bool(is_safe[self._counts > 0].all())

    def _costs(self, stage: _Stage, rows: Array) -> Array:
        """The expected loss, its variance, the observed loss, and the chance that is at risk."""
        full, own, rivals = self._stages[-1].answers[rows], stage.answers[rows], stage.rivals[rows]
        changed = self._weights[rows] * (own != full)

        def chance(classes: Array) -> Array:
            return np.asarray(self._chances[rows[:, None], np.arange(own.shape[1]), classes])

        risks = self._sum(rivals, self._weights[rows] * stage.can_change[rows] * chance(rivals))
        if self._labels is None:
            lost = self._sum(full, changed)
            return np.array([lost, self._sum(full, changed**2), lost, risks])
        labels, losses, gains = self._labels[rows], changed * chance(full), changed * chance(own)
        return np.array(
            [
                self._sum(full, losses) - self._sum(own, gains),
                self._sum(full, losses**2) + self._sum(own, gains**2),
                self._sum(labels, changed * ((full == labels) * 1.0 - (own == labels))),
                risks,
            ]
        )

    def _sum(self, classes: Array, amounts: Array) -> Array:
        return np.bincount((classes + self._offsets).ravel(), amounts.ravel(), self._size)


@dataclasses.dataclass(frozen=True)
class Stages:
    order: list[int]
    thresholds: list[float]
    mean_members: float


@dataclasses.dataclass(frozen=True)
class _Part:
    """Some rows of the data, none of weight 0, in as little memory as will do."""

    values: Array  # `(members, rows, places, classes)`.
    weights: Array
    labels: Array | None


@dataclasses.dataclass(frozen=True)
class _Sample:
    """All the parts. Each array's axes begin `(rows, places)`."""

    truths: list[Array]  # Each member's probability of the label, or of the ensemble's answer.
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
        return self.by_row(_at(self.chances, self.answers) - _at(self.chances, answers))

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
    held = predictions.held(map(_narrowed, parts))
    sample = _sample(held, shares)
    weights = sample.weights.sum(axis=1) / sample.weights.sum()
    order = _order(sample, shares, weights)
    leads, regrets, losses, to_come, sure, stages = [], [], [], [], [], []
    by_part = (_top_two(part.values, shares, order) for part in held)
    for count, tops in enumerate(zip(*by_part, strict=True), 1):
        firsts, seconds, gaps = (_joined(own) for own in zip(*tops, strict=True))
        so_far, left = sum(shares[index] for index in order[:count]), order[count:]
        leads.append(gaps.min(axis=1))
        answers = firsts if left else sample.answers
        regrets.append(sample.regret_of(answers))
        losses.append(sample.accuracy_lost_by(answers))
        to_come.append(sum(shares[index] for index in left))
        sure.append(min(1.001 * to_come[-1] / so_far, NEVER))  # No member can overturn this lead.
        rivals = np.where(seconds == answers, firsts, seconds)
        stages.append(_Stage(answers.astype(np.int32), rivals.astype(np.int32), gaps < sure[-1]))
    if len(order) == 1:
        return Stages(order, [], 1.0)
    worst = 1.0 if sample.labels is None else 0.5
    classes = _ClassLosses(stages, sample.chances, sample.labels, sample.weights, units)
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
    classes: _ClassLosses | None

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


def _order(sample: _Sample, shares: Sequence[float], weights: Array) -> list[int]:
    """At each turn, the member that leaves the mean with the least log loss."""
    order: list[int] = []
    total, so_far = np.zeros_like(sample.weights), 0.0
    left = [index for index in reversed(range(len(shares))) if shares[index]]  # Newest first.
    while left:
        tried = ((total + shares[i] * sample.truths[i]) / (so_far + shares[i]) for i in left)
        losses = [sample.by_row(-np.log(mean + _LEAST)) @ weights for mean in tried]
        order.append(index := left.pop(int(np.argmin(losses))))
        total, so_far = total + shares[index] * sample.truths[index], so_far + shares[index]
    return order


def _top_two(
    values: Array, shares: Sequence[float], order: list[int]
) -> list[tuple[Array, Array, Array]]:
    """After each member: the mean's likeliest class, the next, and the lead."""
    found, total, so_far = [], np.zeros_like(values[0]), 0.0
    for index in order:
        total, so_far = total + shares[index] * values[index], so_far + shares[index]
        first, others = total.argmax(axis=-1), total.copy()
        np.put_along_axis(others, first[..., None], -1, axis=-1)
        second = others.argmax(axis=-1)
        found.append((first, second, (_at(total, first) - _at(total, second)) / so_far))
    return found


def _narrowed(part: Predictions) -> _Part:
    rows = part.weights.any(axis=1)
    labels = None if part.targets is None else part.targets[rows].argmax(axis=-1)
    return _Part(part.values[:, rows].astype(np.float32, order="C"), part.weights[rows], labels)


def _sample(held: list[_Part], shares: Sequence[float]) -> _Sample:
    weights = _joined([part.weights for part in held], "constant")
    has_labels = held[0].labels is not None
    temperature = 1.0
    if has_labels:
        with warnings.catch_warnings(action="ignore"):  # Where none fits, 1 will do.
            temperature = fit_temperature((_geometric_mean(one, shares) for one in held), [1.0])
    chances = np.empty((*weights.shape, held[0].values.shape[-1]), np.float32)
    answers, truths, start = [], [], 0
    for part in held:
        mean = predictions.pooled(part.values, shares)
        answers.append(mean.argmax(axis=-1))
        truth = answers[-1] if part.labels is None else part.labels
        truths.append([_at(own, truth) for own in part.values])
        if has_labels:
            mean = _geometric_mean(part, shares).values[0]
            mean = predictions.softmax(np.log(mean) / temperature)
        chances[start : start + len(mean)] = _padded(mean, weights.shape[1], "edge")
        start += len(mean)
    labels = _joined([one.labels for one in held if one.labels is not None]) if has_labels else None
    by_member = list(map(_joined, zip(*truths, strict=True)))
    return _Sample(by_member, weights, chances, labels, _joined(answers))


def _geometric_mean(part: _Part, shares: Sequence[float]) -> Predictions:
    """As a single member's. The plain mean would credit a class that one member is sure of."""
    assert part.labels is not None
    mean = np.exp(predictions.pooled(np.log(part.values + _LEAST), shares))
    targets = part.labels[..., None] == np.arange(mean.shape[-1])
    return Predictions(Output("", "softmax"), mean[None], targets, part.weights)


def _at(values: Array, classes: Array) -> Array:
    return np.take_along_axis(values, classes[..., None], axis=-1)[..., 0]


def _joined(arrays: Sequence[Array], mode: str = "edge") -> Array:
    """Sequences may be padded to another length in each batch."""
    places = max(array.shape[1] for array in arrays)
    return np.concatenate([_padded(array, places, mode) for array in arrays])


def _padded(array: Array, places: int, mode: str) -> Array:
    if array.shape[1] == places:
        return array
    widths = [(0, 0), (0, places - array.shape[1]), *[(0, 0)] * (array.ndim - 2)]
    padded: Array = np.pad(array, widths, mode)  # type: ignore[call-overload]
    return padded
