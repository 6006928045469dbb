"""Training one network to give what an ensemble gives.

`keras.distillation.Distiller` would freeze the ensemble's members for good, and it takes every
output for softmax logits and ignores sample weights and masks.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.compat import layer_utils, origins, trainer_utils
from keras_snapshot.compat.layer_utils import stateless_scope
from keras_snapshot.ensemble.combining import finite, log_probabilities, tempered, widened
from keras_snapshot.ensemble.member_outputs import check_is_ensemble
from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.ensemble.weight_sharing import PreparedMembers
from keras_snapshot.ensemble.wrappers import FunctionModel
from keras_snapshot.scoring import labels
from keras_snapshot.scoring.signature import Output, Signature, for_each_output
from keras_snapshot.tuning import batch_statistics, networks
from keras_snapshot.utils import (
    arguments,
    batches,
    comparing,
    input_specs,
    lora,
    objectives,
    text,
    trials,
)
from keras_snapshot.utils.batches import Batch, rows_in

_PACKED = "inputs of the student"
_PEAK_RATE = 1e-3
_MAX_STORED_BYTES = 2**30
_TABLE_BATCH, _TABLE_WEIGHTS = 1024, 2**20

_LEAST_ROWS = 8


def distill(
    ensemble: SnapshotEnsemble,
    x: Any,
    y: Any = None,
    *,
    student: keras.Model | None = None,
    epochs: int = 10,
    optimizer: keras.Optimizer | str | None = None,
    temperature: float = 2.0,
    label_weight: float = 0.5,
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    validation_data: Any = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    verbose: Any = "auto",
) -> keras.Model:
    """Return one network, trained on the ensemble's soft outputs. `ensemble` is left unchanged.

    Args:
        ensemble: The teacher, with its weights, views and temperature.
        x, y, sample_weight, batch_size: Training data, as for `fit`. Labels are as the
            ensemble's loss takes them, and may be left out.
        student: The network to train and return. It needs the ensemble's inputs, outputs and
            final activations. Defaults to a copy of the newest member.
        epochs: Passes over the data.
        optimizer: Defaults to Adam, with a rate that rises to 0.001 and falls along a cosine.
        temperature: It divides both models' logits, so that unlikely classes count too.
        label_weight: The share of the loss that is the ensemble's own loss on the labels, if there
            are labels and a loss.
        steps: The batches of an epoch. Needed for generators and endless data.
        validation_data, callbacks, verbose: As for `fit`. A callback that saves gets the student.

    Returns:
        The trained student, compiled with the ensemble's loss and metrics.

    Raises:
        ValueError: If `student` does not have the ensemble's outputs, or the data or the weights
            come to hold NaN.

    Example:
        ```python
        network = ks.distill(ensemble, x_train, y_train, epochs=10)
        ```
    """
    check_is_ensemble(ensemble, "distill")
    epochs = arguments.whole_number("epochs", epochs)
    if not arguments.non_negative("temperature", temperature):
        raise ValueError("`temperature` must be above 0.")
    if arguments.non_negative("label_weight", label_weight) > 1:
        raise ValueError(f"`label_weight` must be from 0 to 1. Received: {label_weight}.")
    x, y, sample_weight = ensemble.core.tokenized(x, y, sample_weight)
    y, sample_weight = batches.as_array(y), batches.as_array(sample_weight)
    x, first, count = _looked_at(x, y, sample_weight, batch_size, steps)
    inputs, labels, _ = first
    known = ensemble.core.signature_for(inputs)
    teacher = ensemble
    if origins.overrides(ensemble, "predict_step"):  # The student learns what a call gives.
        teacher = FunctionModel(ensemble, ensemble.call, [ensemble])
    taught = teacher.predict_on_batch(inputs)
    student = _student(ensemble, student, known, inputs, taught)

    size = sum(one.nbytes for one in keras.tree.flatten(taught)) * count
    is_stored = batches.are_arrays(x) and size <= _MAX_STORED_BYTES
    packed = {_PACKED: x}
    if is_stored:  # The teacher would give the same at every epoch.
        rows = _TABLE_BATCH if _is_small(ensemble.core.newest) else batch_size
        packed["soft"] = keras.tree.flatten(teacher.predict(x, rows, verbose=0))
        _refuse_nan(packed["soft"])
    if y is None and sample_weight is not None:  # Keras takes no weights without labels.
        packed["weights"], sample_weight = sample_weight, None
    own = objectives.with_fresh_metrics(objectives.of_model(ensemble))
    share = label_weight if labels is not None and objectives.has_loss(ensemble) else 0.0
    distiller = Distiller(student, ensemble, known, temperature, share, labels if y is None else y)
    kept = own if labels is not None else ("run_eagerly", "jit_compile")
    distiller.compile(
        optimizer or _default_optimizer(epochs * count), **{k: own[k] for k in kept if k in own}
    )
    with (
        _guarded(distiller, first) as guard,
        batch_statistics.held_on_small_batches(student),
    ):
        distiller.fit(
            packed if batches.are_arrays(x) else x,
            y,
            sample_weight=sample_weight,
            batch_size=batch_size,
            epochs=epochs,
            steps_per_epoch=steps,
            shuffle=batches.are_arrays(x),
            validation_data=text.tokenized_validation(ensemble.core.newest, validation_data),
            callbacks=[guard, *keras.tree.flatten(callbacks or [])],
            verbose=verbose,
        )
    return networks.as_drop_in(student, ensemble, known)


def _is_small(model: keras.Model) -> bool:
    """Whether it is a small network on a table, whose time goes mostly on each call."""
    graph = layer_utils.graph_of(model)
    return (
        graph is not None
        and model.count_params() <= _TABLE_WEIGHTS
        and all(one.shape[0] is None and one.ndim == 2 for one in graph.inputs)
        and all(keras.backend.is_float_dtype(one.dtype) for one in graph.inputs)
        and all(len(one.shape) <= 2 for one in graph.outputs)
    )


def _refuse_nan(outputs: list[Any]) -> None:
    for values in (one for one in outputs if "float" in one.dtype.name):
        if len(rows := np.flatnonzero(np.isnan(values).reshape(len(values), -1).any(axis=1))):
            raise networks.not_finite("distill", f"the ensemble gives NaN for sample {rows[0]}")


def _looked_at(x: Any, y: Any, weights: Any, batch_size: Any, steps: Any) -> tuple[Any, Any, int]:
    """The data, still whole; its first batch; and the batches of an epoch."""
    source = x
    if inspect.isgenerator(x):
        if steps is None:
            raise ValueError("`distill` cannot tell how long a generator is. Pass `steps`.")
        head = list(itertools.islice(x, 1))
        source, x = (one for one in head), (one for one in itertools.chain(head, x))
    first_pass = batches.read_batches(source, y, weights, batch_size, steps)
    first = next(first_pass)
    count = steps or trainer_utils.data_adapter(x, y, weights, batch_size, None).num_batches
    return x, first, count or 1 + sum(1 for _ in first_pass)


def _student(
    ensemble: SnapshotEnsemble, given: Any, known: Signature, inputs: Any, taught: Any
) -> keras.Model:
    arguments.refuse_keras_2("student", given)
    student = ensemble.core.newest if given is None else given
    if not isinstance(student, keras.Model):
        raise ValueError(f"`student` must be a Keras model. Received: {given!r}.")
    if origins.overrides(ensemble, "predict_step") and not origins.overrides(
        student, "predict_step"
    ):
        raise ValueError(
            "The members have a `predict_step` of their own, and `student` has none, so it would "
            "predict something else. Give its class the same method."
        )
    tensors = input_specs.map_inputs(keras.ops.convert_to_tensor, inputs)
    answer = student(tensors, **layer_utils.call_arguments(student))
    shapes = [[tuple(one.shape[1:]) for one in keras.tree.flatten(own)] for own in (answer, taught)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"`student` must give outputs of the ensemble's shapes, {shapes[1]}, not {shapes[0]}."
        )
    if given is not None and layer_utils.is_graph(student):
        for own, theirs in zip(Signature.of_graph(student).outputs, known.outputs, strict=True):
            if _activation(own.kind) != _activation(theirs.kind):
                raise ValueError(
                    f"The final activation of `student` is {_activation(own.kind)}, and that of "
                    f"the ensemble's output '{theirs.name}' is {_activation(theirs.kind)}. Give "
                    "the student the same."
                )
    # Training must not reach the ensemble's weights.
    theirs_too = set(map(id, ensemble.weights)) & set(map(id, student.trainable_weights))
    if given is None or theirs_too:
        student = networks.copy_of(student, known, "Pass a new model as `student`.")
        networks.fold_temperatures(
            student, known, networks.temperatures_of(ensemble, known), inputs
        )
    lora.redraw_zero_factors(student)
    if not student.trainable_weights:
        raise ValueError("The student has no trainable weights. Unfreeze the layers to train.")
    return student


def _activation(kind: str | None) -> str | None:
    return kind if kind in ("softmax", "sigmoid") else None


def _default_optimizer(steps: int) -> keras.Optimizer:
    warmup = steps // 20
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=_PEAK_RATE, warmup_steps=warmup
    )
    return keras.optimizers.Adam(schedule if warmup else _PEAK_RATE)


@contextlib.contextmanager
def _guarded(distiller: "Distiller", batch: Batch) -> Iterator[keras.callbacks.Callback]:
    """Yield a callback that stops `fit` once a weight is not finite, and puts the first ones back.

    Afterwards, warn if the student does far worse on `batch` than it did at first.
    """
    student = distiller.members[0]
    first_weights, judged = student.get_weights(), rows_in(batch.inputs) >= _LEAST_ROWS

    def check(epoch: int, _: Any) -> None:
        if broken := comparing.inspect_weights(student).not_finite:
            student.set_weights(first_weights)
            raise ValueError(
                f"`distill` stopped in epoch {epoch + 1}: the weight '{broken}' is not finite. "
                "Check the inputs, labels and sample weights for NaN and infinity, or pass an "
                "`optimizer` with a lower rate. The student has its first weights again."
            )

    before, by_chance = _losses(distiller, batch, shifts=(0, 1)) if judged else (0, 0)
    yield keras.callbacks.LambdaCallback(on_epoch_end=check)
    if by_chance > 2 * before > 0 and (after := _losses(distiller, batch, (0,))[0]) > by_chance / 2:
        warnings.warn(
            f"`distill` has made the student worse: its loss on the first batch went from "
            f"{before:.3g} to {after:.3g}. Pass an `optimizer` with a lower rate.",
            stacklevel=4,
        )


def _losses(distiller: "Distiller", batch: Batch, shifts: tuple[int, ...]) -> list[float]:
    """The loss in inference, with the student's answers moved down by so many rows."""
    x, y, sample_weight = input_specs.map_inputs(ops.convert_to_tensor, tuple(batch))
    with stateless_scope([distiller], {}, distiller.metrics_variables):
        answers = distiller(x, training=False)
        shifted = (
            input_specs.map_inputs(functools.partial(ops.roll, shift=n, axis=0), answers)
            for n in shifts
        )
        losses = [distiller.compute_loss(x, y, one, sample_weight, False) for one in shifted]
    return list(map(float, trials.arrays(losses)))


