"""Scoring mixtures of one model's weights by its own compiled loss and metrics."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.compat import backend, evaluation, layer_utils, origins, trainer_utils
from keras_snapshot.compat.evaluation import as_tensors, on_host, rows_of
from keras_snapshot.compat.private import patched
from keras_snapshot.scoring import held_batches, labels, predictions
from keras_snapshot.scoring.held_batches import Batches, bytes_in
from keras_snapshot.scoring.label_logits import LabelLogits
from keras_snapshot.scoring.passes import joined, passes_over, split
from keras_snapshot.scoring.predictions import MemberOutputs
from keras_snapshot.scoring.signature import Output
from keras_snapshot.utils.batches import Array, rows_in

_MERGED_ROWS, _MERGED_VALUES = 2**13, 2**23
_OWN_METHODS = ("test_step", "compute_loss", "compute_metrics")

Weights = dict[int, Array]  # By the `id` of a variable. The others are as the model has them.


@dataclasses.dataclass
class _Result:
    """What a network gives for some rows."""

    outputs: list[Array]  # Class probabilities as `predictions` has them, or other values.
    masks: list[Array | None]
    penalties: Array  # All that is added to the loss, and the part of it for weights.


@dataclasses.dataclass
class Outcome:
    """One set of weights on all the data, with a result for each group of batches."""

    weights: Weights
    results: list[_Result]


class Validation:
    """Runs each candidate once, and then scores any mixture from the stored outputs.

    Batches of one shape are scored together, which is quicker, and the same for a loss that is a
    mean over samples.

    Args:
        model: The model, whose variables must be up to date at each call.
        outputs: Those of its signature.
        num_held: For how many candidates there must be room.
        with_metrics: Whether scores have more than the loss.
    """

    def __init__(
        self,
        model: keras.Model,
        batches: Batches,
        outputs: list[Output],
        num_held: int,
        with_metrics: bool,
    ) -> None:
        self._model, self.batches, self.outputs = model, batches, outputs
        self._num_held, self._with_metrics = num_held, with_metrics
        self._has_own_methods = any(origins.overrides(model, name) for name in _OWN_METHODS)
        self._has_hidden_logits = [False] * len(outputs)
        self._label_logits = (
            None if self._has_own_methods or with_metrics else LabelLogits.of(model)
        )
        self._keeps_label_alone = False
        self._nest: Any = None  # How the outputs are nested.
        self._groups: list[list[int]] = []  # Of the batches that are scored together.
        self._rows = np.zeros(0, int)  # Of each batch.
        self._passes: list[tuple[Any, list[int]]] = []
        self._targets: list[Any] = []  # The labels and sample weights of each group.
        self._forward = evaluation.compiled(self._forward_step, model, may_fuse=True)
        self._score = evaluation.compiled(self._score_step, model, may_fuse=False)
        variables = model.metrics_variables
        with keras.StatelessScope([(v, np.zeros(v.shape, v.dtype)) for v in variables]) as scope:
            model.reset_metrics()
        self._reset = [scope.get_current_value(variable) for variable in variables]

    @property
    def rows(self) -> int:
        return sum(rows_in(x) for x, _, _ in self.batches.kept)

    @property
    def tempered(self) -> list[str]:
        """The outputs whose temperature can be fitted. Some weights must have been run."""
        return [o.name for o in self.outputs if o.has_classes and not self._keeps_label_alone]

    def predict(self, weights: Weights) -> Outcome:
        values = self._values(weights)

        def run(batch: tuple[Any, Any, Any]) -> Any:
            y = batch[1] if self._label_logits and isinstance(batch[1], np.ndarray) else None
            outputs, masks, penalties = self._forward(values, *as_tensors((batch[0], y)))
            return (
                list(map(on_host, outputs)),
                list(map(on_host, masks)),
                np.array(list(map(float, penalties))),
            )

        if not self._groups:
            size = 2 * bytes_in(run(self.batches.kept[0])) * self._num_held  # In double precision.
            while size * len(self.batches.kept) > held_batches.MAX_BYTES and self.batches.kept[1:]:
                self.batches.halve()
            self._rows = np.array([rows_in(x) for x, _, _ in self.batches.kept])
            self._passes = passes_over(self.batches.kept, self._model, run)
        each = [part for one, rows in self._passes for part in split(run(one), rows)]
        if not self._groups:
            self._group(each)
        return Outcome(weights, [self._merged(group, each) for group in self._groups])

    def score(
        self,
        mixture: Sequence[tuple[Outcome, float]],
        temperatures: Mapping[str, float],
        by_batch: bool = False,
        with_weight_penalty: bool = True,
    ) -> dict[str, float]:
        """The logs that `evaluate` would give for an ensemble, whose newest member comes last."""
        newest, shares = mixture[-1][0], [share for _, share in mixture]

        def mixed(results: tuple[_Result, ...]) -> _Result:
            columns = zip(*(result.outputs for result in results), strict=True)
            outputs = [
                _mixed(column, shares, output, temperatures.get(output.name, 1.0))
                for column, output in zip(columns, self.outputs, strict=True)
            ]
            total, of_weights = np.dot(shares, [result.penalties for result in results])
            penalties = (total, of_weights) if with_weight_penalty else (total - of_weights, 0)
            return _Result(outputs, results[-1].masks, np.array(penalties))

        by_group = zip(*(outcome.results for outcome, _ in mixture), strict=True)
        return self._logs(map(mixed, by_group), newest.weights, by_batch)

    def ideal_and_random(self, like: Outcome) -> list[dict[str, float]]:
        """The logs of outputs that equal the labels, and of those same outputs in another order."""
        names, ideal = [output.name for output in self.outputs], []
        for result, (y, _) in zip(like.results, self._targets, strict=True):
            outputs = []
            for index, (own, output) in enumerate(zip(result.outputs, self.outputs, strict=True)):
                shaped = _mixed([own], [1.0], output, 1.0)[None]
                given = MemberOutputs(
                    _of_logits(output), shaped, labels.of_output("labels", y, names, index)
                )
                outputs.append(given.ideal())
            ideal.append(dataclasses.replace(result, outputs=outputs))
        shuffle = np.random.default_rng(0).permutation
        random = [
            dataclasses.replace(one, outputs=list(map(shuffle, one.outputs))) for one in ideal
        ]
        return [self.score([(Outcome(like.weights, one), 1.0)], {}) for one in (ideal, random)]

    def _values(self, weights: Weights) -> list[Any]:
        pairs = ((weights.get(id(one)), one) for one in self._model.variables)
        return [ops.convert_to_tensor(one.value if own is None else own) for own, one in pairs]

    def _forward_step(self, values: list[Any], x: Any, y: Any) -> Any:
        model = self._model
        with evaluation.holding(model.variables, values):
            nest = model(x, **layer_utils.call_arguments(model))
            penalties = trainer_utils.total_penalty(model), trainer_utils.weight_penalty(model)
        self._nest = keras.tree.map_structure(lambda _: 0, nest)
        outputs = keras.tree.flatten(nest)
        masks = list(map(layer_utils.mask_of, outputs))
        for index, output in enumerate(self.outputs if backend.losses_read_hidden_logits() else ()):
            logits = layer_utils.hidden_logits(outputs[index])
            if output.has_classes and not output.is_logits and logits is not None:
                outputs[index], self._has_hidden_logits[index] = logits, True
        if self._label_logits and y is not None and not outputs[1:]:
            own = dataclasses.replace(self.outputs[0], shape=tuple(outputs[0].shape))
            # All of it would take gigabytes. Keras clips probabilities, so there each one counts.
            if own.is_vocabulary and own.is_logits:
                outputs = [self._label_logits.outputs(outputs[0], y)]
                self._keeps_label_alone = True
        return outputs, masks, penalties

    def _group(self, each: list[Any]) -> None:
        filling: dict[Any, list[int]] = {}
        for index, ((x, *targets), (*results, _)) in enumerate(
            zip(self.batches.kept, each, strict=True)
        ):
            rows = rows_in(x)
            leaves = [one for one in keras.tree.flatten([targets, results]) if one is not None]
            by_rows = all(isinstance(o, np.ndarray) and o.shape[:1] == (rows,) for o in leaves)
            key = (
                str([o.shape[1:] for o in leaves])
                if by_rows and not self._has_own_methods
                else index
            )
            count = len(filling.get(key, ())) + 1
            size = sum(getattr(one, "size", 0) for one in leaves)
            if count == 1 or count * rows > _MERGED_ROWS or count * size > _MERGED_VALUES:
                filling[key] = []
                self._groups.append(filling[key])
            filling[key].append(index)
        self._targets = [joined([self.batches.kept[i][1:] for i in one]) for one in self._groups]
        if self._label_logits and self._keeps_label_alone:
            self._targets = [(self._label_logits.labels(y), own) for y, own in self._targets]

    def _merged(self, group: list[int], each: list[Any]) -> _Result:
        outputs, masks = joined([each[index][:2] for index in group])
        for index, output in enumerate(self.outputs):
            if output.has_classes:
                kind = _of_logits(output) if self._has_hidden_logits[index] else output
                outputs[index] = predictions.probabilities_of(outputs[index][None], kind)[0]
        penalties = np.average([each[i][2] for i in group], axis=0, weights=self._rows[group])
        return _Result(outputs, masks, penalties)

    def _logs(
        self, results: Iterator[_Result], weights: Weights, by_batch: bool
    ) -> dict[str, float]:
        values = self._values(weights) if self._has_own_methods else []
        state, losses, sizes = self._reset, [], []
        for result, group, targets in zip(results, self._groups, self._targets, strict=True):
            given = (result.outputs, result.masks, *targets)
            ends = np.cumsum([0, *self._rows[group]])
            ends = ends if by_batch else ends[[0, -1]]
            x = self.batches.kept[group[0]][0] if self._has_own_methods else None
            for start, end in itertools.pairwise(ends):
                part = rows_of(given, slice(start, end)) if ends[2:].size else given
                penalty = np.array(result.penalties[0], keras.config.floatx())
                logs, loss, state = self._score(state, values, *as_tensors((x, *part, penalty)))
                losses.append(loss)
                sizes.append(end - start)
        found = {name: on_host(value) for name, value in logs.items()}
        if loss is not None:
            found["loss"] = np.average(list(map(float, losses)), weights=sizes)
        return {name: float(np.mean(v)) for name, v in found.items() if not isinstance(v, dict)}

    def _score_step(
        self,
        state: Any,
        values: Any,
        x: Any,
        outputs: Any,
        masks: Any,
        y: Any,
        weights: Any,
        penalty: Any,
    ) -> Any:
        model, trackers = self._model, self._model.metrics_variables
        outputs = map(_activated, outputs, self.outputs, self._has_hidden_logits)
        y_pred = keras.tree.pack_sequence_as(
            self._nest, list(map(layer_utils.with_mask, outputs, masks))
        )
        own_call, logs, loss = model.call, {}, None
        # What a `call` leaves on a layer, a method of the user's may read.
        layers = layer_utils.all_layers(model) if self._has_own_methods else []
        must_run = any(
            origins.assigned_by(type(one).call)
            for one in layers
            if not origins.is_library(type(one))
        )

        @functools.wraps(own_call)
        def call(*args: Any, **kwargs: Any) -> Any:
            if must_run:
                own_call(*args, **kwargs)
            return y_pred

        variables = [*trackers, *(model.variables if values else ())]
        with evaluation.holding(variables, [*state, *values]) as scope, patched(model, call=call):
            if origins.overrides(model, "test_step"):
                data = keras.utils.pack_x_y_sample_weight(x, y, weights)
                logs = trainer_utils.run_step(model, "test_step", data)
            else:
                if must_run:
                    model(x, **layer_utils.call_arguments(model))
                with trainer_utils.with_penalties(model, [penalty]):
                    loss = trainer_utils.compute_loss(model, x, y, y_pred, weights, False)
                if self._with_metrics:
                    logs = model.compute_metrics(x, y, y_pred, weights)
        return dict(logs), loss, list(map(scope.get_current_value, trackers))


def _mixed(
    column: Sequence[Array], shares: Sequence[float], output: Output, temperature: float
) -> Array:
    """An ensemble's output, and for classes its logits. Of labels and ids, the newest member's."""
    if "float" not in column[0].dtype.name:
        return column[-1]
    mean = sum(share * values for share, values in zip(shares, column, strict=True))
    return predictions.as_output(np.asarray(mean), output, as_logits=True) / temperature


def _activated(value: Any, output: Output, has_hidden_logits: bool) -> Any:
    """What `_mixed` gave, as the model would give it."""
    if not output.has_classes:
        return value
    logits = value if output.is_sigmoid else ops.log_softmax(value, axis=output.axis)
    if output.is_logits:
        return logits
    result = ops.sigmoid(logits) * 1 if output.is_sigmoid else ops.exp(logits)
    if has_hidden_logits:
        layer_utils.set_hidden_logits(result, logits)
    return result


def _of_logits(output: Output) -> Output:
    is_probability = output.has_classes and not output.is_logits
    return dataclasses.replace(output, kind=f"{output.kind}_logits") if is_probability else output
