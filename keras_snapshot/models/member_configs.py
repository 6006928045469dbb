"""The members' part of a saved ensemble, in which a layer that they share stays one layer.

Keras saves the weights of a shared layer once, but cannot load two functional models that have a
layer in common. So such members are described one by one, and tied together again after loading.
"""

from collections.abc import Iterator
from typing import Any

import keras

from keras_snapshot.ground import architecture, copying, internals
from keras_snapshot.ground.signature import guessed_inputs, is_graph
from keras_snapshot.models import tying

Place = tuple[int, tuple[str, ...]]  # A member's index, and the layer names that lead into it.


def to_config(members: list[keras.Model], inputs: Any) -> dict[str, Any]:
    """Describe `members`, uncompiled. `inputs` are those of their signature, if that is known."""
    check_configs(members, inputs)
    with internals.uncompiled(*members):
        # Keras marks a shared object only from its second sighting on, so each needs a first.
        keras.saving.serialize_keras_object([model for model in members if not is_graph(model)])
        configs = keras.saving.serialize_keras_object(members)
    first_places: dict[int, Place] = {}
    ties = []
    for index, model in enumerate(members):
        if is_graph(model):
            _keep_apart(configs[index], index)
            for place, layer in _places(model, (index, ())):
                first = first_places.setdefault(id(layer), place)
                if first[0] != index:
                    ties.append([place, first])
    return {"models": configs, "ties": ties}


def check_configs(members: list[keras.Model], inputs: Any) -> None:
    """Refuse members that Keras would save, and then reload as other models."""
    for model in filter(architecture.is_described_by_defaults, members):
        _check_rebuilds(model, inputs or guessed_inputs(model))


def from_config(config: dict[str, Any]) -> list[keras.Model]:
    """Undo `to_config`."""
    members = keras.saving.deserialize_keras_object(config["models"])
    layers = dict(pair for i, model in enumerate(members) for pair in _places(model, (i, ())))
    firsts = {
        id(layers[index, tuple(path)]): layers[first_index, tuple(first_path)]
        for (index, path), (first_index, first_path) in config["ties"]
    }
    return tying.AsTheyAre(tying.rewired(model, firsts) for model in members)


def _check_rebuilds(model: keras.Model, inputs: Any) -> None:
    rebuilt = model.from_config(model.get_config())
    copying.build(rebuilt, inputs)
    expected = architecture.describe(model)
    for layer in expected:
        layer.pop("vocabulary", None)  # That is saved with the weights.
    if found := architecture.difference(expected, rebuilt):
        raise ValueError(
            f"Keras would reload {type(model).__name__} wrongly: {found}. Give that class a "
            "`get_config` method that returns its constructor's arguments."
        )


def _places(layer: keras.Layer, place: Place) -> Iterator[tuple[Place, keras.Layer]]:
    yield place, layer
    if isinstance(layer, keras.Sequential | keras.Function):
        for inner in layer.layers:
            if not isinstance(inner, keras.layers.InputLayer):
                yield from _places(inner, (place[0], (*place[1], inner.name)))


def _keep_apart(config: Any, index: int) -> None:
    """Confine Keras's own marks of shared objects to one member."""
    if isinstance(config, dict) and "shared_object_id" in config:
        config["shared_object_id"] = f"{index}/{config['shared_object_id']}"
    if isinstance(config, dict | list | tuple):
        for value in config.values() if isinstance(config, dict) else config:
            _keep_apart(value, index)
