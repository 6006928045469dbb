"""Scores on plain arrays, lower being better. Each takes away the last axis: that of classes."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from keras_snapshot.scoring.predictions import Predictions
from keras_snapshot.scoring.signature import Output
from keras_snapshot.utils.batches import Array

Score = Callable[[Array, Array], Any]

NAMES = ("error", "log_loss", "brier", "squared_error", "absolute_error")


def error(values: Array, targets: Array) -> Any:
    """Whether the likeliest class is the wrong one."""
    return values.argmax(axis=-1) != targets.argmax(axis=-1)


def log_loss(values: Array, targets: Array) -> Any:
    """Cross-entropy, in nats."""
    logs = np.log(values, where=targets > 0, out=np.zeros_like(values))
    return -np.einsum("...k,...k->...", logs, targets)


def brier(values: Array, targets: Array) -> Any:
    """The squared distance. For two classes it is halved, which makes it (p - y) ** 2."""
    return squared_error(values, targets) / (2 if values.shape[-1] == 2 else 1)


def squared_error(values: Array, targets: Array) -> Any:
    residuals = values - targets
    return np.einsum("...k,...k->...", residuals, residuals)


def absolute_error(values: Array, targets: Array) -> Any:
    return abs(values - targets).sum(axis=-1)


def for_output(output: Output) -> dict[str, Score]:
    """The scores that suit an output, by name."""
    if output.has_classes:
        return {"error": error, "log_loss": log_loss, "brier": brier}
    return {"squared_error": squared_error, "absolute_error": absolute_error}


def chosen(metric: str | None, output: Output) -> str:
    """The name in a user's `metric` argument. By default it is that of the usual loss."""
    if metric is None:
        return "log_loss" if output.has_classes else "squared_error"
    if metric not in (names := list(for_output(output))):
        raise ValueError(
            f"`metric` must be one of {names} for the output '{output.name}', whose kind is "
            f"'{output.kind or 'values'}'. Received: {metric!r}."
        )
    return metric


def means(
    parts: Iterable[Predictions], metric: str, predict: Callable[[Array], Iterable[Array]]
) -> Array:
    """The weighted mean score of each prediction that `predict` makes from the members' values."""
    sums, total = np.zeros(()), 0.0
    for part in parts:
        score = for_output(part.output)[metric]
        own = [(score(one, part.targets) * part.weights).sum() for one in predict(part.values)]
        sums, total = sums + own, total + part.weights.sum()
    return sums / total
