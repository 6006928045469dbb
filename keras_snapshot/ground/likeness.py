"""Whether two layers compute the same thing."""

import hashlib
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import copying, internals

# These have no part in inference.
_IGNORED = ("name", "trainable", "seed", "built", "shared_object_id", "build_config")


def settings(operation: Any) -> str:
    """The same text for two operations that give the same result from the same weights."""
    is_layer = isinstance(operation, keras.Layer)
    try:
        parts = internals.all_layers(operation) if is_layer else [operation]
        return repr([(type(part), described(_config(part))) for part in parts])
    except Exception:  # Then it is like nothing but itself.
        return str(id(operation))


def holds_state(operation: Any) -> bool:
    """Whether `settings` leaves something out: weights, a vocabulary, or random draws."""
    if not isinstance(operation, keras.Layer):
        return False
    draws = operation.variables and not copying.is_stock(type(operation))
    return bool(operation.weights or draws or lookups(operation))


def are_identical(one: keras.Layer, other: keras.Layer, built_alike: bool) -> bool:
    """Whether two layers have the same weights and vocabularies, and the same settings."""
    if type(one) is not type(other) or len(one.weights) != len(other.weights):
        return False
    return (
        all(map(_are_equal, one.weights, other.weights))
        and (built_alike or settings(one) == settings(other))
        and _vocabularies(one) == _vocabularies(other)
    )


def lookups(layer: keras.Layer) -> list[keras.Layer]:
    return [inner for inner in internals.all_layers(layer) if hasattr(inner, "get_vocabulary")]


def described(value: Any) -> Any:
    """`value` in a form whose `repr` is the same only for equal values."""
    if isinstance(value, dict):
        kept = (key for key in value if key not in _IGNORED and "initializer" not in str(key))
        return {key: described(value[key]) for key in kept}
    if isinstance(value, list | tuple):
        return [described(entry) for entry in value]
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).hexdigest()
    if keras.ops.is_tensor(value) or isinstance(value, keras.Variable):
        return "tensor", id(value)
    return value


def _config(part: Any) -> Any:
    if isinstance(part, keras.layers.Lambda):
        function = part._function
        cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        code = getattr(function, "__code__", None)
        source = function if code is None else (code.co_code, code.co_consts, code.co_names)
        defaults = getattr(function, "__defaults__", None)
        return [source, cells, defaults, part.arguments, part.dtype_policy.name]
    if copying.is_stock(type(part)):
        return part.get_config()
    # A user's `get_config` may leave out what its constructor was given.
    plain = (int, float, str, list, tuple, np.ndarray)
    own = {k: v for k, v in vars(part).items() if k[0] != "_" and isinstance(v, plain)}
    return [part.get_config(), {k: v for k, v in own.items() if not _holds_layers(v)}]


def _holds_layers(value: Any) -> bool:
    return any(isinstance(one, keras.Layer | keras.Variable) for one in keras.tree.flatten(value))


def _are_equal(one: keras.Variable, other: keras.Variable) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return one is other or bool(keras.ops.all(keras.ops.equal(one.value, other.value)))


def _vocabularies(layer: keras.Layer) -> list[Any]:
    return [list(inner.get_vocabulary()) for inner in lookups(layer)]
