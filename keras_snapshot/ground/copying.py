"""A second model of the same architecture and vocabularies, to load other weights into."""

import tempfile
from typing import Any

import keras

from keras_snapshot.ground import internals
from keras_snapshot.ground.signature import is_graph, placeholders


def copy_architecture(model: keras.Model) -> keras.Model:
    """Return an uncompiled copy of `model`, with its vocabularies but not its weights."""
    layers = internals.all_layers(model)
    known = {type(layer).__name__: type(layer) for layer in layers}
    for layer in layers:
        known.update(_own_objects(layer))
    with internals.uncompiled(model), keras.saving.custom_object_scope(known):
        return _copy_layer(model, {})


def build(model: keras.Model, inputs: Any) -> None:
    """Create the weights of a model that does not know its own inputs."""
    if inputs is not None and not is_graph(model):
        model(placeholders(inputs))


def serialize_together(models: list[keras.Model]) -> list[Any]:
    """The configs of `models`, uncompiled, in which a layer that they share stays one layer."""
    with internals.uncompiled(*models):
        # Keras marks a shared layer only from its second sighting on, so each needs a first.
        keras.saving.serialize_keras_object(models)
        configs: list[Any] = keras.saving.serialize_keras_object(models)
    return configs


def deserialize_together(configs: list[Any], inputs: Any) -> list[keras.Model]:
    """Undo `serialize_together`, building subclassed models for `inputs`."""
    models: list[keras.Model] = keras.saving.deserialize_keras_object(configs)
    for model in models:
        build(model, inputs)
    return models


def _copy_layer(layer: keras.Layer, copies: dict[int, keras.Layer]) -> keras.Layer:
    if id(layer) in copies:
        return copies[id(layer)]
    if isinstance(layer, keras.Sequential) or (isinstance(layer, keras.Model) and is_graph(layer)):
        copy = keras.models.clone_model(layer, clone_function=lambda one: _copy_layer(one, copies))
    elif isinstance(layer, keras.layers.Lambda):
        copy = layer  # It has no state, and its config would lose the function's globals.
    else:
        copy = type(layer).from_config(layer.get_config())
        _copy_vocabularies(layer, copy)
    copies[id(layer)] = copy
    return copy


def _copy_vocabularies(source: keras.Layer, target: keras.Layer) -> None:
    def lookups(layer: keras.Layer) -> list[keras.Layer]:
        return [inner for inner in internals.all_layers(layer) if hasattr(inner, "get_vocabulary")]

    for original, copy in zip(lookups(source), lookups(target), strict=True):
        if getattr(original, "output_mode", None) == "tf_idf":
            weights: dict[str, Any] = {}
            original.save_own_variables(weights)
            copy.load_own_variables(weights)
        with tempfile.TemporaryDirectory() as folder:
            original.save_assets(folder)
            copy.load_assets(folder)


def _own_objects(layer: keras.Layer) -> dict[str, Any]:
    """The user's activations, initializers and the like that a layer's config names."""
    objects = {}
    for value in vars(layer).values():
        named = type(value) if hasattr(value, "get_config") else value
        module = getattr(named, "__module__", None) or "keras"
        if callable(named) and hasattr(named, "__name__") and module.split(".")[0] != "keras":
            objects[named.__name__] = named
    return objects
