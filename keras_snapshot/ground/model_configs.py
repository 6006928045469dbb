"""Models as plain data, in which a layer that several graphs share stays one layer.

Keras saves the weights of a shared layer once, but cannot load two functional models that have a
layer in common. So they are described one by one, and tied together again after loading.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_snapshot.ground import attribute_configs, copying, internals, settings
from keras_snapshot.ground.signature import is_graph

Place = tuple[int, tuple[str, ...]]  # A model's index, and the layer names that lead into it.


def to_config(models: Sequence[keras.Model], in_full: Sequence[bool]) -> dict[str, Any]:
    """Describe `models`, uncompiled.

    Those that are `in_full` do not reload from Keras's own config. Their user's layers are
    described by attributes, and the layers that they share within themselves are tied too.
    """
    pairs = list(zip(models, in_full, strict=True))
    with internals.uncompiled(*models):
        # Keras marks a shared object only from its second sighting on, so each needs a first.
        keras.saving.serialize_keras_object([m for m, full in pairs if not (full or is_graph(m))])
        configs = [
            (attribute_configs.serialize if full else keras.saving.serialize_keras_object)(model)
            for model, full in pairs
        ]
    first_places: dict[int, Place] = {}
    ties = []
    for index, (model, full) in enumerate(pairs):
        if full or is_graph(model):
            _keep_apart(configs[index], None if full else index)
            for place, layer in _places(model, (index, ())):
                first = first_places.setdefault(id(layer), place)
                is_wired = not any(name.startswith("/") for name in (*place[1], *first[1]))
                if first != place and (full or (is_wired and first[0] != index)):
                    ties.append([place, first])
    return {"models": configs, "ties": ties}


def from_config(config: dict[str, Any]) -> list[keras.Model]:
    """Undo `to_config`."""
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
                internals.replace_inner(layer, inner, twin)
    return models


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
    return [inner for inner in internals.inner_layers(layer) if id(inner) not in wired]


def _keep_apart(config: Any, index: int | None) -> None:
    """Confine Keras's own marks of shared objects to one model, or with no `index`, drop them."""
    if isinstance(config, dict) and "shared_object_id" in config:
        mark = config.pop("shared_object_id")
        if index is not None:
            config["shared_object_id"] = f"{index}/{mark}"
    if isinstance(config, dict | list | tuple):
        for value in config.values() if isinstance(config, dict) else config:
            _keep_apart(value, index)
