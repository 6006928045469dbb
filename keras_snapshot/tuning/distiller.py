"""The model that `distill` fits: a student, with a loss that compares it with its teacher.

`keras.distillation.Distiller` would freeze the ensemble's members for good, and it takes every
output for softmax logits and ignores sample weights and masks.
"""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.compat import layer_utils, origins, trainer_utils
from keras_snapshot.ensemble.combining import finite, log_probabilities, tempered, widened
from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.ensemble.weight_sharing import PreparedMembers
from keras_snapshot.scoring import labels
from keras_snapshot.scoring.signature import Output, Signature, for_each_output
from keras_snapshot.utils import objectives

PACKED = "inputs of the student"


class Distiller(SnapshotEnsemble):
    """An ensemble of the student alone, so that it takes labels just as the teacher does.

    Its inputs may come as a dict under `PACKED`, beside `"weights"` for the samples and the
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
        return super().call(_unpacked(inputs)[PACKED], training)

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return super().compute_output_spec(_unpacked(inputs)[PACKED])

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
            hard = super().compute_loss(parts[PACKED], y, nest, sample_weight, training)
        sample_weight = parts.get("weights", sample_weight)
        # After the penalties have been read, since a call of any model clears them.
        soft = parts.get("soft") or keras.tree.flatten(teacher(parts[PACKED], training=False))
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
        return super().compute_metrics(_unpacked(x)[PACKED], y, y_pred, sample_weight)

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
    return inputs if isinstance(inputs, dict) and PACKED in inputs else {PACKED: inputs}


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
