"""The plain attributes of a model's layers, which neither its weights nor its config need hold."""

import argparse
import contextlib
import copy
import dataclasses
import inspect
import itertools
import json
import types
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import layer_utils, origins
from keras_snapshot.utils import lora

# As JSON text, under "place of the layer/its class/attribute".
Settings = dict[str, str]

_LORA = "(lora)"
_MISSING = object()
_LARGEST_ARRAY = 4096
_LONGEST_TEXT = 2**17
_DEEPEST_RECORD = 3


def of(model: keras.Layer) -> Settings:
    """All plain attributes of the user's layers, and the numbers and activations of the others."""
    found, has_lora = {}, bool(lora.adapters(model))
    for place, layer in enumerate(layer_utils.wired_layers(model)):
        if has_lora:
            found[f"{place}/{type(layer).__name__}/{_LORA}"] = json.dumps(lora.layout_of(layer))
        for name, value in _attributes(layer).items():
            if (text := _text(value)) is not None:
                found[f"{place}/{type(layer).__name__}/{name}"] = text
    return found


def of_lora(all_settings: Settings) -> Settings:
    """Those that add weights, and so must be applied before any are loaded."""
    return {key: text for key, text in all_settings.items() if key.endswith(_LORA)}


def of_users_layers(all_settings: Settings, model: keras.Layer) -> Settings:
    """Those for the user's layers in `model`, and those of LoRA."""
    layers = enumerate(layer_utils.wired_layers(model))
    places = {str(place) for place, layer in layers if not origins.is_library(type(layer))}
    own = {key: text for key, text in all_settings.items() if key.partition("/")[0] in places}
    return {**of_lora(all_settings), **own}


def places(keys: Iterable[str]) -> set[int]:
    """Those of the layers that these settings are of, among the `wired_layers`."""
    return {int(key.partition("/")[0]) for key in keys}


def changes(before: Settings, now: Settings) -> Settings:
    return {key: text for key, text in now.items() if before.get(key) != text}


def apply(model: keras.Layer, wanted: Settings) -> None:
    """Give `model` these settings, wherever it has such a layer with such an attribute."""
    layers = layer_utils.wired_layers(model) if wanted else []
    known = {f"{place}/{type(layer).__name__}": layer for place, layer in enumerate(layers)}
    for key, text in wanted.items():
        owner, _, name = key.rpartition("/")
        if name == _LORA and owner in known:
            lora.set_layout(known[owner], json.loads(text))
        elif owner in known and _is_settable(known[owner], name):
            own = getattr(known[owner], name, _MISSING)
            if _text(own) != text:
                setattr(known[owner], name, _value(text, own))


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
    if is_library:
        return numbers
    own_classes = itertools.takewhile(lambda one: not origins.is_library(one), type(layer).__mro__)
    defaults = {  # An attribute of the class, which a callback may set on the instance.
        name: getattr(layer, name)
        for kind in own_classes
        for name, value in vars(kind).items()
        if isinstance(value, float | int | str) and not name.startswith("__")
        if name not in origins.assigned_by(vars(kind).get("call"))  # That is a tally.
    }
    return {**defaults, **numbers, **layer_utils.users_attributes(layer)}


def _is_settable(layer: keras.Layer, name: str) -> bool:
    if origins.is_library(type(layer)):
        return name in _attributes(layer)
    return not name.startswith("__") and not hasattr(keras.Model, name)


def is_record(value: Any) -> bool:
    """Whether it is an object that only holds options."""
    if callable(value) or hasattr(value, "get_config") or not hasattr(value, "__dict__"):
        return False
    is_open = type(value).__bases__ == (object,) and not any(key[0] == "_" for key in vars(value))
    return is_open or dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace)


def _value(text: str, own: Any) -> Any:
    """What `_text` gave `text` for. A record becomes a changed copy of `own`, of its class."""
    data = json.loads(text)
    if not (isinstance(data, dict) and "record" in data):
        return decode(data, keras.saving.deserialize_keras_object)
    record = copy.copy(own) if is_record(own) else types.SimpleNamespace()
    for name, field in data["record"].items():
        vars(record)[name] = _value(field, getattr(record, name, None))
    return record


def _is_argument(layer: keras.Layer, name: str) -> bool:
    kind: Any = type(layer)
    is_kerass = hasattr(keras.Layer, name) or name.startswith("lora_")
    return name in origins.arguments_of(kind) and not is_kerass


def _text(value: Any, depth: int = 0) -> str | None:
    def plain() -> Any:
        if not (is_record(value) and depth < _DEEPEST_RECORD):
            return encode(value, constant)
        fields = {name: _text(field, depth + 1) for name, field in vars(value).items()}
        return {"record": {name: text for name, text in fields.items() if text is not None}}

    def constant(leaf: Any) -> Any:
        is_array = isinstance(leaf, np.ndarray | np.generic) or keras.ops.is_tensor(leaf)
        if is_array and not hasattr(leaf, "trainable"):
            is_constant = np.prod(leaf.shape) <= _LARGEST_ARRAY
        else:  # Of Keras's own, so that it loads anywhere, and with no state.
            is_plain = inspect.isfunction(leaf) or isinstance(leaf, keras.Loss | keras.Regularizer)
            is_constant = is_plain and origins.is_stock(leaf)
        if not is_constant:
            raise TypeError
        config = keras.saving.serialize_keras_object(leaf)
        if inspect.isfunction(leaf) and keras.saving.deserialize_keras_object(config) is not leaf:
            raise TypeError
        return config

    with contextlib.suppress(Exception):  # It may be anything, such as a tensor left by a trace.
        if len(text := json.dumps(plain())) <= _LONGEST_TEXT:
            return text
    return None
