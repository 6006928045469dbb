"""The report's figures, from running sums whose size does not depend on that of the data."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_snapshot.scoring import predictions, scores
from keras_snapshot.scoring.predictions import Predictions
from keras_snapshot.scoring.signature import Output
from keras_snapshot.utils.batches import Array

BINS = 15
CONFIDENCE = 0.95

_INNER_EDGES = np.linspace(0, 1, BINS + 1)[1:-1]


class Accumulator:
    """Scores each member, the mean of the last m for each m, and the ensemble as it is."""

    def __init__(self, output: Output, shares: Sequence[float], temperature: float) -> None:
        self._output, self._shares, self._temperature = output, shares, temperature
        self._has_classes = output.has_classes
        self._scores = scores.for_output(output)
        count = len(shares)
        self._sums = np.zeros((2 * count, len(self._scores)))  # A row for each of `_models`.
        self._bins = np.zeros((2 * count, 3, BINS))  # Of weight, confidence and right answers.
        self._gains = _Gains()
        self._pairs = _Pairs(count, output)

    def add(self, part: Predictions) -> None:
        by_sample = np.empty((*self._sums.shape, len(part.weights)))
        for row, values in enumerate(self._models(part.values)):
            own = [score(values, part.targets) * part.weights for score in self._scores.values()]
            by_sample[row] = np.sum(own, axis=-1)
            if self._has_classes:
                confidence = values.max(axis=-1)
                bins = np.searchsorted(_INNER_EDGES, confidence.ravel())
                sums = part.weights, part.weights * confidence, part.weights - own[0]
                self._bins[row] += [np.bincount(bins, one.ravel(), BINS) for one in sums]
        self._sums += by_sample.sum(axis=-1)
        self._gains.add(by_sample[: len(self._shares)] - by_sample[-1], part.weights.sum(axis=-1))
        self._pairs.add(part)

    def figures(self) -> dict[str, Any]:
        """See `docs/report.md`. A figure that is not defined is `None`."""
        count, total = len(self._shares), self._gains.weight
        means = self._sums / total
        rows = [dict(zip(self._scores, own, strict=True)) for own in means.tolist()]
        if self._has_classes:
            gaps = abs(self._bins[:, 1] - self._bins[:, 2]).sum(axis=-1) / total
            for row, gap in zip(rows, gaps.tolist(), strict=True):
                row["calibration_error"] = gap
        gain = {}
        for column, name in enumerate(self._scores):
            best = count - 1 - int(means[:count, column][::-1].argmin())  # The newest wins a tie.
            gain[name] = {"best_member": best, **self._gains.interval((best, column))}
        figures = {
            "output": self._output.name,
            "samples": self._gains.samples,
            "member_weights": list(self._shares),
            "temperature": self._temperature,
            "members": rows[:count],
            "last": [dict(row) for row in rows[count - 1 : -1]],
            "ensemble": rows[-1],
            "gain": gain,
            "correlation": _defined(self._pairs.correlation()),
            "disagreement": _defined(self._pairs.disagreement()),
        }
        if self._has_classes:
            figures["reliability"] = {
                "members": [_curve(bins) for bins in self._bins[:count]],
                "ensemble": _curve(self._bins[-1]),
            }
        return figures

    def _models(self, values: Array) -> Iterator[Array]:
        """The members, oldest first; the means of the last 2, 3, ...; and the ensemble."""
        yield from values
        total = values[-1].copy()
        for size, older in enumerate(values[-2::-1], 2):
            total += older
            yield total / size
        yield predictions.pooled(values, self._shares, self._temperature)


class _Gains:
    """Paired differences in score. A sample is one observation, however many places it has.

    With a sample's weighted sum `d` and weight `w`, the gain is `g = sum(d) / sum(w)` and its
    variance is `n / (n - 1) * sum((d - g * w) ** 2) / sum(w) ** 2`. For equal weights that makes
    the interval of the paired t-test.
    """

    def __init__(self) -> None:
        self.samples, self.weight, self._weight_squares = 0, 0.0, 0.0
        self._sums = np.zeros(())

    def add(self, differences: Array, weights: Array) -> None:
        self.samples += int(np.count_nonzero(weights))
        self.weight += float(weights.sum())
        self._weight_squares += float(weights @ weights)
        terms = differences, differences * differences, differences * weights
        self._sums = self._sums + np.stack([term.sum(axis=-1) for term in terms], axis=-1)

    def interval(self, index: tuple[int, int]) -> dict[str, float | None]:
        from scipy import special

        total, squares, products = self._sums[index].tolist()
        gain, count = total / self.weight, self.samples
        if count < 2:
            return {"value": gain, "low": None, "high": None}
        scatter = max(0.0, squares - 2 * gain * products + gain**2 * self._weight_squares)
        deviation = math.sqrt(scatter * count / (count - 1)) / self.weight
        margin = deviation * float(special.stdtrit(count - 1, (1 + CONFIDENCE) / 2))
        return {"value": gain, "low": gain - margin, "high": gain + margin}


class _Pairs:
    """How alike each two members are."""

    def __init__(self, count: int, output: Output) -> None:
        self._output = output
        self._origin: Array | None = None  # Near the values, so that their squares lose no digits.
        self._weight = self._entries = 0.0
        self._sums = np.zeros(count)
        self._products, self._differences = np.zeros((2, count, count))

    def add(self, part: Predictions) -> None:
        values, weights = part.values, part.weights.ravel()
        if not weights.any():
            return
        values = values.reshape(len(values), len(weights), -1)
        has_classes = self._output.has_classes
        answers = values.argmax(axis=-1) if has_classes else values[..., 0]
        for row, own in zip(self._differences, answers, strict=True):
            row += (answers != own if has_classes else (answers - own) ** 2) @ weights
        if not has_classes:  # Good predictions all follow the label; their residuals need not.
            values = values - part.targets.reshape(-1, 1)
        elif self._output.is_sigmoid:
            values = values[..., 1:]
        if self._origin is None:
            self._origin = values[:, weights.argmax(), :1, None].copy()
        roots = np.sqrt(weights)
        scaled = values - self._origin
        scaled *= roots[:, None]
        flat = scaled.reshape(len(values), -1)
        self._products += flat @ flat.T
        self._sums += scaled.sum(axis=-1) @ roots
        self._weight += weights.sum()
        self._entries += weights.sum() * values.shape[-1]

    def correlation(self) -> Array:
        covariance = self._products - np.outer(self._sums, self._sums) / self._entries
        with np.errstate(invalid="ignore", divide="ignore"):  # A constant correlates with nothing.
            deviations = np.sqrt(np.diag(covariance))
            return np.asarray(covariance / np.outer(deviations, deviations)).clip(-1, 1)

    def disagreement(self) -> Array:
        mean: Array = self._differences / self._weight
        return mean if self._output.has_classes else np.sqrt(mean)


def _curve(bins: Array) -> dict[str, list[float]]:
    weight, confidence, right = bins[:, bins[0] > 0]
    return {
        "confidence": (confidence / weight).tolist(),
        "accuracy": (right / weight).tolist(),
        "share": (weight / weight.sum()).tolist(),
    }


def _defined(matrix: Array) -> list[list[float | None]]:
    return [[None if math.isnan(value) else value for value in row] for row in matrix.tolist()]
