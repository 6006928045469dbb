"""Split conformal prediction on plain arrays (Vovk et al., 2005; Lei et al., 2018)."""

import dataclasses
import math
from collections.abc import Callable, Iterable

import numpy as np

from keras_snapshot.scoring import predictions
from keras_snapshot.scoring.predictions import Predictions
from keras_snapshot.scoring.widths import Scale, fit_scale
from keras_snapshot.utils.batches import Array

_LEAST_TO_FIT, _MOST_TO_FIT = 100, 10_000  # Samples, for the widths.
_LEAST_MISSES = 10  # Expected among the samples that are left for the quantile.
_MOST_ROWS_TO_FIT = 100_000


@dataclasses.dataclass(frozen=True)
class Rows:
    """What is kept of the predictions. Each array has the axes `(samples × places, units)`."""

    samples: Array  # Which one each row is of, with no axis of units.
    weights: Array
    scores: Array  # The absolute error, or minus the log of the true class's probability.
    labels: Array | None = None
    means: Array | None = None
    spreads: Array | None = None


def rows_of(
    parts: Iterable[tuple[Predictions, int]], shares: tuple[float, ...], temperature: float
) -> Rows:
    """Each part comes with its number of units. If that varies, they all count as one."""

    def kept() -> Iterable[Rows]:
        first = 0
        for part, units in parts:
            count, places = part.weights.shape
            mean = predictions.pooled(part.values, shares, temperature)
            if part.output.has_classes:
                labels = part.targets.argmax(axis=-1)
                scores = -np.log(np.take_along_axis(mean, labels[..., None], -1))
                found = {"scores": scores, "labels": labels}
            else:
                spreads = np.sqrt(predictions.pooled((part.values - mean) ** 2, shares))
                found = {"scores": abs(part.targets - mean), "means": mean, "spreads": spreads}
            samples, first = np.repeat(first + np.arange(count), places // units), first + count
            arrays = {"weights": part.weights, **found}
            yield Rows(samples, **{name: one.reshape(-1, units) for name, one in arrays.items()})

    held = predictions.held(kept())
    widths = {one.weights.shape[1] for one in held}
    units = widths.pop() if len(widths) == 1 else 1
    samples = [np.repeat(one.samples, one.weights.shape[1] // units) for one in held]
    joined = {
        name: np.concatenate([getattr(one, name).reshape(-1, units) for one in held])
        for name, array in vars(held[0]).items()
        if array is not None and name != "samples"
    }
    return Rows(np.concatenate(samples), **joined)


def quantile(scores: Array, weights: Array, samples: Array, coverage: float, what: str) -> float:
    """The least score that would cover enough of the weight, even if one more sample were missed.

    For one prediction a sample, that is the `ceil((n + 1) * coverage)`th smallest. For several, it
    is conformal risk control (Angelopoulos et al., 2022). `what` names the samples in a message.
    """
    by_sample = np.bincount(np.unique(samples, return_inverse=True)[1], weights, minlength=1)
    order, heaviest = np.argsort(scores), by_sample.max() or 1.0
    covered = np.cumsum(weights[order]) / heaviest
    count = by_sample.sum() / heaviest
    place = np.searchsorted(covered, coverage * (count + 1) * (1 - 1e-12))
    if place == len(scores):
        found = f"{count:.4g}"
        if not math.isclose(count, np.count_nonzero(by_sample)):
            found += ", counted in units of the heaviest"
        raise ValueError(
            f"A coverage of {coverage:g} needs at least "
            f"{math.ceil(coverage / (1 - coverage) - 1e-9):,} {what}, and the data has {found}. "
            "Pass more data, or lower `coverage`."
        )
    return float(scores[order[place]])


def fit_sets(
    rows: Rows, num_classes: int, coverage: float, per_class: bool, name: Callable[[int], str]
) -> Array:
    """The highest score in a set, by unit and, if `per_class`, by class."""
    assert rows.labels is not None
    thresholds = np.zeros((rows.scores.shape[1], num_classes if per_class else 1))
    for unit, own in enumerate(thresholds):
        groups = rows.labels[:, unit] * per_class
        ends = np.cumsum(np.bincount(groups, minlength=len(own)))
        for label, some in enumerate(np.split(np.argsort(groups), ends[:-1])):
            what = f"samples{f' of class {label}' * per_class}{name(unit)}"
            parts = rows.scores[some, unit], rows.weights[some, unit], rows.samples[some]
            own[label] = quantile(*parts, coverage, what)
    return thresholds


def fit_intervals(
    rows: Rows, table: Array | None, coverage: float, adaptive: bool, name: Callable[[int], str]
) -> tuple[Array, list[Scale]]:
    """For each unit, a half-width and what scales it. `table` has the inputs of each row.

    A scale is learned from some samples, and the half-width that goes with it from the others.
    """
    assert rows.means is not None
    assert rows.spreads is not None
    half_widths, scales = [], []
    columns = (one.T for one in (rows.scores, rows.weights, rows.means, rows.spreads))
    for unit, (errors, weights, means, spreads) in enumerate(zip(*columns, strict=True)):
        what, scale = f"samples{name(unit)}", Scale()
        half_width = quantile(errors, weights, rows.samples, coverage, what)
        is_set_aside = _set_aside(rows.samples, weights, coverage) if adaptive else np.False_
        if len(some := np.flatnonzero(is_set_aside & (weights > 0))):
            some = some[:: math.ceil(len(some) / _MOST_ROWS_TO_FIT)]
            inputs = None if table is None else table[some].astype(np.float64)
            scale = fit_scale(errors[some], means[some], spreads[some], inputs, coverage)
        if scale.of_members or scale.of_inputs:
            scores = errors / scale(means, spreads, table)
            half_width = quantile(scores, weights * ~is_set_aside, rows.samples, coverage, what)
        half_widths.append(half_width)
        scales.append(scale)
    return np.array(half_widths), scales


def _set_aside(samples: Array, weights: Array, coverage: float) -> Array:
    """The rows of a random half of the samples, or of none if either half would be too small."""
    by_sample = np.bincount(samples, weights)
    counted = np.random.default_rng(0).permutation(np.flatnonzero(by_sample))
    chosen, others = np.split(counted, [min(len(counted) // 2, _MOST_TO_FIT)])
    misses = by_sample[others].sum() / by_sample.max() * (1 - coverage)
    is_enough = len(chosen) >= _LEAST_TO_FIT and round(misses) >= _LEAST_MISSES
    return np.isin(samples, chosen) & is_enough
