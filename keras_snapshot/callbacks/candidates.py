"""The sets of weights that may become members: a bounded number, spread over the run."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import keras
import numpy as np

from keras_snapshot.compat.backend import host_view
from keras_snapshot.compat.evaluation import on_host
from keras_snapshot.scoring.search import Score
from keras_snapshot.scoring.validation import Outcome, Weights
from keras_snapshot.store.manifest import Kind, Snapshot
from keras_snapshot.utils import comparing, frozen

NUM_WINDOWS = 7

_OF_EACH_EARLIER_ROUND = 2
_LEAST_OF_ROUND = 3
_FURTHER = 0.5  # Of the way from the mean of a round's windows to the best of them.
_WEIGHT_OF_SCORE = 3  # A score worse by a third counts as a gap that is e times smaller.


@dataclasses.dataclass(eq=False)
class Candidate:
    number: int
    kind: Kind
    weights: Weights
    step: int
    epoch: int
    round: int
    score: Score | None = None  # That of the epochs around it, or under `restart` its own.
    measured: Score | None = None  # Its own, once it has been run.
    loss_before: float = math.inf  # For a window, the training loss of the epoch before it.
    outcome: Outcome | None = None
    snapshot: Snapshot | None = None  # While it is in the directory.

    @property
    def rank(self) -> Score:
        return self.score or (math.inf, math.inf)


def read(variables: list[keras.Variable]) -> Weights:
    return {id(variable): on_host(variable) for variable in variables}


def view(variables: list[keras.Variable]) -> Weights:
    """As `read`, for use before the next step."""
    return {id(variable): host_view(variable) for variable in variables}


class FrozenWeights:
    """Those that candidates leave out. A callback may yet move one, as it does a mean teacher's.

    Args:
        moved: The places in `model.weights` of those that are known to move.
    """

    def __init__(self, model: keras.Model, moved: Sequence[int]) -> None:
        ids, each = frozen.frozen_ids(model), enumerate(model.weights)
        self._weights = {place: one for place, one in each if id(one) in ids and place not in moved}
        self.ids = set(map(id, self._weights.values()))
        self._samples: dict[int, bytes] = {}

    def moved(self) -> list[int]:
        """The places of those that have changed since the first call."""
        now = {place: comparing.sample_of(host_view(one)) for place, one in self._weights.items()}
        return [place for place, one in now.items() if self._samples.setdefault(place, one) != one]


class RunningMean:
    """The mean of the weights that are added to it. Of integers, the latest."""

    def __init__(self, variables: list[keras.Variable]) -> None:
        self._variables, self.total = variables, 0.0
        self._sums: Weights = {}

    def add(self, weights: Weights, share: float = 1) -> None:
        for variable in self._variables:
            key, value = id(variable), weights[id(variable)]
            if not keras.backend.is_float_dtype(variable.dtype):
                self._sums[key] = value.copy()
            elif self.total:
                self._sums[key] += value if share == 1 else share * value
            else:  # Double precision gives a constant back exactly.
                is_wide = not variable.trainable or variable.dtype == "float64"
                self._sums[key] = np.array(value, float if is_wide else np.float32)
                if share != 1:
                    self._sums[key] *= share
        self.total += share

    def take(self) -> Weights:
        """The mean, after which this is empty again."""
        sums, total, self._sums, self.total = self._sums, self.total, {}, 0
        for variable in self._variables:
            if keras.backend.is_float_dtype(variable.dtype):
                sums[id(variable)] /= total
                sums[id(variable)] = sums[id(variable)].astype(variable.dtype, copy=False)
        return sums


def extrapolated(variables: list[keras.Variable], behind: Weights, reached: Weights) -> Weights:
    """`reached`, with its trainable weights moved on, in the direction that they came by."""
    weights = dict(reached)
    for variable in (one for one in variables if one.trainable):
        value = reached[key := id(variable)]
        if keras.backend.is_float_dtype(variable.dtype):
            value = (value + _FURTHER * (value - behind[key])).astype(value.dtype)
            if variable.constraint:
                value = on_host(variable.constraint(keras.ops.convert_to_tensor(value)))
            weights[key] = np.asarray(value)
    return weights


class Pool:
    """The candidates that are still worth their memory.

    Attributes:
        windows: Means over windows of the round under way, oldest first.
        others: The ends of cycles, and the best of earlier rounds.
        loaded: What an earlier `fit` left in the directory.
        best: The raw weights of the best epoch.
        extrapolated: A step beyond the best window, once training has ended.
    """

    def __init__(self, max_members: int) -> None:
        self._max_windows = max(NUM_WINDOWS, max_members + 2)
        self._max_others = self._max_windows - 1
        self.capacity = self._max_windows + self._max_others + 3
        self.windows: list[Candidate] = []
        self.others: list[Candidate] = []
        self.loaded: list[Candidate] = []
        self.best: Candidate | None = None
        self.extrapolated: Candidate | None = None

    def __iter__(self) -> Iterator[Candidate]:
        """The likeliest members first."""
        yield from filter(None, [self.best, self.extrapolated])
        yield from [
            *self.loaded,
            *sorted([*self.windows[::-1], *self.others], key=lambda c: c.rank),
        ]

    def add_window(self, window: Candidate) -> None:
        self.windows.append(window)
        self.thin(max(self._max_windows - len(self.others), _LEAST_OF_ROUND))

    def add_other(self, candidate: Candidate) -> None:
        """Where there is no room, the worst of the round that has the most makes way."""
        if len(self.others) >= self._max_others:
            rounds = [one.round for one in self.others]
            self.others.remove(max(self.others, key=lambda c: (rounds.count(c.round), c.rank)))
        self.others.append(candidate)

    def end_round(self) -> None:
        for window in sorted(self.windows, key=lambda one: one.rank)[:_OF_EACH_EARLIER_ROUND]:
            self.add_other(window)
        self.windows = []

    def thin(self, count: int) -> None:
        """Drop windows that lie close to others and score badly, never the newest or the best."""
        windows = self.windows
        while len(windows) > count:
            best = min(windows, key=lambda one: one.rank)
            steps = [
                windows[0].step - (windows[1].step - windows[0].step),
                *(w.step for w in windows),
            ]
            worths = {
                window: math.log(max(after - before, 1)) - _WEIGHT_OF_SCORE * _excess(window, best)
                for window, before, after in zip(windows, steps, steps[2:], strict=False)
                if window is not best
            }
            windows.remove(min(worths, key=worths.__getitem__))


def _excess(candidate: Candidate, best: Candidate) -> float:
    """By what share its loss is above that of `best`."""
    if not (candidate.score and best.score and math.isfinite(best.score[1])):
        return 0.0
    return (candidate.score[1] - best.score[1]) / (abs(best.score[1]) or 1)
