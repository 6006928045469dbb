"""Logits over a vocabulary as those of two classes: the label, and all the others together."""

import dataclasses
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_snapshot.utils import objectives
from keras_snapshot.utils.batches import Array


@dataclasses.dataclass(frozen=True)
class LabelLogits:
    """Outputs and labels for which a sparse cross-entropy is the same, in far less memory."""

    ignored: int | None  # The loss's `ignore_class`.

    @classmethod
    def of(cls, model: keras.Model) -> Self | None:
        """`None`, unless the model's loss is sure to read nothing but the label's probability."""
        loss: Any = None if keras.tree.is_nested(model.loss) else objectives.as_function(model.loss)
        if type(loss) is keras.losses.SparseCategoricalCrossentropy:
            return cls(loss.get_config()["ignore_class"])
        return cls(None) if loss is keras.losses.sparse_categorical_crossentropy else None

    def outputs(self, logits: Any, y: Any) -> Any:
        logits, classes = ops.cast(logits, "float32"), logits.shape[-1]
        y = ops.clip(ops.cast(y, "int32"), 0, classes - 1)
        own = ops.take_along_axis(logits, ops.reshape(y, (*ops.shape(logits)[:-1], 1)), axis=-1)
        own -= ops.logsumexp(logits, axis=-1, keepdims=True)
        pair = [own, ops.log(ops.maximum(-ops.expm1(own), 1e-30))]
        return ops.concatenate(pair[::-1] if self._stand_in else pair, axis=-1)

    def labels(self, y: Array) -> Array:
        return np.where(y == self.ignored, y, self._stand_in)

    @property
    def _stand_in(self) -> int:
        """The class that stands for every label."""
        return int(self.ignored == 0)
