"""A model's inputs and outputs: their structure, names, shapes, types and kinds."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras

from keras_snapshot.ground import internals, nests
from keras_snapshot.ground.output_kinds import (
    Output,
    kind_of_activation,
    name_of_path,
    with_kinds_of_loss,
    with_stated_kinds,
)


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
    def read(cls, model: keras.Model, inputs: Any, loss: Any, output_kinds: Any) -> Self:
        """Describe a built model. `inputs` comes from `declared_inputs` or `describe_inputs`."""
        if is_graph(model):
            tensors = _graph_side(model, "output")
            names = _names(tensors, lambda _, tensor: internals.producer(tensor)[0].name)
        else:
            tensors = _trace(model, inputs)
            names = _names(tensors, lambda index, _: f"output_{index}")
        outputs = [
            Output(name, *kind_of_activation(tensor))
            for name, tensor in zip(names, keras.tree.flatten(tensors), strict=True)
        ]
        return cls(inputs, with_stated_kinds(with_kinds_of_loss(outputs, loss), output_kinds))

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
    return hasattr(model, "inputs")


def declared_inputs(model: keras.Model) -> Any:
    """The inputs of a model for which `is_graph` holds."""
    tensors = _graph_side(model, "input")
    names = _names(tensors, lambda _, tensor: internals.producer(tensor)[0].name)
    return _describe(tensors, names, keras.backend.standardize_dtype)


def describe_inputs(tensors: Any) -> Any:
    """The inputs of a subclassed model, from one batch of them."""

    def served_as(dtype: Any) -> str:
        # Data arrives in whatever precision the pipeline or the model's policy left it.
        name: str = keras.backend.standardize_dtype(dtype)
        return str(keras.config.floatx()) if keras.backend.is_float_dtype(name) else name

    return _describe(tensors, _names(tensors, lambda index, _: f"input_{index}"), served_as)


def guessed_inputs(model: keras.Model) -> Any:
    """The inputs of a subclassed model as Keras remembers them: shapes alone, taken for floats."""
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        return None
    return describe_inputs(keras.tree.map_shape_structure(keras.KerasTensor, shapes))


def placeholders(inputs: Any) -> Any:
    """Symbolic tensors for `inputs`."""
    return map_inputs(lambda spec: keras.Input(batch_shape=spec.shape, dtype=spec.dtype), inputs)


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Apply `function` to each input that is present."""
    return keras.tree.map_structure(lambda leaf: None if leaf is None else function(leaf), inputs)


@contextlib.contextmanager
def watching_inputs(model: keras.Model, seen: list[Any]) -> Iterator[None]:
    """Append to `seen` the description of the first inputs that `model` is called on."""
    call = model.call

    def watched(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not seen:
            seen.append(describe_inputs(inputs))
        return call(inputs, *args, **kwargs)

    with internals.shadowed(model, call=watched):
        yield


def _graph_side(model: keras.Model, side: str) -> Any:
    # A Sequential model has only flat lists, and one tensor on its own stands for itself.
    tensors = getattr(model, f"{side}s" if isinstance(model, keras.Sequential) else side)
    return tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors


def _trace(model: keras.Model, inputs: Any) -> Any:
    """Symbolic outputs of a subclassed model, showing its last layers where that is possible."""
    try:
        tensors = model.call(placeholders(inputs))
        if all(keras.backend.is_keras_tensor(tensor) for tensor in keras.tree.flatten(tensors)):
            return tensors
    except Exception:  # `call` may use its backend's own operations, which need real tensors.
        pass
    return model(placeholders(inputs))


def _names(tensors: Any, default: Callable[[int, Any], str]) -> list[str]:
    """A distinct name for each tensor: its key where it is in a dict, else `default`."""
    names: list[str] = []
    for index, (path, tensor) in enumerate(keras.tree.flatten_with_path(tensors)):
        keyed = any(isinstance(key, str) for key in path)
        name = name_of_path(path) if keyed else default(index, tensor)
        names.append(f"{name}_{index}" if name in names else name)
    return names


def _describe(tensors: Any, names: list[str], dtype_of: Callable[[Any], str]) -> Any:
    inputs = [
        None if tensor is None else Input(name, (None, *tensor.shape[1:]), dtype_of(tensor.dtype))
        for name, tensor in zip(names, keras.tree.flatten(tensors), strict=True)
    ]
    return keras.tree.pack_sequence_as(tensors, inputs)
