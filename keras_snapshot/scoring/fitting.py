"""Fitting the members' weights (Caruana et al., 2004) and a temperature, on plain arrays."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from keras_snapshot.scoring import predictions
from keras_snapshot.scoring.predictions import Predictions
from keras_snapshot.utils.batches import Array

_LEAST_ROUNDS, _MOST_ROUNDS = 50, 200
_LEADERS = 40
_ROUNDS_PER_MEMBER = 4
_ROUNDING = 1e-9

_LIMIT = 100.0  # Temperatures are sought from 1 / _LIMIT to _LIMIT.


@dataclasses.dataclass(frozen=True)
class _Terms:
    """All that a score needs of the members. Mixing the rows is the same as mixing the members.

    That is far less than their outputs: for log loss, one number for each member and sample.
    """

    rows: Array  # `(members, terms)`.
    weights: Array
    group_sizes: Array  # For the error, how many terms in a row share each of the weights.


def choose_shares(parts: Iterable[Predictions], metric: str, current: Sequence[float]) -> Array:
    """The members' shares. They score no worse than one member, the plain mean, or `current`."""
    held = predictions.held(_terms(part, metric) for part in parts)
    rows = np.concatenate([terms.rows for terms in held], axis=1)
    weights = np.concatenate([terms.weights for terms in held])
    sizes = np.concatenate([terms.group_sizes for terms in held])
    starts = np.cumsum(sizes) - sizes
    del held

    def score(mixed: Array) -> float:
        """The score, but for a factor and a constant that do not depend on the shares."""
        if metric == "error":
            return float(np.logical_or.reduceat(mixed < 0, starts) @ weights)
        if metric == "log_loss":
            return -float(np.log(mixed) @ weights)
        return float((abs(mixed) if metric == "absolute_error" else mixed * mixed) @ weights)

    return greedy_shares(rows, score, current)


def greedy_shares(rows: Array, score: Callable[[Array], float], current: Sequence[float]) -> Array:
    """As `choose_shares`, for any `score` of a weighted mean of the members' `rows`."""
    count = len(rows)
    picks, total = np.zeros(count), np.zeros(rows.shape[1])
    tried, leaders = [], list[int]()
    for size in range(1, min(max(_LEAST_ROUNDS, _ROUNDS_PER_MEMBER * count), _MOST_ROUNDS) + 1):
        # Among many, all are tried only each time that the number of picks has doubled.
        allowed = range(count) if size.bit_count() == 1 else leaders
        # The newest wins a tie.
        ranked = sorted((score((total + rows[i]) / size), -i) for i in allowed)
        leaders = [-index for _, index in ranked[:_LEADERS]]
        picks[leaders[0]] += 1
        total += rows[leaders[0]]
        tried.append((ranked[0][0], picks / size))
    tried += [(score(own @ rows), own) for own in (np.full(count, 1 / count), np.array(current))]
    best = min(result for result, _ in tried)
    # The earliest of equals has the fewest members.
    return next(own for result, own in tried if result <= best + _ROUNDING * abs(best))


def _terms(part: Predictions, metric: str) -> _Terms:
    counted = part.weights > 0
    values, targets, weights = part.values[:, counted], part.targets[counted], part.weights[counted]
    if metric == "error":
        return _margins(values, targets.argmax(axis=-1), weights)
    if metric == "log_loss":
        samples, classes = np.nonzero(targets)
        rows, weights = values[:, samples, classes], weights[samples] * targets[samples, classes]
    elif metric == "absolute_error":
        rows = (values - targets)[..., 0]
    else:  # A sum of squares is the same for a matrix and for the R of its QR decomposition.
        residuals = ((values - targets) * np.sqrt(weights)[:, None]).reshape(len(values), -1)
        rows = np.transpose(np.linalg.qr(residuals.T, mode="r"))
        weights = np.ones(rows.shape[1])
    return _Terms(rows, weights, np.zeros(0, int))


def _margins(values: Array, labels: Array, weights: Array) -> _Terms:
    """The true class's lead over each rival, for the samples whose outcome the shares decide."""
    margins = np.take_along_axis(values, labels[None, :, None], axis=-1) - values
    # `argmax` gives a tie to the lower class.
    margins[(margins == 0) & (np.arange(values.shape[-1]) < labels[:, None])] = -1e-30
    behind = margins < 0
    rivals = behind.any(axis=0) & ~behind.all(axis=0).any(axis=-1, keepdims=True)
    sizes = rivals.sum(axis=-1)
    return _Terms(margins[:, rivals].astype(np.float32), weights[sizes > 0], sizes[sizes > 0])


@dataclasses.dataclass(frozen=True)
class _Logits:
    logits: Array  # `(rows, classes)`, with 0 the largest in each row.
    weights: Array
    at_labels: float  # The weighted sum of the logits of the true classes.


def fit_temperature(parts: Iterable[Predictions], shares: Sequence[float] | Array) -> float:
    """The `T` for which `softmax(log(mean) / T)` has the least log loss, or 1 if none has."""
    from scipy import optimize

    held = predictions.held(_logits(part, shares) for part in parts)
    bound = math.log(_LIMIT)
    if (first := _slope(-bound, held)) < 0 < _slope(bound, held):
        # As an argument: SciPy keeps the function, with all that it holds, until a collection.
        return math.exp(-optimize.brentq(_slope, -bound, bound, (held,), xtol=1e-5))
    if first >= 0:
        cause = "does no better than chance on this data. Check that the labels are the right ones"
    else:
        cause = "makes no errors to learn from on this data. Use more data, unseen in training"
    warnings.warn(f"No temperature fits, so it is 1: the ensemble {cause}.", stacklevel=3)
    return 1.0


def _slope(log_inverse: float, held: list[_Logits]) -> float:
    """Of the loss against 1 / T. The loss is convex in that, so it has one root at most."""
    total = 0.0
    for part in held:
        # Below this bound the powers are denormal numbers, which are slow, and add nothing.
        powers = np.exp(np.maximum(part.logits * math.exp(log_inverse), -80))
        powers[powers < 1e-34] = 0
        expected = np.einsum("rk,rk->r", powers, part.logits) / powers.sum(axis=-1)
        total += float(expected @ part.weights) - part.at_labels
    return total


def _logits(part: Predictions, shares: Sequence[float] | Array) -> _Logits:
    counted = part.weights > 0
    logs = np.log(predictions.pooled(part.values, shares)[counted])
    logits = (logs - logs.max(axis=-1, keepdims=True)).astype(np.float32)
    weights = part.weights[counted]
    return _Logits(logits, weights, float((logits * part.targets[counted]).sum(axis=-1) @ weights))
