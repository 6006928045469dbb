"""Whether two models or layers are alike, in their settings and in their weights.

Both ways to ask read a layer through `_settings`. `describe` keeps the plain data, which a manifest
can hold. `identity` adds the user's functions and attributes, which compare only in memory.
"""

import hashlib
import json
import operator
import warnings
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_snapshot.compat import layer_utils, origins
from keras_snapshot.compat.backend import host_view
from keras_snapshot.utils import lora, settings

Description = list[dict[str, Any]]

# These have no part in inference.
_NO_EFFECT = {"name", "trainable", "built", "training", "build", "call"}
# These may differ between training and serving, or are described apart, free of names.
_NOT_STORED = {"name", "trainable", "seed", "dtype", "build_input_shape", "idf_weights"}
_NOT_STORED |= {"input_layers", "output_layers", "vocabulary", "vocabulary_size"}
_LONGEST_LIST = 16
_SAMPLE = 1024


def describe(model: keras.Model) -> Description:
    """One entry for each layer of a built model, as plain data."""
    layers = [_describe_layer(layer) for layer in layer_utils.all_layers(model)]
    layers[0]["weight shapes"] = [list(weight.shape) for weight in model.weights]
    if preprocessor := layer_utils.text_preprocessor(model):
        layers[0]["preprocessor"] = describe_preprocessor(preprocessor)
    plain: Description = json.loads(json.dumps(layers))
    return plain


def describe_preprocessor(preprocessor: keras.Layer) -> str:
    """A digest of a text preprocessor's settings and of its tokenizer's."""
    return digest_of(list(map(_describe_layer, [preprocessor, preprocessor.tokenizer])))


def difference(expected: Description, model: keras.Model, may_vary: bool = False) -> str | None:
    """The first way in which `model` is not the model described, or `None`.

    If they `may_vary`, as a callback can make them, numbers and switches do not count.
    """
    if not expected:  # Nothing is known of it.
        return None
    actual = describe(model)
    if len(actual) != len(expected):
        return f"it has {len(actual) - 1} layers, not {len(expected) - 1}"
    layers = list(zip(layer_utils.all_layers(model), expected, actual, strict=True))
    # The model itself comes last, since a layer names the cause more closely.
    for layer, wanted, found in [*layers[1:], layers[0]]:
        # Only the settings that both have, since a release of Keras may add one.
        for key in [key for key in wanted if key in found and wanted[key] != found[key]]:
            if may_vary and isinstance(wanted[key], int | float):
                continue
            if key in ("vocabulary", "wiring", "weight shapes", "preprocessor"):
                return f"'{layer.name}' differs in its {key}"
            return f"the {key} of '{layer.name}' is {found[key]!r}, not {wanted[key]!r}"
    return None


def _settings(part: Any) -> dict[str, Any] | None:
    """The config of a layer or an operation, or `None` if it cannot give one."""
    if isinstance(part, keras.Model) and type(part).get_config is keras.Model.get_config:
        # Keras would give the constructor's defaults.
        names = origins.parameters(type(part).__init__)
        return {name: value for name, value in vars(part).items() if name in names}
    try:
        with warnings.catch_warnings(action="ignore"):  # Keras warns at each lambda that it meets.
            return dict(part.get_config())
    except Exception:  # A model that is saved as weights alone need have no config.
        return None


def _exact_settings(part: Any) -> Any:
    """`_settings` with what a config leaves out: the user's functions and attributes."""
    config, is_stock = _settings(part), origins.is_stock(type(part))
    if isinstance(part, keras.layers.Lambda) or config is None:
        return id(part)  # Nothing says all that it does, so it is like nothing but itself.
    held = _effective({key: value for key, value in vars(part).items() if key[0] != "_"})
    functions = [_function(own) for own in held.values() if _is_users_function(own)]
    if is_stock:
        return [type(part), {**_effective(config), "seed": None}, functions]
    held.update(layer_utils.users_attributes(part) if isinstance(part, keras.Layer) else {})
    data = {key: own for key, own in held.items() if not (callable(own) or _holds_layers(own))}
    return [type(part), _effective(config), functions, data]


def _effective(values: dict[str, Any]) -> dict[str, Any]:
    return {k: own for k, own in values.items() if not (k in _NO_EFFECT or "initializer" in k)}


def _vocabulary(layer: keras.Layer) -> str:
    return digest_of([str(token) for token in layer.get_vocabulary()])


def _describe_layer(layer: keras.Layer) -> dict[str, Any]:
    config = _settings(layer) or {}
    if isinstance(layer, keras.layers.TorchModuleWrapper):
        config.pop("module", None)  # A pickle, with its weights.
    description = {"class": type(layer).__name__}
    for key, value in config.items():
        if key not in _NOT_STORED and _is_plain(value):
            long = isinstance(value, list | tuple) and len(value) > _LONGEST_LIST
            description[key] = digest_of(value) if long else value
    if layer_utils.is_lookup(layer):
        description["vocabulary"] = _vocabulary(layer)
    if "output_layers" in config:
        description["wiring"] = digest_of(_wiring(config))
    return description


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_plain(entry) for entry in value)
    if isinstance(value, float):
        return abs(value) < float("inf")  # JSON has neither infinity nor NaN.
    return value is None or isinstance(value, str | int)


