"""A second model of the same architecture and vocabularies, to load other weights into."""

import tempfile
import types
from collections.abc import Callable, Iterable
from typing import Any

import keras

from keras_snapshot.ground import internals
from keras_snapshot.ground.signature import example, is_graph, placeholders

Copies = dict[int, Any]  # By the `id` of the original.


def copy_architecture(model: keras.Model) -> keras.Model:
    """Return an uncompiled copy of `model`, with its vocabularies but not its weights."""
    known: dict[str, Any] = {}
    for layer in internals.all_layers(model):
        known.update(own_objects(layer))
    with internals.uncompiled(model), keras.saving.custom_object_scope(known):
        copy = _copy(model, {})
    if set(map(id, copy.weights)) & set(map(id, model.weights)):
        raise ValueError("the copy shares weights with the original.")
    return copy


def copy_model(model: keras.Model, inputs: Any) -> keras.Model:
    """Return an uncompiled copy of `model` with its weights. `inputs` are its signature's."""
    copy = copy_architecture(model)
    build(copy, inputs)
    set_weights(copy, [weight.value for weight in model.weights])
    # A config does not hold what was set on an inner layer or a weight afterwards.
    for own, original in zip(*map(internals.all_layers, (copy, model)), strict=False):
        own.trainable = original.trainable
    for own, original in zip(copy.weights, model.weights, strict=True):
        own.trainable, own.regularizer = original.trainable, original.regularizer
    return copy


def clone_graph(model: keras.Model, layer_for: Callable[[Any], Any]) -> keras.Model:
    """A model wired as the graph `model` is, of the layers that `layer_for` gives."""

    def like(one: keras.KerasTensor) -> keras.KerasTensor:  # Keras would drop the last two.
        options = {"sparse": one.sparse, "optional": internals.is_optional(one)}
        return keras.Input(batch_shape=one.shape, dtype=one.dtype, name=one.name, **options)

    is_functional = isinstance(model, keras.Function)
    inputs = keras.tree.map_structure(like, model.input) if is_functional else None
    return keras.models.clone_model(model, inputs, clone_function=layer_for)


def set_weights(model: keras.Model, values: Iterable[Any]) -> None:
    """Give `model` weights of its own with these values."""
    for weight, value in zip(model.weights, values, strict=True):
        weight.assign(keras.ops.copy(value))  # JAX deletes the arrays that a step is given.
    for layer in internals.all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # It works from constants that it makes of its weights.


def build(model: keras.Model, inputs: Any) -> bool:
    """Create any weights that a subclassed model still lacks, and return whether there were any."""
    count = len(model.weights)
    layers = internals.all_layers(model)
    if (
        inputs is not None
        and not is_graph(model)
        and not (count and all(one.built for one in layers))
    ):
        # A lookup cannot run until its vocabulary has been loaded, but it can be traced.
        looks_up = any(hasattr(one, "get_vocabulary") for one in layers)
        model((placeholders if looks_up else example)(inputs), **internals.call_arguments(model))
    return len(model.weights) > count


def _copy(value: Any, copies: Copies) -> Any:
    """A copy of anything that holds state, and `value` itself for anything else."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, keras.Sequential | keras.Function) and is_stock(type(value)):
        copy = clone_graph(value, lambda inner: _copy(inner, copies))
    elif isinstance(value, keras.Sequential | keras.Function):  # It may have a `call` of its own.
        copy = value.from_config(value.get_config())
        _copy_vocabularies(value, copy)
    elif isinstance(value, keras.layers.Lambda):
        copy = value  # It has no state, and its config would lose the function's globals.
    elif isinstance(value, keras.Model):
        copy = _copy_attributes(value, copies)
    elif isinstance(value, keras.Layer):
        copy = _copy_layer(value, copies)
    elif isinstance(value, keras.Metric | keras.random.SeedGenerator):
        copy = value.from_config(value.get_config())
    elif isinstance(value, types.MethodType):
        copy = types.MethodType(value.__func__, _copy(value.__self__, copies))
    elif isinstance(value, list | tuple | dict):
        return keras.tree.map_structure(lambda entry: _copy(entry, copies), value)
    else:
        return value
    copies[id(value)] = copy
    return copy


def _copy_layer(layer: keras.Layer, copies: Copies) -> keras.Layer:
    try:
        copy = layer.from_config(layer.get_config())
    except (NotImplementedError, TypeError):
        return _copy_attributes(layer, copies)
    if set(map(id, internals.all_layers(copy))) & set(map(id, internals.all_layers(layer))):
        return _copy_attributes(layer, copies)  # Its config holds its very layers.
    _copy_vocabularies(layer, copy)
    if layer.built and not copy.built and (config := layer.get_build_config()):
        copy.build_from_config(config)
    return copy


def _copy_attributes(layer: keras.Layer, copies: Copies) -> keras.Layer:
    """Copy what the user's code has put on a layer, without calling its constructor.

    A subclassed model needs this: unless it has its own `get_config`, Keras describes it by its
    constructor's defaults, whatever arguments it was given.
    """
    kind: Any = type(layer)
    copy = copies[id(layer)] = kind.__new__(kind)
    base = keras.Model if isinstance(layer, keras.Model) else keras.Layer
    base.__init__(copy, name=layer.name, dtype=layer.dtype_policy, autocast=layer.autocast)
    for weight in internals.own_weights(layer):
        copies[id(weight)] = copy.add_weight(
            shape=weight.shape,
            initializer="zeros",
            dtype=weight.dtype,
            trainable=weight.trainable,
            regularizer=weight.regularizer,
            name=weight.name,
        )
    for name, value in internals.own_attributes(layer).items():
        if name in vars(copy):
            continue
        cells = getattr(value, "__closure__", None) or ()
        if any(isinstance(cell.cell_contents, keras.Layer | keras.Variable) for cell in cells):
            raise ValueError(f"'{name}' of '{layer.name}' is a function that holds on to a layer.")
        setattr(copy, name, _copy(value, copies))
    copy.supports_masking = layer.supports_masking
    internals.mark_built_like(copy, layer)
    return copy


def _copy_vocabularies(source: keras.Layer, target: keras.Layer) -> None:
    def lookups(layer: keras.Layer) -> list[keras.Layer]:
        kinds = keras.layers.StringLookup | keras.layers.IntegerLookup
        return [inner for inner in internals.all_layers(layer) if isinstance(inner, kinds)]

    for original, copy in zip(lookups(source), lookups(target), strict=True):
        idf_weights: dict[str, Any] = {}
        original.save_own_variables(idf_weights)
        copy.load_own_variables(idf_weights)
        with tempfile.TemporaryDirectory() as folder:
            original.save_assets(folder)
            copy.load_assets(folder)


def own_objects(layer: keras.Layer) -> dict[str, Any]:
    """The user's classes, activations, initializers and the like that a layer's config names."""
    objects = {}
    for value in [layer, *vars(layer).values()]:
        named = type(value) if hasattr(value, "get_config") else value
        if callable(named) and hasattr(named, "__name__") and not is_stock(named):
            objects[named.__name__] = named
    return objects


def is_stock(definition: Any) -> bool:
    """Whether a class or function is Keras's own."""
    return (getattr(definition, "__module__", None) or "keras").split(".")[0] == "keras"
