"""The model that `distill` fits: a student, with a loss that compares it with its teacher.

`keras.distillation.Distiller` would freeze the ensemble's members for good, and it takes every
output for softmax logits and ignores sample weights and masks.
"""

from typing import Any

import keras
from keras import ops

from keras_snapshot.ground import internals, labels, probabilities
from keras_snapshot.ground.output_kinds import Output
from keras_snapshot.models import tying
from keras_snapshot.models.combining import log_probabilities, widened
from keras_snapshot.models.snapshot_ensemble import SnapshotEnsemble

PACKED = "inputs of the student"


class Lesson(SnapshotEnsemble):
    """An ensemble of the student alone, so that it takes labels just as the teacher does.

    Its inputs may come as a dict under `PACKED`, beside `"weights"` for the samples and the
    teacher's outputs as `"soft"`, which spare running it.
    """

    def __init__(
        self,
        student: keras.Model,
        teacher: SnapshotEnsemble,
        outputs: list[Output],
        temperature: float,
        label_weight: float,
    ) -> None:
        super().__init__(tying.AsTheyAre([student]), output_kinds=[one.kind for one in outputs])
        self.teacher = teacher._parts()
        self._notes.helpers.update(teacher=teacher, losses=[_Soft(o, temperature) for o in outputs])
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
        with internals.uncompiled(self.members[0]):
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
        teacher, losses = self._notes.helpers["teacher"], self._notes.helpers["losses"]
        penalty = internals.total_penalty(self)
        parts, hard = _unpacked(x), None
        if y is not None and self._label_weight:
            hard = super().compute_loss(parts[PACKED], y, y_pred, sample_weight, training)
        sample_weight = parts.get("weights", sample_weight)
        # After the penalties have been read, since a call of any model clears them.
        soft = parts.get("soft") or keras.tree.flatten(teacher(parts[PACKED], training=False))
        names = [loss.output.name for loss in losses]
        total = penalty
        for index, (loss, own) in enumerate(zip(losses, keras.tree.flatten(y_pred), strict=True)):
            if keras.backend.is_float_dtype(own.dtype):
                weights = labels.of_output("sample weights", sample_weight, names, index)
                total += loss(ops.stop_gradient(soft[index]), own, weights)
        return total if hard is None else total + self._label_weight * (hard - total)


def _unpacked(inputs: Any) -> dict[str, Any]:
    return inputs if isinstance(inputs, dict) and PACKED in inputs else {PACKED: inputs}


class _Soft(keras.Loss):
    """`T²` times the divergence between the outputs softened by `T` (Hinton et al., 2015).

    For real values it is the squared error.
    """

    def __init__(self, output: Output, temperature: float) -> None:
        super().__init__(name="soft", dtype="float32")
        self.output, self._temperature = output, temperature

    def call(self, y_true: Any, y_pred: Any) -> Any:
        if not probabilities.has_classes(self.output):
            errors = ops.square(widened(y_pred) - widened(y_true))
            return ops.mean(errors, axis=-1) if len(errors.shape) > 1 else errors
        target, own = (
            log_probabilities(one, self.output, self._temperature) for one in (y_true, y_pred)
        )
        divergence = ops.sum(ops.exp(target) * (target - own), axis=-1)
        if probabilities.is_sigmoid(self.output) and len(divergence.shape) > 1:
            divergence = ops.mean(divergence, axis=-1)
        return divergence * self._temperature**2
