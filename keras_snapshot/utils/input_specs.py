"""A model's inputs: their structure, names, shapes and types, and made-up values for them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import layer_utils

ANY_LENGTH = 32


@dataclasses.dataclass(frozen=True)
class Input:
    """One input of a model, for any batch size."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str


def describe_inputs(tensors: Any) -> Any:
    """The inputs of a subclassed model, from one batch of them."""

    def served_as(dtype: Any) -> str:
        # Data arrives in whatever precision the pipeline or the model's policy left it.
        name: str = keras.backend.standardize_dtype(dtype)
        return str(keras.config.floatx()) if keras.backend.is_float_dtype(name) else name

    return _specs(tensors, names_of(tensors, lambda index, _: f"input_{index}"), served_as)


def guessed_inputs(model: keras.Model) -> Any:
    """A model's inputs. Of a subclass, Keras remembers shapes alone, which are taken for floats."""
    if (graph := layer_utils.graph_of(model)) is not None:
        return _specs(graph.input, names_of(graph.input, layer_name))
    if hasattr(model, "inputs"):  # As an ensemble of ensembles has.
        return describe_inputs(model.input)
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        return None
    return describe_inputs(keras.tree.map_shape_structure(keras.KerasTensor, shapes))


def placeholders(inputs: Any) -> Any:
    """Symbolic tensors for `inputs`."""
    return map_inputs(lambda one: keras.Input(batch_shape=one.shape, dtype=one.dtype), inputs)


def example(inputs: Any, rows: int = 2) -> Any:
    """A batch for `inputs`, the same at each call: numbers from 0 to 1, or empty strings."""
    generator = np.random.default_rng(0)

    def made_up(one: Any) -> Any:
        shape = (rows, *(side or ANY_LENGTH for side in one.shape[1:]))
        if one.dtype == "string":
            return keras.ops.convert_to_tensor(np.full(shape, ""), one.dtype)
        values = generator.random(shape, np.float32)
        is_real = keras.backend.is_float_dtype(one.dtype)
        return keras.ops.cast(values if is_real else values.round(), one.dtype)

    return map_inputs(made_up, inputs)


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Apply `function` to each input that is present."""
    return keras.tree.map_structure(lambda leaf: None if leaf is None else function(leaf), inputs)


def layer_name(_: int, tensor: keras.KerasTensor) -> str:
    return str(layer_utils.producer(tensor)[0].name)


def names_of(tensors: Any, default: Callable[[int, Any], str]) -> list[str]:
    """A distinct name for each tensor: its key where it is in a dict, else `default`."""
    names: list[str] = []
    for index, (path, tensor) in enumerate(keras.tree.flatten_with_path(tensors)):
        keyed = any(isinstance(key, str) for key in path)
        name = name_of_path(path) if keyed else default(index, tensor)
        names.append(f"{name}_{index}" if name in names else name)
    return names


def _specs(tensors: Any, names: list[str], dtype_of: Callable[[Any], str] = str) -> Any:
    inputs = [
        None if tensor is None else Input(name, (None, *tensor.shape[1:]), dtype_of(tensor.dtype))
        for name, tensor in zip(names, keras.tree.flatten(tensors), strict=True)
    ]
    return keras.tree.pack_sequence_as(tensors, inputs)


def name_of_path(path: tuple[Any, ...]) -> str:
    """The name of a tensor that has this place in nested inputs or outputs."""
    return "_".join(map(str, path))
