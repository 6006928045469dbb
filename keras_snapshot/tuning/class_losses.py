"""What a cascade's early exits cost each class in recall, on plain arrays."""

import dataclasses

import numpy as np

from keras_snapshot.ground.probabilities import Array

_RARE = 0.25  # Of the mean size of a class.


@dataclasses.dataclass(frozen=True)
class Stage:
    """What a stage says at each `(row, place)`."""

    answers: Array
    rivals: Array  # The runners-up.
    can_change: Array  # Whether the members still to come could overturn the answer.


class ClassLosses:
    """Sums by class, which follow the rows as they move to earlier exits.

    Args:
        stages: The last is the ensemble.
        chances: `(rows, places, classes)`.
        labels: `(rows, places)`, or `None` to take the ensemble's answers for the truth.
        weights: `(rows, places)`.
        units: How many sigmoids take turns along the places. Each has classes of its own.
    """

    def __init__(
        self, stages: list[Stage], chances: Array, labels: Array | None, weights: Array, units: int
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

    def _costs(self, stage: Stage, rows: Array) -> Array:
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
