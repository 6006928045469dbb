"""A model's inputs and outputs: their structure, names, shapes, types and kinds."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras
import numpy as np

from keras_snapshot.ground import internals, nests
from keras_snapshot.ground.output_kinds import (
    Output,
    kind_of_activation,
    name_of_path,
    with_kinds_of_loss,
    with_stated_kinds,
)

Activations = list[tuple[str | None, int]]  # For each output, its kind and the axis of its classes.

_ANY_LENGTH = 32


@dataclasses.dataclass(frozen=True)
class Input:
    """One input of a model, for any batch size."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Signature:
    """`inputs` is nested as the model takes them; `outputs` is in flattened order."""

    inputs: Any
    outputs: list[Output]

    @classmethod
    def of_graph(cls, model: keras.Model) -> Self:
        """Describe a model for which `is_graph` holds."""
        graph = internals.graph_of(model)
        inputs = _describe(graph.input, _names(graph.input, _layer_name))
        outputs = [Output(name) for name in _names(graph.output, _layer_name)]
        return cls(inputs, outputs).with_activations(_activations(graph.output))

    @classmethod
    def of_call(cls, inputs: Any, outputs: Any) -> Self:
        """Describe a subclassed model by the tensors of one call."""
        names = _names(outputs, lambda index, _: f"output_{index}")
        return cls(describe_inputs(inputs), [Output(name) for name in names])

    def with_activations(self, activations: Activations | None) -> Self:
        if activations is None or len(activations) != len(self.outputs):
            return self
        pairs = zip(self.outputs, activations, strict=True)
        return type(self)(self.inputs, [Output(output.name, *found) for output, found in pairs])

    def with_kinds(self, loss: Any = None, output_kinds: Any = None) -> Self:
        """Take the kinds that are unknown from `loss`, and then those of `output_kinds`."""
        outputs = with_stated_kinds(with_kinds_of_loss(self.outputs, loss), output_kinds)
        return type(self)(self.inputs, outputs)

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": nests.to_json(self.inputs, dataclasses.asdict),
            "outputs": [dataclasses.asdict(output) for output in self.outputs],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        inputs = nests.from_json(
            data["inputs"], lambda leaf: Input(leaf["name"], tuple(leaf["shape"]), leaf["dtype"])
        )
        return cls(inputs, [Output(**output) for output in data["outputs"]])


def is_graph(model: keras.Model) -> bool:
    """Whether the model knows its own inputs: a functional model, or a built Sequential one."""
    return internals.graph_of(model) is not None


def describe_inputs(tensors: Any) -> Any:
    """The inputs of a subclassed model, from one batch of them."""

    def served_as(dtype: Any) -> str:
        # Data arrives in whatever precision the pipeline or the model's policy left it.
        name: str = keras.backend.standardize_dtype(dtype)
        return str(keras.config.floatx()) if keras.backend.is_float_dtype(name) else name

    return _describe(tensors, _names(tensors, lambda index, _: f"input_{index}"), served_as)


def guessed_inputs(model: keras.Model) -> Any:
    """A model's inputs. Of a subclass, Keras remembers shapes alone, which are taken for floats."""
    if is_graph(model):
        return Signature.of_graph(model).inputs
    if hasattr(model, "inputs"):  # As an ensemble of ensembles has.
        return describe_inputs(model.input)
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        return None
    return describe_inputs(keras.tree.map_shape_structure(keras.KerasTensor, shapes))


def traced_activations(model: keras.Model, inputs: Any) -> Activations | None:
    """The final activations of a subclassed model, if its `call` can run on symbolic tensors."""
    try:
        tensors = placeholders(inputs)
        with keras.StatelessScope():
            return _activations(model.call(tensors, **internals.call_arguments(model)))
    except Exception:  # It may need real tensors. Then the loss says what the outputs are.
        return None


def placeholders(inputs: Any) -> Any:
    """Symbolic tensors for `inputs`."""
    return map_inputs(lambda one: keras.Input(batch_shape=one.shape, dtype=one.dtype), inputs)


def example(inputs: Any) -> Any:
    """A batch of zeros, or of empty strings, for `inputs`."""

    def blank(one: Any) -> Any:
        shape = (2, *(side or _ANY_LENGTH for side in one.shape[1:]))
        is_text = one.dtype == "string"
        return keras.ops.convert_to_tensor(np.full(shape, "" if is_text else 0), one.dtype)

    return map_inputs(blank, inputs)


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Apply `function` to each input that is present."""
    return keras.tree.map_structure(lambda leaf: None if leaf is None else function(leaf), inputs)


@contextlib.contextmanager
def watching_calls(model: keras.Model, report: Callable[[Signature], None]) -> Iterator[None]:
    """Report the signature of each call of a subclassed model."""
    call = model.call

    @functools.wraps(call)
    def watched(*args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        report(Signature.of_call([*args, *kwargs.values()][0], outputs))
        return outputs

    with internals.shadowed(model, call=watched):
        yield


def _activations(tensors: Any) -> Activations:
    return [kind_of_activation(tensor) for tensor in keras.tree.flatten(tensors)]


def _layer_name(_: int, tensor: keras.KerasTensor) -> str:
    return str(internals.producer(tensor)[0].name)


def _names(tensors: Any, default: Callable[[int, Any], str]) -> list[str]:
    """A distinct name for each tensor: its key where it is in a dict, else `default`."""
    names: list[str] = []
    for index, (path, tensor) in enumerate(keras.tree.flatten_with_path(tensors)):
        keyed = any(isinstance(key, str) for key in path)
        name = name_of_path(path) if keyed else default(index, tensor)
        names.append(f"{name}_{index}" if name in names else name)
    return names


def _describe(tensors: Any, names: list[str], dtype_of: Callable[[Any], str] = str) -> Any:
    inputs = [
        None if tensor is None else Input(name, (None, *tensor.shape[1:]), dtype_of(tensor.dtype))
        for name, tensor in zip(names, keras.tree.flatten(tensors), strict=True)
    ]
    return keras.tree.pack_sequence_as(tensors, inputs)