def _wiring(config: dict[str, Any]) -> list[Any]:
    """Which operation of a functional model feeds which, by position and not by name."""
    positions = {layer["name"]: index for index, layer in enumerate(config["layers"])}

    def sources(nest: Any) -> list[int]:
        leaves = keras.tree.flatten(nest)
        return [positions[leaf] for leaf in leaves if isinstance(leaf, str) and leaf in positions]

    operations = [
        [layer["class_name"], sources(layer["inbound_nodes"])] for layer in config["layers"]
    ]
    return [operations, sources(config["input_layers"]), sources(config["output_layers"])]


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def identity(operation: Any) -> str:
    """The same text for two operations that give the same result from the same weights."""
    parts = layer_utils.all_layers(operation) if isinstance(operation, keras.Layer) else [operation]
    try:
        return repr(described(list(map(_exact_settings, parts))))
    except Exception:  # A user's attribute can be anything.
        return str(id(operation))


def is_all_settings(operation: Any) -> bool:
    """Whether `identity` surely says all about it: it is Keras's own, and holds no state."""
    if not isinstance(operation, keras.Layer):
        return origins.is_stock(type(operation))
    is_stock = all(origins.is_stock(type(inner)) for inner in layer_utils.all_layers(operation))
    return is_stock and not (operation.weights or layer_utils.lookups(operation))


def are_identical(one: keras.Layer, other: keras.Layer, built_alike: bool) -> bool:
    """Whether two layers have the same weights and vocabularies, and the same settings."""
    if type(one) is not type(other) or len(one.weights) != len(other.weights):
        return False
    vocabularies = (list(map(_vocabulary, layer_utils.lookups(own))) for own in (one, other))
    return (
        all(map(are_equal, one.weights, other.weights))
        and (built_alike or identity(one) == identity(other))
        and settings.of(one) == settings.of(other)
        and operator.eq(*vocabularies)
    )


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


def _function(function: Any) -> Any:
    if (code := getattr(function, "__code__", None)) is None:
        return id(function)
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    owner = id(getattr(function, "__self__", None)), id(function.__globals__)
    return [code.co_code, code.co_consts, code.co_names, cells, function.__defaults__, owner]


def _is_users_function(value: Any) -> bool:
    return callable(value) and not hasattr(value, "get_config") and not origins.is_stock(value)


def _holds_layers(value: Any) -> bool:
    return any(isinstance(one, keras.Layer | keras.Variable) for one in keras.tree.flatten(value))


def are_equal(one: keras.Variable, other: keras.Variable) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return one is other or bool(keras.ops.all(keras.ops.equal(one.value, other.value)))


class Inspection(NamedTuple):
    """What one reading of a model's weights shows."""

    fingerprint: int  # Of a sample of each. It is the same for what Keras loads from their file.
    digest: int  # Of all values, if that was asked for.
    not_finite: str | None  # The first such weight.


def inspect_weights(
    model: keras.Model, with_digest: bool = False, frozen: Collection[int] = ()
) -> Inspection:
    """Of the weights whose `id` is in `frozen`, only the fingerprint's sample is read."""
    fingerprint, digest, broken = 0, 0, None
    for weight, value in _as_saved(model):
        if not keras.backend.is_float_dtype(value.dtype):
            continue
        values = host_view(value).ravel()
        fingerprint += zlib.crc32(sample_of(values))  # A sum, so that the order does not count.
        if id(weight) in frozen:
            continue
        digest = zlib.crc32(values.view("uint8"), digest) if with_digest else 0
        # An attention mask may be kept as a constant with minus infinity in it.
        if not (np.isfinite(values).all() or (not weight.trainable and (values < np.inf).all())):
            broken = broken or weight.path
    return Inspection(fingerprint % 2**32, digest, broken)


def sample_of(values: Any) -> bytes:
    return bytes(values.ravel()[:: max(values.size // _SAMPLE, 1)].astype("<f4").tobytes())


def matched_weights(models: Sequence[keras.Layer]) -> list[tuple[keras.Variable, ...]]:
    """For each weight of models of one architecture, every model's."""

    def in_order(model: keras.Layer) -> list[keras.Variable]:
        places: dict[int, keras.Variable] = {}
        for layer in layer_utils.all_layers(model):
            places.update(
                zip(map(id, layer_utils.own_weights(layer)), own_in_order(layer), strict=True)
            )
        return [places.get(id(weight), weight) for weight in model.weights]

    return list(zip(*map(in_order, models), strict=True))


def differ_in_integers(layers: Sequence[keras.Layer]) -> bool:
    """Whether these layers of several models are quantized, and to other values."""
    columns = zip(*map(own_in_order, layers), strict=False) if layers[0].quantization_mode else ()
    codes = (column for column in columns if "int" in column[0].dtype)
    return any(not np.array_equal(one.numpy(), own[0].numpy()) for own in codes for one in own[1:])


def own_in_order(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's own weights. `quantize` leaves another order than building it quantized does."""
    own = layer_utils.own_weights(layer)
    return sorted(own, key=lambda weight: weight.name) if layer.quantization_mode else own


def _as_saved(model: keras.Model) -> Iterator[tuple[keras.Variable, Any]]:
    """The values that a file would hold, each with a weight that it comes from."""
    merged: set[int] = set()
    for adapter in lora.adapters(model):
        merged.update(map(id, (adapter.a, adapter.b)))
        if not lora.is_merged(adapter):
            merged.update(map(id, layer_utils.own_weights(adapter.layer)))
            store: dict[str, Any] = {}
            adapter.layer.save_own_variables(store)
            yield from ((adapter.b, value) for value in store.values())
    yield from ((weight, weight) for weight in model.weights if id(weight) not in merged)
