"""Keras metrics, with the state of each pass kept outside them, and the user's left as it was."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import evaluation, layer_utils, origins
from keras_snapshot.compat.evaluation import on_host, rows_of
from keras_snapshot.compat.train_step import statelessly
from keras_snapshot.scoring import labels, predictions
from keras_snapshot.scoring.predictions import MemberOutputs
from keras_snapshot.utils.batches import Array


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
            return with_part(state, chunk, data)
        arguments = self._empty if state is None else state, in_floatx(*data)
        try:
            return self._step(*arguments)
        except Exception:  # A user's metric may be written for eager tensors alone.
            self._step = self._updated
            return self._step(*arguments)

    def result(self, state: Any) -> dict[str, float]:
        return self._replayed(state[0]) if self._replays else self._results_of(state)

    def _build(self, chunk: MemberOutputs, y_pred: Array) -> None:
        self._model = model = compiled_model(**self._arguments)
        # Not as many rows as classes, with which labels of the wrong form would be broadcast.
        rows = np.arange(2 if y_pred.shape[chunk.output.axis] == 3 else 3) % len(y_pred)
        y, weights, mask = rows_of((chunk.labels, chunk.weights, chunk.mask), rows)
        few = MemberOutputs(chunk.output, chunk.values[:, rows], y, weights, mask, chunk.ignored)
        try:
            with self._from_empty():
                self._apply(self._data(few, y_pred[rows]))
                model.reset_metrics()
                self._empty = evaluation.as_tensors(
                    [one.numpy() for one in model.metrics_variables]
                )
        except Exception as error:
            self._model, given = None, filter(None, keras.tree.flatten(self._arguments))
            raise ValueError(
                f"Keras cannot apply {[getattr(one, 'name', one) for one in given]} to the output "
                f"'{chunk.output.name}' and its labels. On {len(rows)} samples it said: {error}"
            ) from error
        self._replays = not self._keeps_passes_apart(chunk, y_pred)
        self._step = evaluation.compiled(self._updated, model, may_fuse=False)

    def _keeps_passes_apart(self, chunk: MemberOutputs, y_pred: Array) -> bool:
        """Whether all the state is in Keras variables. If not, the data of each pass is held."""
        users = [one for one in self._given if not origins.is_library(type(one))]
        if not users or not all(one.variables for one in users):
            return not users
        try:
            own, other = (self._data(chunk, one) for one in (y_pred, 1 - y_pred))
            expected = self._replayed([own])
            with self._from_empty():
                states = [
                    self._updated(self._empty, in_floatx(*one)) for one in (other, own, other)
                ]
                # As text, NaN equals itself.
                return str(self._results_of(states[1])) == str(expected)
        except Exception:
            return False

    def _data(self, chunk: MemberOutputs, y_pred: Array) -> tuple[Any, ...]:
        return chunk.labels, y_pred, _by_place(chunk), chunk.mask

    def _apply(self, data: tuple[Any, ...]) -> None:
        self._model.compute_metrics(None, *masked(*in_floatx(*data)))

    def _replayed(self, parts: list[tuple[Any, ...]]) -> dict[str, float]:
        with self._from_empty():
            list(map(self._apply, parts))
            return self._results()

    def _results(self) -> dict[str, float]:
        found = self._model.get_metrics_result()
        found.pop("loss", None)  # Every compiled model tracks one.
        # A metric may give a dict, and F1 has a value for each class.
        pairs = (pair for k, v in found.items() for pair in _entries(k, v))
        return {name: float(np.mean(on_host(value))) for name, value in pairs}

    def _updated(self, state: list[Any], data: tuple[Any, ...]) -> list[Any]:
        update = functools.partial(self._model.compute_metrics, None, *masked(*data))
        return statelessly(update, self._model.metrics_variables, state)[1]

    def _results_of(self, state: list[Any]) -> dict[str, float]:
        return dict(statelessly(self._results, self._model.metrics_variables, state)[0])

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
    refuse those or are set up for class numbers. A user's own gets the data as it is, unless it
    refuses that.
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
        # Given probabilities, these would give a number that means nothing.
        is_equality = type(metric) is keras.metrics.Accuracy
        self._is_iou = "sparse_y_pred" in config
        self._takes_numbers = [is_equality or config.get(f"sparse_y_{k}") for k in ("true", "pred")]
        is_f_score = metric == "f1_score" or isinstance(metric, keras.metrics.FBetaScore)
        self._takes_likeliest = self._is_stock and is_f_score and config.get("threshold") is None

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
        (y, _, weights, mask), output = super()._data(chunk, y_pred), chunk.output
        if self._is_stock and output.has_classes and output.is_logits != self._takes_logits:
            mean = predictions.probabilities_of(y_pred[None], output)[0]
            y_pred = predictions.as_output(mean, output, self._takes_logits)
        if not self._takes_targets:
            return y, y_pred, weights, mask
        targets, by_place = chunk.targets
        y = predictions.as_output(targets, output, as_logits=False)
        if output.is_sigmoid:
            is_one_unit = y_pred.ndim == 1 or y_pred.shape[-1] == 1
            if self._takes_numbers[1] or (self._takes_likeliest and is_one_unit):
                y_pred = y_pred.round()
        elif output.has_classes:  # These weights have the mask, and are 0 for a blank label.
            weights, mask, pair = by_place, None, (y, y_pred)
            if self._is_iou and not (weights % 1).any():  # It counts in integers, and warns.
                weights = weights.astype(np.int32)
            y, y_pred = (
                one.argmax(output.axis) if as_numbers else one
                for one, as_numbers in zip(pair, self._takes_numbers, strict=True)
            )
            if output.axis in (-1, by_place.ndim):  # F1 takes nothing but a table.
                y, y_pred, weights = (
                    one.reshape(-1, *one.shape[by_place.ndim :]) for one in (y, y_pred, weights)
                )
        return y, y_pred, weights, mask


def with_part(state: Any, chunk: MemberOutputs, part: tuple[Any, ...]) -> tuple[list[Any], int]:
    """A state that holds the data itself, and the bytes that the states of a report then take."""
    parts, size = state or (list[Any](), 0)
    parts.append(part)
    predictions.check_held(size := size + len(chunk.values) * 2 * part[1].nbytes)
    return parts, size


def _by_place(chunk: MemberOutputs) -> Array | None:
    """The sample weights. Keras does not spread one for each sequence over a mask."""
    if chunk.weights is None or chunk.mask is None:
        return chunk.weights
    return np.array(labels.weights_of(chunk.weights, chunk.mask.shape))


def _entries(name: str, result: Any) -> Iterable[tuple[str, Any]]:
    return result.items() if isinstance(result, dict) else [(name, result)]


def compiled_model(**arguments: Any) -> keras.Model:
    """A model without layers, through which Keras applies these as it does in `evaluate`."""
    model = keras.Model(name="scores")
    model.compile(None, **arguments)
    return model


def in_floatx(*arrays: Array | None) -> tuple[Any, ...]:
    def tensor(array: Any) -> Any:
        if array is None:
            return None
        is_real = array.dtype.kind == "f"
        return keras.ops.convert_to_tensor(array, keras.config.floatx() if is_real else None)

    return tuple(map(tensor, arrays))


def masked(y: Any, y_pred: Any, weights: Any, mask: Any) -> tuple[Any, Any, Any]:
    return y, layer_utils.with_mask(y_pred, mask), weights
