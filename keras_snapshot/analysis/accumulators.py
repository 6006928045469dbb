"""The report's figures, from running sums whose size does not depend on that of the data."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_snapshot.analysis.formatting import PERCENTAGES
from keras_snapshot.analysis.intervals import PairedMeans
from keras_snapshot.scoring import predictions, scores
from keras_snapshot.scoring.metrics import Metric, OwnLoss, give_up_loss
from keras_snapshot.scoring.predictions import MemberOutputs, Predictions
from keras_snapshot.scoring.signature import Output
from keras_snapshot.utils.batches import Array

BINS = 15

_INNER_EDGES = np.linspace(0, 1, BINS + 1)[1:-1]


class Accumulator:
    """Scores each member, the mean of the last m for each m, and the ensemble as it is.

    Args:
        has_model: Whether the values have the user's model after the members.
        loss: The output's own, if the usual scores do not stand for it.
    """

    def __init__(
        self,
        output: Output,
        shares: Sequence[float],
        temperature: float,
        has_model: bool,
        loss: OwnLoss | None,
    ) -> None:
        self._output, self._shares, self._temperature = output, shares, temperature
        self._has_model, self._loss = has_model, loss
        self._num_rows = 2 * len(shares) + has_model  # One for each of `_models`.
        self._means: dict[str, PairedMeans] = collections.defaultdict(PairedMeans)
        self._bins = np.zeros((self._num_rows, 4, BINS))
        self._pairs, self._samples = _Pairs(len(shares), output), 0
        self._states: dict[Metric, list[Any]] = {}

    def add(self, part: Predictions) -> None:
        self._samples += int(part.weights.any(axis=-1).sum())
        self._pairs.add(dataclasses.replace(part, values=part.values[: len(self._shares)]))
        if part.targets is None:
            return
        functions = scores.for_output(self._output)
        by_sample = np.empty((len(functions), self._num_rows, len(part.weights)))
        for row, values in enumerate(self._models(part.values)):
            own = [score(values, part.targets) * part.weights for score in functions.values()]
            by_sample[:, row] = np.sum(own, axis=-1)
            if self._output.has_classes:
                confidence, weights = values.max(axis=-1), part.weights
                bins = np.searchsorted(_INNER_EDGES, confidence.ravel())
                sums = weights, weights * confidence, weights - own[0], weights**2
                self._bins[row] += [np.bincount(bins, one.ravel(), BINS) for one in sums]
        for name, rows in zip(functions, by_sample, strict=True):
            self._means[name].add(rows, part.weights.sum(axis=-1))

    def add_metrics(self, chunk: MemberOutputs, metrics: list[Metric]) -> None:
        """Apply the user's `metrics` to each model, and the output's own loss."""

        def each() -> Iterator[Array]:
            return (
                predictions.as_output(one, chunk.output) for one in self._models(chunk.to_mix())
            )

        for row, y_pred in enumerate(each() if metrics else ()):
            for metric in metrics:
                states = self._states.setdefault(metric, [None] * self._num_rows)
                states[row] = metric.update(states[row], chunk, y_pred)
        if self._loss:
            self._means["loss"].add(*self._loss.by_slice(chunk, each()))

    def figures(self, own_member: int | None) -> dict[str, Any]:
        """See `docs/report.md`. `own_member` is the user's model, if that is a member."""
        if self._loss and not np.isfinite(self._means["loss"].means).all():
            give_up_loss(self._output.name, "squared_error" in self._means)
            del self._means["loss"]
        count, rows = len(self._shares), self._rows()
        last = range(count - 1, 2 * count - 1)
        best = {  # The newest wins a tie.
            name: count - 1 - int(paired.means[:count][::-1].argmin())
            for name, paired in self._means.items()
        }
        each = self._means.items()
        figures = {
            "output": self._output.name,
            "samples": self._samples,
            "member_weights": list(self._shares),
            "temperature": self._temperature,
            "members": rows[:count],
            "last": [dict(rows[row]) for row in last],
            "last_margins": {n: [one.margin(row, best[n]) for row in last] for n, one in each},
            "ensemble": rows[-1],
            "gain": {name: {"best_member": best[name], **o.gain(best[name])} for name, o in each},
            "correlation": _defined(self._pairs.correlation()),
            "disagreement": _defined(self._pairs.disagreement()),
        }
        if (own := -2 if self._has_model else own_member) is not None:
            figures["model"] = dict(rows[own])
            figures["gain_over_model"] = {name: one.gain(own) for name, one in each}
        if self._output.has_classes:
            figures["reliability"] = {
                "members": [_curve(bins) for bins in self._bins[:count]],
                "ensemble": _curve(self._bins[-1]),
            }
        return figures

    def _rows(self) -> list[dict[str, float | None]]:
        columns = {name: paired.means for name, paired in self._means.items()}
        if self._output.has_classes:
            gaps = abs(self._bins[:, 1] - self._bins[:, 2]).sum(axis=-1)
            columns["calibration_error"] = gaps / self._means["error"].weight
        for metric, states in self._states.items():
            results = list(map(metric.result, states))
            for name in results[0]:
                names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
                free = next(one for one in names if one not in columns and one not in PERCENTAGES)
                columns[free] = np.array([one[name] for one in results])
        rows = _defined(np.transpose(list(columns.values())))
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def _models(self, values: Array) -> Iterator[Array]:
        """The members, oldest first; the means of the last 2, 3, ...; any model; the ensemble."""
        members = values[: len(self._shares)]
        yield from members
        total = members[-1].copy()
        for size, older in enumerate(members[-2::-1], 2):
            total += older
            yield total / size
        yield from values[len(members) :]
        yield predictions.pooled(members, self._shares, self._temperature)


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
        if not has_classes and part.targets is not None:
            # Good predictions all follow the label; their residuals need not.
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
    weight, confidence, right, squares = bins[:, bins[0] > 0]
    return {
        "confidence": (confidence / weight).tolist(),
        "accuracy": (right / weight).tolist(),
        "share": (weight / weight.sum()).tolist(),
        "samples": (weight**2 / squares).tolist(),
    }


def _defined(matrix: Array) -> list[list[float | None]]:
    return [[value if math.isfinite(value) else None for value in row] for row in matrix.tolist()]
