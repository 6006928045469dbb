"""What `select_members` judges mixtures by: one of the usual scores, or a metric of the user's."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np

from keras_snapshot.scoring import fitting, metrics, predictions, scores
from keras_snapshot.scoring.metrics import Metric
from keras_snapshot.scoring.predictions import MemberOutputs, predictions_of
from keras_snapshot.utils.batches import Array

_SIGNS = {"min": 1, "max": -1, "auto": 0}

Option = tuple[Array, float]  # Shares and a temperature.


def sign_of(mode: str) -> int:
    """1 if lower is better, -1 if higher is, and 0 if that is still to be found."""
    if mode not in _SIGNS:
        raise ValueError(f"`mode` must be one of {list(_SIGNS)}. Received: {mode!r}.")
    return _SIGNS[mode]


class ByScore:
    """Reads the `batches` once for each method that is called."""

    def __init__(self, batches: Iterable[MemberOutputs], name: str) -> None:
        self.batches, self._name = batches, name

    def shares(self, current: Sequence[float]) -> Array:
        return fitting.choose_shares(predictions_of(self.batches), self._name, current)

    def results(self, options: list[Option]) -> Array:
        return scores.means(
            predictions_of(self.batches),
            self._name,
            lambda values: (predictions.pooled(values, *option) for option in options),
        )


class ByMetric:
    """Holds the outputs of all members. Results are turned so that lower is better.

    Args:
        name: Of the result that counts, if the metric gives several.
        sign: From `sign_of`.
    """

    def __init__(
        self, batches: Iterable[MemberOutputs], metric: Metric, name: str | None, sign: int
    ) -> None:
        by_shape = sorted(predictions.held(batches), key=lambda one: one.values.shape[2:])
        self.batches = list(metrics.chunks_of(by_shape))
        del by_shape
        for _ in predictions_of(map(metrics.without_labels, self.batches)):
            pass  # Which names what is wrong with the data.
        self._metric, self._name = metric, name
        count = len(self.batches[0].values)
        each = [dataclasses.replace(one, values=one.values[:1]).to_mix()[0] for one in self.batches]
        self._shapes, self._ends = [one.shape for one in each], np.cumsum([o.size for o in each])
        predictions.check_held(8 * count * int(self._ends[-1]))
        self._rows = np.empty((count, self._ends[-1]))
        for columns, chunk in zip(
            np.split(self._rows, self._ends[:-1], 1), self.batches, strict=True
        ):
            columns[:] = chunk.to_mix().reshape(count, -1)
        self._sign = sign or self._found_sign()

    def is_finite(self, shares: Sequence[float]) -> bool:
        return math.isfinite(self._score(np.array(shares) @ self._rows))

    def shares(self, current: Sequence[float]) -> Array:
        if not self.is_finite(current):
            raise ValueError(
                f"The metric '{self._name}' is not finite for the ensemble on this data. Check "
                "that it suits the output, and that the data has every class."
            )
        return fitting.greedy_shares(self._rows, self._score, current)

    def results(self, options: list[Option]) -> Array:
        return np.array([self._score(shares @ self._rows, each) for shares, each in options])

    def _score(self, mixed: Array, temperature: float = 1.0) -> float:
        parts = (predictions.tempered(one, temperature) for one in self._split(mixed))
        result = self._sign * self._result(parts)
        return result if math.isfinite(result) else math.inf

    def _split(self, mixed: Array) -> list[Array]:
        return list(map(np.reshape, np.split(mixed, self._ends[:-1]), self._shapes))

    def _result(self, each: Iterable[Array]) -> float:
        outputs = (predictions.as_output(one, self.batches[0].output) for one in each)
        found = metrics.scored(self._metric, zip(self.batches, outputs, strict=True))
        if self._name is None and len(found) > 1:
            raise ValueError(
                f"`metric` must give one result, but gives {list(found)}. Compile the ensemble "
                "with it, and pass one of those names."
            )
        self._name = self._name or next(iter(found))
        return found[self._name]

    def _found_sign(self) -> int:
        """By which way the result moves from outputs that equal the labels to worse ones."""
        own = self._result(self._split(self._rows.mean(axis=0)))
        if all(one.labels_fit for one in self.batches):
            ideals = [one.ideal() for one in self.batches]
            ideal = self._result(ideals)
            for other in self._result(map(np.random.default_rng(0).permutation, ideals)), own:
                if sign := (ideal < other) - (ideal > other):
                    return sign
        raise ValueError(
            f"Nothing shows whether a lower or a higher '{self._name}' is better. Pass "
            'mode="min" or mode="max".'
        )