class Distiller(SnapshotEnsemble):
    """An ensemble of the student alone, so that it takes labels just as the teacher does.

    Its inputs may come as a dict under `_PACKED`, beside `"weights"` for the samples and the
    teacher's outputs as `"soft"`, which spare running it.
    """

    def __init__(
        self,
        student: keras.Model,
        teacher: SnapshotEnsemble,
        known: Signature,
        temperature: float,
        label_weight: float,
        some_labels: Any,
    ) -> None:
        super().__init__(PreparedMembers([student]), output_kinds=[o.kind for o in known.outputs])
        self.teacher = teacher.core.layers
        self.core.signature = known
        self._targets = _Targets(teacher, _soft_losses(teacher, known, temperature, some_labels))
        self._label_weight = label_weight

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        return list(self.members[0].trainable_variables)

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        return list(self.members[0].trainable_weights)

    @property
    def non_trainable_variables(self) -> list[keras.Variable]:
        trained = set(map(id, self.trainable_variables))
        return [variable for variable in self.variables if id(variable) not in trained]

    def save(self, *args: Any, **kwargs: Any) -> Any:
        """What a callback saves is the student."""
        with trainer_utils.uncompiled(self.members[0]):
            return self.members[0].save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.members[0].save_weights(*args, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.members[0].load_weights(*args, **kwargs)

    def call(self, inputs: Any, training: bool = False) -> Any:  # type: ignore[override]
        return super().call(_unpacked(inputs)[_PACKED], training)

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return super().compute_output_spec(_unpacked(inputs)[_PACKED])

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        teacher, losses = self._targets.teacher, self._targets.losses
        penalty = trainer_utils.total_penalty(self)
        parts, hard, values = _unpacked(x), None, keras.tree.flatten(y_pred)
        if y is not None and self._label_weight:
            plain = [loss.for_labels(one) for loss, one in zip(losses, values, strict=True)]
            nest = keras.tree.pack_sequence_as(y_pred, plain)
            hard = super().compute_loss(parts[_PACKED], y, nest, sample_weight, training)
        sample_weight = parts.get("weights", sample_weight)
        # After the penalties have been read, since a call of any model clears them.
        soft = parts.get("soft") or keras.tree.flatten(teacher(parts[_PACKED], training=False))
        names = [loss.output.name for loss in losses]
        total = penalty
        for index, (loss, own) in enumerate(zip(losses, values, strict=True)):
            if keras.backend.is_float_dtype(own.dtype):
                target = ops.stop_gradient(soft[index])
                kept = loss.where_labelled(own, target, _labels_of(y, names, index))
                given = sample_weight if loss.weight else None
                weights = labels.of_output("sample weights", given, names, index)
                total += loss.weight * loss(target, kept, weights)
        return total if hard is None else total + self._label_weight * (hard - total)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return super().compute_metrics(_unpacked(x)[_PACKED], y, y_pred, sample_weight)

    def _owner_of_loss(self) -> keras.Model:
        is_students = origins.overrides(self, "compute_loss")
        return self.members[0] if is_students else self._targets.teacher.core.newest

    def test_step(self, *args: Any) -> Any:
        """The student's own would not report this loss."""
        return keras.Model.test_step(self, *args)


@dataclasses.dataclass
class _Targets:
    """What Keras must not track."""

    teacher: SnapshotEnsemble
    losses: list["_SoftLoss"]


def _soft_losses(
    teacher: SnapshotEnsemble, known: Signature, temperature: float, y: Any
) -> list["_SoftLoss"]:
    """For each output. One that the teacher's loss leaves out has a weight of 0."""
    own, names = objectives.of_model(teacher), [output.name for output in known.outputs]
    has_loss = [one is not None for one in for_each_output(own.get("loss"), names)]
    weights = for_each_output(own.get("loss_weights"), names)

    def ignored(index: int) -> tuple[float, ...]:
        seen = _labels_of(y, names, index)
        seen = None if seen is None else np.asarray(seen)
        return teacher.core.ignored_labels(index).among(seen, known.outputs[index].shape)

    return [
        _SoftLoss(
            output,
            temperature,
            weight=(has_loss[i] or not any(has_loss)) * (1.0 if weights[i] is None else weights[i]),
            calibration=teacher.core.temperature_of(output),
            ignored=ignored(i) if has_loss[i] or not names[1:] else (),
        )
        for i, output in enumerate(known.outputs)
    ]


def _labels_of(y: Any, names: list[str], index: int) -> Any:
    """One output's labels, or `None` if it has none, or they are in a form of the loss's own."""
    try:
        return labels.of_output("labels", y, names, index)
    except ValueError:
        return None


def _unpacked(inputs: Any) -> dict[str, Any]:
    return inputs if isinstance(inputs, dict) and _PACKED in inputs else {_PACKED: inputs}


class _SoftLoss(keras.Loss):
    """`T²` times the divergence between the outputs softened by `T` (Hinton et al., 2015).

    For real values it is the squared error.
    """

    def __init__(
        self,
        output: Output,
        temperature: float,
        weight: float,
        calibration: float,
        ignored: tuple[float, ...],
    ) -> None:
        super().__init__(name="soft", dtype="float32")
        self.output, self._temperature, self.weight = output, temperature, weight
        self._calibration, self._ignored = calibration, ignored

    def for_labels(self, value: Any) -> Any:
        """The student's output as the members gave theirs in training: without the calibration.

        Or labels that they were trained on would make it as sure as they are.
        """
        plain = finite(value) if self.output.is_logits else value
        plain = tempered(plain, self.output, 1 / self._calibration)
        return layer_utils.with_mask(plain, layer_utils.mask_of(value))

    def where_labelled(self, value: Any, target: Any, y: Any) -> Any:
        """`value`, with `target` wherever the label is one that the teacher's loss leaves out."""
        output = self.output
        is_softmax = output.has_classes and not output.is_sigmoid
        if y is None or not (is_softmax or self._ignored):
            return value
        y, rank = ops.cast(y, "float32"), len(value.shape)
        y = y if len(y.shape) >= rank else ops.expand_dims(y, output.axis)
        sides = zip(y.shape[1:], value.shape[1:], strict=False)
        if len(y.shape) != rank or any(a and b and a not in (1, b) for a, b in sides):
            return value  # Labels in a form of the loss's own.
        if is_softmax and y.shape[output.axis] != 1:
            blanks = [ops.all(y == 0, axis=output.axis, keepdims=True)]
        else:
            blanks = [ops.isnan(y) if math.isnan(one) else y == one for one in self._ignored]
        kept = value
        for blank in blanks:
            kept = ops.where(blank, ops.cast(target, value.dtype), kept)
        return layer_utils.with_mask(kept, layer_utils.mask_of(value))

    def call(self, y_true: Any, y_pred: Any) -> Any:
        if not self.output.has_classes:
            errors = ops.square(widened(y_pred) - widened(y_true))
            return ops.mean(errors, axis=-1) if len(errors.shape) > 1 else errors
        target, own = (
            log_probabilities(one, self.output, self._temperature) for one in (y_true, y_pred)
        )
        divergence = ops.sum(ops.exp(target) * (target - own), axis=-1)
        if self.output.is_sigmoid and len(divergence.shape) > 1:
            divergence = ops.mean(divergence, axis=-1)
        return divergence * self._temperature**2
