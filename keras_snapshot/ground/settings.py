"""The plain attributes of a model's layers, which neither its weights nor its config need hold."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import internals, origins

# As JSON text, under "place of the layer/its class/attribute".
Settings = dict[str, str]

_LARGEST_ARRAY = 4096
_LONGEST_TEXT = 2**17


def of(model: keras.Layer, users_only: bool = False) -> Settings:
    """All plain attributes of the user's layers, and the numbers and activations of the others."""
    found = {}
    for place, layer in enumerate(internals.all_layers(model)):
        if users_only and origins.is_library(type(layer)):
            continue
        for name, value in _attributes(layer).items():
            if (text := _text(value)) is not None:
                found[f"{place}/{type(layer).__name__}/{name}"] = text
    return found


def changes(before: Settings, now: Settings) -> Settings:
    return {key: text for key, text in now.items() if before.get(key) != text}


def apply(model: keras.Layer, wanted: Settings) -> None:
    """Give `model` these settings, wherever it has such a layer with such an attribute."""
    layers = internals.all_layers(model) if wanted else []
    known = {f"{place}/{type(layer).__name__}": layer for place, layer in enumerate(layers)}
    for key, text in wanted.items():
        owner, _, name = key.rpartition("/")
        own = _attributes(known[owner]) if owner in known else {}
        if name in own and _text(own[name]) != text:
            value = decode(json.loads(text), keras.saving.deserialize_keras_object)
            setattr(known[owner], name, value)


def encode(value: Any, other: Callable[[Any], Any]) -> Any:
    """`value` as plain data, with `other` applied to what is neither plain nor a container."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, dict):
        return {"dict": [[encode(part, other) for part in pair] for pair in value.items()]}
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return {"list" if isinstance(value, list) else "tuple": [encode(v, other) for v in value]}
    return {"other": other(value)}


def decode(data: Any, other: Callable[[Any], Any]) -> Any:
    """Undo `encode`."""
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "other":
        return other(content)
    if kind == "dict":
        return {decode(key, other): decode(value, other) for key, value in content}
    values = [decode(entry, other) for entry in content]
    return values if kind == "list" else tuple(values)


def _attributes(layer: keras.Layer) -> dict[str, Any]:
    numbers = {
        name: value
        for name, value in vars(layer).items()
        if name == "activation" or (isinstance(value, float | int) and _is_argument(layer, name))
    }
    is_library = origins.is_library(type(layer))
    return numbers if is_library else {**numbers, **internals.users_attributes(layer)}


def _is_argument(layer: keras.Layer, name: str) -> bool:
    kind: Any = type(layer)
    return name in origins.arguments_of(kind) and not hasattr(keras.Layer, name)


def _text(value: Any) -> str | None:
    def constant(leaf: Any) -> Any:
        is_array = isinstance(leaf, np.ndarray | np.generic) or keras.ops.is_tensor(leaf)
        if is_array and getattr(leaf, "trainable", None) is None:
            if np.prod(leaf.shape) <= _LARGEST_ARRAY:
                return keras.saving.serialize_keras_object(leaf)
        elif leaf is getattr(keras.activations, getattr(leaf, "__name__", ""), None):
            return keras.saving.serialize_keras_object(leaf)
        raise TypeError

    with contextlib.suppress(Exception):  # It may be anything, such as a tensor left by a trace.
        if len(text := json.dumps(encode(value, constant))) <= _LONGEST_TEXT:
            return text
    return None
