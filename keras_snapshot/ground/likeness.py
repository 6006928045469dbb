"""Whether two layers compute the same thing."""

import hashlib
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import internals, origins, settings


def identity(operation: Any) -> str:
    """The same text for two operations that give the same result from the same weights."""
    is_layer = isinstance(operation, keras.Layer)
    try:
        parts = internals.all_layers(operation) if is_layer else [operation]
        return repr([(type(part), described(_config(part))) for part in parts])
    except Exception:  # Then it is like nothing but itself.
        return str(id(operation))


def is_all_settings(operation: Any) -> bool:
    """Whether `identity` surely says all about it: it is Keras's own, and holds no state."""
    if not isinstance(operation, keras.Layer):
        return origins.is_stock(type(operation))
    is_stock = all(origins.is_stock(type(inner)) for inner in internals.all_layers(operation))
    return is_stock and not (operation.weights or lookups(operation))


def are_identical(one: keras.Layer, other: keras.Layer, built_alike: bool) -> bool:
    """Whether two layers have the same weights and vocabularies, and the same settings."""
    if type(one) is not type(other) or len(one.weights) != len(other.weights):
        return False
    return (
        all(map(_are_equal, one.weights, other.weights))
        and (built_alike or identity(one) == identity(other))
        and settings.of(one) == settings.of(other)
        and _vocabularies(one) == _vocabularies(other)
    )


def lookups(layer: keras.Layer) -> list[keras.Layer]:
    return [inner for inner in internals.all_layers(layer) if hasattr(inner, "get_vocabulary")]


def described(value: Any) -> Any:
    """`value` in a form whose `repr` is the same only for equal values."""
    if isinstance(value, dict):
        return {key: described(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [described(entry) for entry in value]
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).hexdigest()
    if keras.ops.is_tensor(value) or isinstance(value, keras.Variable):
        return "tensor", id(value)
    return value


def _config(part: Any) -> Any:
    public = {key: own for key, own in vars(part).items() if key[0] != "_" and not _is_ignored(key)}
    functions = [_function(own) for own in public.values() if _is_users_function(own)]
    if isinstance(part, keras.layers.Lambda):
        return [_function(part._function), functions, part.arguments, part.dtype_policy.name]
    config = {key: value for key, value in part.get_config().items() if not _is_ignored(key)}
    if origins.is_stock(type(part)):
        return [{**config, "seed": None}, functions]
    # A user's `get_config` may leave out what its constructor was given.
    held = {**public, **(internals.users_attributes(part) if isinstance(part, keras.Layer) else {})}
    data = {key: own for key, own in held.items() if not (callable(own) or _holds_layers(own))}
    return [config, functions, data]


def _function(function: Any) -> Any:
    if (code := getattr(function, "__code__", None)) is None:
        return id(function)
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    owner = id(getattr(function, "__self__", None)), id(function.__globals__)
    return [code.co_code, code.co_consts, code.co_names, cells, function.__defaults__, owner]


def _is_users_function(value: Any) -> bool:
    return callable(value) and not hasattr(value, "get_config") and not origins.is_stock(value)


def _is_ignored(key: str) -> bool:
    """Whether a setting has no part in inference."""
    return (
        key in ("name", "trainable", "built", "training", "build", "call") or "initializer" in key
    )


def _holds_layers(value: Any) -> bool:
    return any(isinstance(one, keras.Layer | keras.Variable) for one in keras.tree.flatten(value))


def _are_equal(one: keras.Variable, other: keras.Variable) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return one is other or bool(keras.ops.all(keras.ops.equal(one.value, other.value)))


def _vocabularies(layer: keras.Layer) -> list[Any]:
    return [list(inner.get_vocabulary()) for inner in lookups(layer)]
