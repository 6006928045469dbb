"""A user's own metrics and loss, applied to any mixture of the members.

They get labels and outputs in the form that `evaluate` gives them. The state of a pass is kept
outside them, so one metric can follow many mixtures through the data, and is left as it was.
"""

import contextlib
import copy
import dataclasses
import inspect
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import keras
import numpy as np

from keras_snapshot.compat import evaluation, layer_utils, origins
from keras_snapshot.compat.evaluation import on_host, rows_of
from keras_snapshot.scoring import labels, predictions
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


class KerasMetrics:
    """What `compile` takes under these two names, for one output."""

    def __init__(self, metrics: Any = None, weighted_metrics: Any = None) -> None:
        self._arguments = {"metrics": metrics, "weighted_metrics": weighted_metrics}
        self._given = [
            m for m in keras.tree.flatten(self._arguments) if isinstance(m, keras.Metric)
        ]
        self._model: Any = None
        self._step: Any = None

    def update(self, state: Any, chunk: MemberOutputs, y_pred: Array) -> Any:
        if self._model is None:
            self._build(chunk, y_pred)
        data = self._data(chunk, y_pred)
        if self._replays:
            return _with_part(state, chunk, data)
        arguments = self._empty if state is None else state, _tensors(*data)
        try:
            return self._step(*arguments)
        except Exception:  # A user's metric may be written for eager tensors alone.
            self._step = self._updated
            return self._step(*arguments)

    def result(self, state: Any) -> dict[str, float]:
        with self._from_empty() if self._replays else self._holding(state):
            for data in state[0] if self._replays else ():
                self._model.compute_metrics(None, *_masked(*_tensors(*data)))
            found = self._model.get_metrics_result()
            found.pop("loss", None)  # Every compiled model tracks one.
            # A metric may give a dict, and F1 has a value for each class.
            pairs = (pair for k, v in found.items() for pair in _entries(k, v))
            return {name: float(np.mean(on_host(value))) for name, value in pairs}

    def _build(self, chunk: MemberOutputs, y_pred: Array) -> None:
        self._model = model = _compiled(**self._arguments)
        # Not as many rows as classes, with which labels of the wrong form would be broadcast.
        rows = np.arange(2 if y_pred.shape[chunk.output.axis] == 3 else 3) % len(y_pred)
        y, weights, mask = rows_of((chunk.labels, chunk.weights, chunk.mask), rows)
        few = MemberOutputs(chunk.output, chunk.values[:, rows], y, weights, mask, chunk.ignored)
        try:
            with self._from_empty():
                data = self._data(few, y_pred[rows])
                model.compute_metrics(None, *_masked(*_tensors(*data)))
                updated = list(map(_state_in_python, self._given))
                model.reset_metrics()
                # Such a metric can follow only one pass at a time, so the data is held for it.
                self._replays = updated != list(map(_state_in_python, self._given))
                self._empty = evaluation.as_tensors(
                    [one.numpy() for one in model.metrics_variables]
                )
        except Exception as error:
            self._model, given = None, filter(None, keras.tree.flatten(self._arguments))
            raise ValueError(
                f"Keras cannot apply {[getattr(one, 'name', one) for one in given]} to the output "
                f"'{chunk.output.name}' and its labels: {error}"
            ) from error
        self._step = evaluation.compiled(self._updated, model, may_fuse=False)

    def _data(self, chunk: MemberOutputs, y_pred: Array) -> tuple[Any, ...]:
        return chunk.labels, y_pred, chunk.weights, chunk.mask

    def _updated(self, state: list[Any], data: tuple[Any, ...]) -> list[Any]:
        with self._holding(state) as scope:
            self._model.compute_metrics(None, *_masked(*data))
        return list(map(scope.get_current_value, self._model.metrics_variables))

    def _holding(self, state: list[Any]) -> keras.StatelessScope:
        return keras.StatelessScope(zip(self._model.metrics_variables, state, strict=True))

    @contextlib.contextmanager
    def _from_empty(self) -> Iterator[None]:
        """A scope that resets the user's metrics, and gives them their state back afterwards."""
        before = [(one, one.numpy()) for metric in self._given for one in metric.variables]
        try:
            for metric in self._given:
                metric.reset_state()
            self._model.reset_metrics()
            yield
        finally:
            for metric in self._given:
                metric.reset_state()
            for variable, value in before:
                variable.assign(value)


