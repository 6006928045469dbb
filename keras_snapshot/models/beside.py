"""A model made of a function, so that Keras's `predict` and `export` can run that."""

from collections.abc import Callable
from typing import Any

import keras

from keras_snapshot.ground import internals
from keras_snapshot.ground.backend.distribution import readable_everywhere


class Beside(keras.Model):
    """Calls `function`, which reads the variables of `parts`. It is compiled as `model` is."""

    def __init__(
        self, model: keras.Model, function: Callable[[Any], Any], parts: list[Any]
    ) -> None:
        super().__init__(name=model.name, autocast=False)
        internals.pass_inputs_through(self)
        self.parts, self._function = list(parts), function
        self.supports_masking = self.built = True
        self.run_eagerly, self.jit_compile = model.run_eagerly, model.jit_compile

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self._function(inputs)

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None

    def predict_step(self, *args: Any) -> Any:
        return readable_everywhere(super().predict_step(*args))
