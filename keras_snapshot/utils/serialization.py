"""Models as plain data, where Keras's own configs would not rebuild them.

Keras cannot load two functional models that have a layer in common, so they are described one by
one, for `ensemble/ties.py` to tie together again. It describes a subclassed model without
`get_config` by its constructor's defaults, so such a model is described by its attributes instead.
"""

import contextlib
import functools
import json
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_snapshot.compat import layer_utils, trainer_utils
from keras_snapshot.compat.layer_utils import is_graph
from keras_snapshot.compat.private import patched
from keras_snapshot.utils import copying, settings

Place = tuple[int, tuple[str, ...]]  # A model's index, and the layer names that lead into it.

_MARK = "keras_snapshot_attributes"


def to_config(models: Sequence[keras.Model], in_full: Sequence[bool]) -> dict[str, Any]:
    """Describe `models`, uncompiled.

    Those that are `in_full` do not reload from Keras's own config. Their user's layers are
    described by attributes, and the layers that they share within themselves are tied too.
    """
    pairs = list(zip(models, in_full, strict=True))
    with trainer_utils.uncompiled(*models):
        # Keras marks a shared object only from its second sighting on, so each needs a first.
        keras.saving.serialize_keras_object([m for m, full in pairs if not (full or is_graph(m))])
        configs = [
            (serialize_by_attributes if full else keras.saving.serialize_keras_object)(model)
            for model, full in pairs
        ]
    ties = []
    for index, (model, full) in enumerate(pairs):
        if full or is_graph(model):
            _keep_apart(configs[index], None if full else index)
        first_places: dict[int, Place] = {}
        for place, layer in _places(model, (index, ())) if full else ():
            if (first := first_places.setdefault(id(layer), place)) != place:
                ties.append([place, first])
    return {"models": configs, "ties": ties}


def from_config(config: dict[str, Any]) -> list[keras.Model]:
    """Undo `to_config`. In a file of the first release, the ties reach across the models."""
    models = keras.saving.deserialize_keras_object(config["models"])
    layers = dict(pair for i, model in enumerate(models) for pair in _places(model, (i, ())))
    firsts = {
        id(layers[index, tuple(path)]): layers[first_index, tuple(first_path)]
        for (index, path), (first_index, first_path) in config["ties"]
    }
    models = [copying.rewired(model, firsts) for model in models]
    for layer in layers.values() if firsts else ():
        for inner in _held(layer):
            if (twin := copying.rewired(inner, firsts)) is not inner:
                layer_utils.replace_inner(layer, inner, twin)
    return models


def part_of(config: dict[str, Any], index: int) -> dict[str, Any]:
    """What `to_config` would have given for its model `index` alone."""
    ties = [[[0, one[1]], [0, first[1]]] for one, first in config["ties"] if one[0] == index]
    return {"models": [config["models"][index]], "ties": ties}


def as_text(config: dict[str, Any]) -> str:
    """The same text for the configs of a model and of its copy."""
    return re.sub(r', "shared_object_id": [^,}]+', "", json.dumps(config))


@keras.saving.register_keras_serializable("keras_snapshot")
class InFull(keras.Layer):
    """Stands in a file for one model that `to_config` has described, with its `settings`."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        (model,) = from_config(config)
        settings.apply(model, config["settings"])
        return model


def _places(layer: keras.Layer, place: Place) -> Iterator[tuple[Place, keras.Layer]]:
    yield place, layer
    for inner in copying.layers_of_graph(layer):
        yield from _places(inner, (place[0], (*place[1], inner.name)))
    for number, inner in enumerate(_held(layer)):  # No name has a slash.
        yield from _places(inner, (place[0], (*place[1], f"/{number}")))


def _held(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that one of the user's holds by its attributes alone."""
    if not copying.is_all_users(layer):
        return []
    wired = set(map(id, copying.layers_of_graph(layer)))
    return [inner for inner in layer_utils.inner_layers(layer) if id(inner) not in wired]


def _keep_apart(config: Any, index: int | None) -> None:
    """Confine Keras's own marks of shared objects to one model, or with no `index`, drop them."""
    if isinstance(config, dict) and "shared_object_id" in config:
        mark = config.pop("shared_object_id")
        if index is not None:
            config["shared_object_id"] = f"{index}/{mark}"
    if isinstance(config, dict | list | tuple):
        for value in config.values() if isinstance(config, dict) else config:
            _keep_apart(value, index)


def serialize_by_attributes(model: keras.Model) -> dict[str, Any]:
    """As `serialize_keras_object`, with each layer of the user's described by its attributes."""
    with described_by_attributes(model):
        config: dict[str, Any] = _redirected(keras.saving.serialize_keras_object(model))
    return config


def described_by_attributes(model: keras.Model) -> contextlib.ExitStack:
    """A scope in which Keras calls no `get_config` of the user's layers."""
    stack = contextlib.ExitStack()
    for layer in filter(copying.is_all_users, layer_utils.all_layers(model)):
        get_config = functools.partial(lambda one: {_MARK: _Writer().layer(one)}, layer)
        stack.enter_context(patched(layer, get_config=get_config))
    return stack


def config_entry(kind: type, config: dict[str, Any]) -> dict[str, Any]:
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
        config.update(config_entry(ByAttributes, config["config"]))
    return config


class _Writer:
    """Numbers each layer and weight, so that one that is held twice comes back as one."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def layer(self, layer: keras.Layer) -> dict[str, Any]:
        weights = layer_utils.own_weights(layer)
        for one in (layer, *weights):
            self._numbers.setdefault(id(one), len(self._numbers))
        graph = copying.plain_graph(layer)
        wired = [
            self._numbers.setdefault(id(one), len(self._numbers))
            for one in copying.layers_of_graph(graph)
        ]
        # First, and in Keras's order, by which it names them in a weights file.
        layers = list(map(self._other, layer_utils.inner_layers(layer)))
        attributes = []
        for name, value in layer_utils.users_attributes(layer).items():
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
        parts = [layer, *layer_utils.own_weights(layer)]
        self._known.update(zip(data["numbers"], parts, strict=True))
        for inner in data["layers"]:
            layer_utils.adopt(layer, self._other(inner))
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
        if not (value.built or layer_utils.inner_layers(value)) and "build_config" in data["keras"]:
            value.build_from_config(
                keras.saving.deserialize_keras_object(data["keras"]["build_config"])
            )
        return self._known.setdefault(data["number"], value)
