"""Keras models that have no layers of their own, and hand their inputs to other models."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import layer_utils
from keras_snapshot.compat.distribution import readable_everywhere
from keras_snapshot.utils import text

# For each output in flattened order, an array of shape `(members, samples, ...)` and its mask.
Stacks = list[tuple[Any, Any]]


class WrapperModel(keras.Model):
    """Leaves the types of its inputs, and the masks of its outputs, to the models that it wraps."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        layer_utils.pass_inputs_through(self)
        self.supports_masking = True

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return None

    def predict_step(self, *args: Any) -> Any:
        return readable_everywhere(self._predict_step(*args))

    def _predict_step(self, *args: Any) -> Any:
        return super().predict_step(*args)

    def _run_as(self, model: keras.Model) -> None:
        self.built, self.run_eagerly, self.jit_compile = True, model.run_eagerly, model.jit_compile


def _tokenizing(name: str, with_labels: bool = True) -> Callable[..., Any]:
    signature = inspect.signature(stock := getattr(keras.Model, name))
    keys = ("x", "y", "sample_weight") if with_labels else ("x",)

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if layer_utils.text_preprocessor(task := self.core.members[-1]):
            given = signature.bind(self, *args, **kwargs)
            data = self.core.tokenized(*map(given.arguments.get, keys))
            given.arguments.update(zip(keys, data, strict=False))
            if (key := "validation_data") in given.arguments:
                given.arguments[key] = text.tokenized_validation(task, given.arguments[key])
            args, kwargs = given.args[1:], given.kwargs
        return getattr(super(TakesText, self), name)(*args, **kwargs)

    return method


class TakesText(WrapperModel):
    """Tokenizes where a KerasHub task does, if the members of its `core` are such tasks."""

    fit, evaluate, train_on_batch, test_on_batch = map(
        _tokenizing, ["fit", "evaluate", "train_on_batch", "test_on_batch"]
    )
    predict = _tokenizing("predict", with_labels=False)
    predict_on_batch = _tokenizing("predict_on_batch", with_labels=False)


class FunctionModel(WrapperModel):
    """Lets Keras compile and export `function`, which reads the variables of `parts`.

    It runs eagerly, or under XLA, as `model` does.
    """

    def __init__(
        self, model: keras.Model, function: Callable[[Any], Any], parts: list[Any]
    ) -> None:
        super().__init__(name=model.name)
        self.parts, self._compute = list(parts), function
        self._run_as(model)

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self._compute(inputs)


class MemberPredictor:
    """Compiles `results`, which lists outputs that it gets from the variables of `ensemble`.

    This is not itself a Keras object, so an ensemble that holds one does not save it.
    """

    def __init__(
        self, ensemble: keras.Model, results: Callable[[Any], list[Any]], *others: keras.Model
    ) -> None:
        def stacked(inputs: Any) -> dict[str, Any]:
            each = results(inputs)
            masks = enumerate(map(layer_utils.mask_of, keras.tree.flatten(each[-1])))
            return {
                "outputs": keras.tree.map_structure(lambda *own: keras.ops.stack(own, 1), *each),
                **{f"mask_{index}": mask for index, mask in masks if mask is not None},
            }

        self._model = FunctionModel(ensemble, stacked, [*ensemble.core.layers, *others])

    def predict(self, x: Any, **options: Any) -> Any:
        outputs = self._model.predict(x, **options)["outputs"]
        return keras.tree.map_structure(lambda output: np.moveaxis(output, 1, 0), outputs)

    def on_batch(self, inputs: Any) -> Stacks:
        answer = self._model.predict_on_batch(inputs)
        return [
            (np.moveaxis(output, 1, 0), answer.get(f"mask_{index}"))
            for index, output in enumerate(keras.tree.flatten(answer["outputs"]))
        ]
