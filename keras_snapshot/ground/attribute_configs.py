"""Describing the user's layers by their attributes, where their own configs do not rebuild them.

Keras describes a subclassed model that has no `get_config` by its constructor's defaults, and a
`get_config` may leave an argument out. This needs neither that method nor the constructor.
"""

import contextlib
import functools
import json
import types
from typing import Any

import keras

from keras_snapshot.ground import copying, internals, settings

_MARK = "keras_snapshot_attributes"


def serialize(model: keras.Model) -> dict[str, Any]:
    """As `serialize_keras_object`, with each layer of the user's described by its attributes."""
    with described_by_attributes(model):
        config: dict[str, Any] = _redirected(keras.saving.serialize_keras_object(model))
    return config


def described_by_attributes(model: keras.Model) -> contextlib.ExitStack:
    """A scope in which Keras calls no `get_config` of the user's layers."""
    stack = contextlib.ExitStack()
    for layer in filter(copying.is_all_users, internals.all_layers(model)):
        get_config = functools.partial(lambda one: {_MARK: _Writer().layer(one)}, layer)
        stack.enter_context(internals.shadowed(layer, get_config=get_config))
    return stack


def entry(kind: type, config: dict[str, Any]) -> dict[str, Any]:
    """What makes `deserialize_keras_object` call `kind.from_config(config)`."""
    name = keras.saving.get_registered_name(kind)
    return {"module": None, "class_name": kind.__name__, "registered_name": name, "config": config}


@keras.saving.register_keras_serializable("keras_snapshot")
class ByAttributes(keras.Layer):
    """Stands in a config for a layer of the user's, and gives that layer."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return _Reader().layer(config[_MARK])


def _redirected(config: Any) -> Any:
    if isinstance(config, list | tuple):
        return type(config)(map(_redirected, config))
    if not isinstance(config, dict):
        return config
    config = {key: _redirected(value) for key, value in config.items()}
    if isinstance(config.get("config"), dict) and _MARK in config["config"]:
        config.pop("build_config", None)
        config.update(entry(ByAttributes, config["config"]))
    return config


class _Writer:
    """Numbers each layer and weight, so that one that is held twice comes back as one."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def layer(self, layer: keras.Layer) -> dict[str, Any]:
        weights = internals.own_weights(layer)
        for one in (layer, *weights):
            self._numbers.setdefault(id(one), len(self._numbers))
        graph = copying.plain_graph(layer)
        wired = [
            self._numbers.setdefault(id(one), len(self._numbers))
            for one in copying.layers_of_graph(graph)
        ]
        # First, and in Keras's order, by which it names them in a weights file.
        layers = list(map(self._other, internals.inner_layers(layer)))
        attributes = []
        for name, value in internals.users_attributes(layer).items():
            known = dict(self._numbers)
            try:
                attributes.append([name, settings.encode(value, self._other)])
            except Exception:  # If the layer needs it, a trial of the file shows that.
                self._numbers = known
        return {
            "class": keras.saving.get_registered_name(type(layer)),
            "numbers": [self._numbers[id(one)] for one in (layer, *weights)],
            "frame": keras.saving.serialize_keras_object(copying.frame_of(layer)),
            "graph": keras.saving.serialize_keras_object(graph),
            "wired": wired,
            "layers": layers,
            "attributes": attributes,
        }

    def _other(self, value: Any) -> dict[str, Any]:
        if id(value) in self._numbers:
            return {"known": self._numbers[id(value)]}
        if isinstance(value, keras.Layer) and copying.is_all_users(value):
            return {"layer": self.layer(value)}
        if isinstance(value, types.MethodType) and id(value.__self__) in self._numbers:
            return {"known": self._numbers[id(value.__self__)], "method": value.__name__}
        if settings.is_record(value):
            names = [name for name, one in vars(type(value)).items() if isinstance(one, property)]
            fields = {**vars(value), **{name: getattr(value, name) for name in names}}
            return {"record": settings.encode(fields, self._other)}
        config = keras.saving.serialize_keras_object(value)
        is_layer = isinstance(value, keras.Layer)
        if isinstance(value, keras.Variable) or (
            not is_layer and "__lambda__" in json.dumps(config)
        ):
            raise TypeError("It would not come back as it is.")
        if not is_layer:
            return {"keras": config}
        return {"keras": config, "number": self._numbers.setdefault(id(value), len(self._numbers))}


class _Reader:
    def __init__(self) -> None:
        self._known: dict[int, Any] = {}

    def layer(self, data: dict[str, Any]) -> keras.Layer:
        kind = keras.saving.get_registered_object(data["class"])
        if not (isinstance(kind, type) and issubclass(kind, keras.Layer)):
            raise TypeError(f"Could not locate class '{data['class']}'.")
        frame, graph = keras.saving.deserialize_keras_object([data["frame"], data["graph"]])
        layer = copying.framed(kind, frame, graph)
        self._known.update(zip(data["wired"], copying.layers_of_graph(graph), strict=True))
        parts = [layer, *internals.own_weights(layer)]
        self._known.update(zip(data["numbers"], parts, strict=True))
        for inner in data["layers"]:
            internals.adopt(layer, self._other(inner))
        for name, value in data["attributes"]:
            if not hasattr(keras.Model if isinstance(layer, keras.Model) else keras.Layer, name):
                setattr(layer, name, settings.decode(value, self._other))
        layer.built = data["frame"]["built"]
        return layer

    def _other(self, data: dict[str, Any]) -> Any:
        if "known" in data:
            known = self._known[data["known"]]
            return getattr(known, data["method"]) if "method" in data else known
        if "layer" in data:
            return self.layer(data["layer"])
        if "record" in data:
            return types.SimpleNamespace(**settings.decode(data["record"], self._other))
        value = keras.saving.deserialize_keras_object(data["keras"])
        if "number" not in data:
            return value
        # Keras would put that off, and a tied layer reads this one's weights without calling it.
        if not (value.built or internals.inner_layers(value)) and "build_config" in data["keras"]:
            value.build_from_config(
                keras.saving.deserialize_keras_object(data["keras"]["build_config"])
            )
        return self._known.setdefault(data["number"], value)
