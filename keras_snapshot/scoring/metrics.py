"""A user's own metrics and loss, applied to any mixture of the members.

They get labels and outputs in the form that `evaluate` gives them. The state of a pass is kept
outside them, so one metric can follow many mixtures through the data, and is left as it was.
"""

import copy
import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import keras
import numpy as np

from keras_snapshot.compat.evaluation import on_host, rows_of
from keras_snapshot.scoring import labels, predictions
from keras_snapshot.scoring.keras_metrics import (
    PassedMetric,
    compiled_model,
    in_floatx,
    masked,
    with_part,
)
from keras_snapshot.scoring.passes import joined
from keras_snapshot.scoring.predictions import MemberOutputs
from keras_snapshot.utils.batches import Array

_CHUNK_VALUES = 2**20
_SLICES, _LEAST_ROWS = 32, 16


class Metric(Protocol):
    """A pass begins with a state of `None`."""

    def update(self, state: Any, chunk: MemberOutputs, y_pred: Array) -> Any: ...

    def result(self, state: Any) -> dict[str, float]: ...


def chunks_of(batches: Iterable[MemberOutputs]) -> Iterator[MemberOutputs]:
    """Batches of one shape, joined, since most of a metric's time goes on each call."""

    def arrays(batch: MemberOutputs) -> tuple[Any, ...]:
        return batch.values.swapaxes(0, 1), batch.labels, batch.weights, batch.mask

    def shapes(batch: MemberOutputs) -> list[Any]:
        return [None if one is None else one.shape[1:] for one in arrays(batch)]

    for _, group in itertools.groupby(batches, shapes):
        for first in (alike := iter(group)):
            count = _CHUNK_VALUES // max(first.values.size, 1)
            some = [first, *itertools.islice(alike, count)]
            values, *rest = joined(list(map(arrays, some)))
            fields = dict(zip(("labels", "weights", "mask"), rest, strict=True))
            yield dataclasses.replace(some[-1], values=values.swapaxes(0, 1), **fields)


def of_user(metric: Any, argument: str) -> Metric:
    """A Keras metric, its name, or a function, as a user passed it in `argument`."""
    if isinstance(metric, keras.Metric | str):
        return PassedMetric(metric)
    if callable(metric) and not inspect.isclass(metric):
        return FunctionMetric(metric)
    raise ValueError(
        f"`{argument}` takes a Keras metric, such as keras.metrics.AUC(), its name, or a function "
        f"of `y_true` and `y_pred`. Received: {metric!r}."
    )


def scored(metric: Metric, pairs: Iterable[tuple[MemberOutputs, Array]]) -> dict[str, float]:
    """The result of a whole pass over chunks, each with a prediction for it."""
    state = None
    for chunk, y_pred in pairs:
        state = metric.update(state, chunk, y_pred)
    return metric.result(state)


def names_of(metric: Metric, batch: MemberOutputs) -> list[str]:
    """Those of its results, from a trial on one member. It raises if it refuses the data."""
    y_pred = predictions.as_output(batch.to_mix()[0], batch.output)
    return list(scored(metric, [(batch, y_pred)]))


class FunctionMetric:
    """A function of NumPy arrays. It is called once on all the data, as an AUC must be."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        named = getattr(function, "func", function)
        self._name = str(getattr(named, "__name__", getattr(named, "name", type(named).__name__)))

    def update(self, state: Any, chunk: MemberOutputs, y_pred: Array) -> Any:
        weights = chunk.weights
        if chunk.mask is not None:
            weights = labels.weights_of(weights, chunk.mask.shape) * chunk.mask
        y = chunk.labels
        if y is not None and labels.have_shape(y, y_pred.shape):
            y = y.reshape(y_pred.shape)  # Or a row of labels would be broadcast against a column.
        return with_part(state, chunk, (y, y_pred, weights))

    def result(self, state: Any) -> dict[str, float]:
        if len({y_pred.shape[1:] for _, y_pred, _ in state[0]}) > 1:
            raise ValueError(
                f"The function '{self._name}' gets all the data at once, but the batches differ in "
                "shape. Pad them alike, or wrap it in keras.metrics.MeanMetricWrapper."
            )
        y, y_pred, weights = joined(state[0])
        if weights is not None and "sample_weight" in inspect.signature(self._function).parameters:
            found, weights = self._function(y, y_pred, sample_weight=weights), None
        else:
            found = self._function(y, y_pred)
        found = np.asarray(on_host(found), np.float64)
        if weights is None:
            return {self._name: float(found.mean())}
        if found.shape[:1] != y_pred.shape[:1]:
            raise ValueError(
                f"The data has sample weights or a mask, which the function '{self._name}' would "
                "ignore. Give it a `sample_weight` argument, or return a value for each sample."
            )
        if weights.ndim > found.ndim:
            weights = weights.mean(axis=tuple(range(found.ndim, weights.ndim)))
        weights = labels.weights_of(weights, found.shape)
        return {self._name: float(np.average(found, weights=weights))}


class OwnLoss:
    """The mean of an output's compiled loss, without penalties."""

    def __init__(self, loss: Any) -> None:
        if isinstance(loss, keras.Loss) and loss.reduction in (None, "none", "sum"):
            loss = copy.copy(loss)
            loss.reduction = "sum_over_batch_size"
        self._model = compiled_model(loss=loss)

    def by_slice(
        self, chunk: MemberOutputs, each: Iterable[Array], count: int = _SLICES
    ) -> tuple[Array, Array]:
        """By prediction and slice of the rows, the loss times the slice's size; and those sizes.

        A loss may give only its mean, so it takes slices to see how that varies.
        """
        rows, mask = chunk.values.shape[1], chunk.mask
        ends = np.linspace(0, rows, max(min(count, rows // _LEAST_ROWS), 1) + 1).astype(int)
        slices = list(itertools.starmap(slice, itertools.pairwise(ends)))
        sizes = np.diff(ends) if mask is None else np.array([mask[one].sum() for one in slices])

        def losses_of(y_pred: Array) -> Iterator[float]:
            for part in slices:
                data = rows_of((chunk.labels, y_pred, chunk.weights, mask), part)
                yield float(on_host(self._model.compute_loss(None, *masked(*in_floatx(*data)))))

        return sizes * np.array([list(losses_of(one)) for one in each]), sizes

    def update(self, state: Any, chunk: MemberOutputs, y_pred: Array) -> Any:
        sums, rows = self.by_slice(chunk, [y_pred], 1)
        return np.add(0 if state is None else state, [sums.item(), rows.item()])

    def result(self, state: Any) -> dict[str, float]:
        return {"loss": float(state[0] / state[1])}


def give_up_loss(name: str, labels_fit: bool) -> None:
    """For an output whose own loss is not finite: warn if the usual scores can serve, or raise."""
    found = f"The loss of the output '{name}' is not finite on this data"
    if not labels_fit:
        raise ValueError(f"{found}. Check the inputs and the labels for NaN and infinity.")
    warnings.warn(f"{found}, so it is judged by squared error.", stacklevel=4)


def without_labels(batch: MemberOutputs) -> MemberOutputs:
    """For the scores that need none, where only the loss understands them."""
    return batch if batch.labels_fit else dataclasses.replace(batch, labels=None)