class PassedMetric(KerasMetrics):
    """A Keras metric that was not compiled with the model, so may need other forms than it has.

    Keras's own get probabilities unless they are set up for logits, and one-hot labels unless they
    refuse those. A user's own gets the data as it is, unless it refuses that.
    """

    def __init__(self, metric: keras.Metric | str) -> None:
        super().__init__(weighted_metrics=[metric])
        self._is_stock = isinstance(metric, str) or (
            origins.is_stock(type(metric)) and type(metric) is not keras.metrics.MeanMetricWrapper
        )
        config = metric.get_config() if self._is_stock and not isinstance(metric, str) else {}
        limits = keras.tree.flatten([config.get("threshold"), config.get("thresholds")])
        self._takes_logits = bool(config.get("from_logits")) or limits in ([0, None], [None, 0])
        self._takes_targets = False

    def _build(self, chunk: MemberOutputs, y_pred: Array) -> None:
        self._takes_targets = self._is_stock and chunk.output.has_classes
        try:
            return super()._build(chunk, y_pred)
        except ValueError:
            if not chunk.labels_fit:
                raise
        self._takes_targets = not self._takes_targets
        super()._build(chunk, y_pred)

    def _data(self, chunk: MemberOutputs, y_pred: Array) -> tuple[Any, ...]:
        y, weights, output = chunk.labels, chunk.weights, chunk.output
        if self._is_stock and output.has_classes and output.is_logits != self._takes_logits:
            mean = predictions.probabilities_of(y_pred[None], output)[0]
            y_pred = predictions.as_output(mean, output, self._takes_logits)
        if self._takes_targets:
            targets, by_place = chunk.targets
            y = predictions.as_output(targets, output, as_logits=False)
            if output.has_classes and not output.is_sigmoid:  # They are 0 for a blank label.
                weights = by_place
        return y, y_pred, weights, chunk.mask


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
        return _with_part(state, chunk, (y, y_pred, weights))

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
        self._model = _compiled(loss=loss)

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
                yield float(on_host(self._model.compute_loss(None, *_masked(*_tensors(*data)))))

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


def _with_part(state: Any, chunk: MemberOutputs, part: tuple[Any, ...]) -> tuple[list[Any], int]:
    """A state that holds the data itself, and the bytes that the states of a report then take."""
    parts, size = state or (list[Any](), 0)
    parts.append(part)
    predictions.check_held(size := size + len(chunk.values) * 2 * part[1].nbytes)
    return parts, size


def _state_in_python(metric: keras.Metric) -> list[str]:
    leaves = keras.tree.flatten(dict(vars(metric)))
    with np.printoptions(threshold=sys.maxsize):
        return [repr(one) for one in leaves if not isinstance(one, keras.Variable)]


def _entries(name: str, result: Any) -> Iterable[tuple[str, Any]]:
    return result.items() if isinstance(result, dict) else [(name, result)]


def _compiled(**arguments: Any) -> keras.Model:
    """A model without layers, through which Keras applies these as it does in `evaluate`."""
    model = keras.Model(name="scores")
    model.compile(None, **arguments)
    return model


def _tensors(*arrays: Array | None) -> tuple[Any, ...]:
    def tensor(array: Any) -> Any:
        if array is None:
            return None
        is_real = array.dtype.kind == "f"
        return keras.ops.convert_to_tensor(array, keras.config.floatx() if is_real else None)

    return tuple(map(tensor, arrays))


def _masked(y: Any, y_pred: Any, weights: Any, mask: Any) -> tuple[Any, Any, Any]:
    return y, layer_utils.with_mask(y_pred, mask), weights
