"""A description of a model that tells whether another model can take its weights."""

import hashlib
import inspect
import json
import warnings
from typing import Any

import keras

from keras_snapshot.ground import internals

Description = list[dict[str, Any]]

# These may differ between two builds of one architecture, or between training and serving.
_IGNORED = {"name", "trainable", "dtype", "seed", "build_input_shape", "idf_weights"}
# These are described apart, in a form that does not depend on names or on how they were given.
_IGNORED |= {"input_layers", "output_layers", "vocabulary", "vocabulary_size"}
_LONGEST_LIST = 16


def describe(model: keras.Model) -> Description:
    """One entry for each layer of a built model, as plain data."""
    with warnings.catch_warnings(action="ignore"):  # Keras warns at each lambda that it meets.
        layers = [_describe_layer(layer) for layer in internals.all_layers(model)]
    layers[0]["weight shapes"] = [list(weight.shape) for weight in model.weights]
    plain: Description = json.loads(json.dumps(layers))
    return plain


def difference(expected: Description, model: keras.Model, may_vary: bool = False) -> str | None:
    """The first way in which `model` is not the model described, or `None`.

    If they `may_vary`, as a callback can make them, numbers and switches do not count.
    """
    if not expected:  # Nothing is known of it.
        return None
    actual = describe(model)
    if len(actual) != len(expected):
        return f"it has {len(actual) - 1} layers, not {len(expected) - 1}"
    layers = list(zip(internals.all_layers(model), expected, actual, strict=True))
    # The model itself comes last, since a layer names the cause more closely.
    for layer, wanted, found in [*layers[1:], layers[0]]:
        # Only the settings that both have, since a release of Keras may add one.
        for key in [key for key in wanted if key in found and wanted[key] != found[key]]:
            if may_vary and isinstance(wanted[key], int | float):
                continue
            if key in ("vocabulary", "wiring", "weight shapes"):
                return f"'{layer.name}' differs in its {key}"
            return f"the {key} of '{layer.name}' is {found[key]!r}, not {wanted[key]!r}"
    return None


def _is_described_by_defaults(layer: keras.Layer) -> bool:
    """Whether Keras would rebuild `layer` from its constructor's defaults, right or wrong.

    It does so for a subclassed model that has no `get_config` of its own.
    """
    return isinstance(layer, keras.Model) and type(layer).get_config is keras.Model.get_config


def _settings(layer: keras.Layer) -> dict[str, Any]:
    if _is_described_by_defaults(layer):
        names = inspect.signature(type(layer).__init__).parameters
        return {name: vars(layer)[name] for name in names if name in vars(layer)}
    try:
        return dict(layer.get_config())
    except Exception:  # A model that is saved as weights alone need have no config.
        return {}


def _describe_layer(layer: keras.Layer) -> dict[str, Any]:
    config = _settings(layer)
    description = {"class": type(layer).__name__}
    for key, value in config.items():
        if key not in _IGNORED and _is_plain(value):
            long = isinstance(value, list | tuple) and len(value) > _LONGEST_LIST
            description[key] = _digest(value) if long else value
    if hasattr(layer, "get_vocabulary"):
        description["vocabulary"] = _digest([str(token) for token in layer.get_vocabulary()])
    if "output_layers" in config:
        description["wiring"] = _digest(_wiring(config))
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


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
