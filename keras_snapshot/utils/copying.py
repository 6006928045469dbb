"""Copies of a model: with its architecture, with its weights, or with other layers wired in."""

import contextlib
import tempfile
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_snapshot.compat import layer_utils, origins, trainer_utils
from keras_snapshot.compat.backend import host_view
from keras_snapshot.compat.layer_copies import Replacements
from keras_snapshot.compat.layer_utils import is_graph, is_task
from keras_snapshot.utils import comparing, frozen, settings
from keras_snapshot.utils.input_specs import example, placeholders

Copies = dict[int, Any]  # By the `id` of the original.


def copy_architecture(model: keras.Model) -> keras.Model:
    """Return an uncompiled copy of `model`, with its vocabularies. Its weights may be any."""
    if is_task(model):
        return copy_model(model, None)
    with (
        trainer_utils.uncompiled(model),
        keras.saving.custom_object_scope(own_objects(model)),
        under_policy(policy_of(model)),
    ):
        copy = _copy(model, {})
    if set(map(id, copy.weights)) & set(map(id, model.weights)):
        raise ValueError("the copy shares weights with the original.")
    return copy


def copy_model(model: keras.Model, inputs: Any) -> keras.Model:
    """Return an uncompiled copy of `model` with its weights. `inputs` are its signature's."""
    if is_task(model):  # Its config has neither its tokenizer's vocabulary nor its adapters.
        values = {id(one): host_view(one).copy() for one in model.weights}
        return frozen.copy_sharing(model, values)
    copy = copy_architecture(model)
    build(copy, inputs)
    settings.apply(copy, settings.of(model))
    pairs = comparing.matched_weights([copy, model])
    set_weights(copy, [(own, original.value) for own, original in pairs])
    # A config does not hold what was set on an inner layer or a weight afterwards.
    for own, original in zip(*map(layer_utils.all_layers, (copy, model)), strict=False):
        own.trainable = original.trainable
    for own, original in pairs:
        own.trainable, own.regularizer = original.trainable, original.regularizer
    return copy


def clone_graph(model: keras.Model, layer_for: Callable[[Any], Any]) -> keras.Model:
    """A model wired as the graph `model` is, of the layers that `layer_for` gives."""

    def like(one: keras.KerasTensor) -> keras.KerasTensor:  # Keras would drop the last two.
        options = {"sparse": one.sparse, "optional": layer_utils.is_optional(one)}
        return keras.Input(batch_shape=one.shape, dtype=one.dtype, name=one.name, **options)

    is_functional = isinstance(model, keras.Function)
    inputs = keras.tree.map_structure(like, model.input) if is_functional else None
    return keras.models.clone_model(model, inputs, clone_function=layer_for)


def rewired(layer: keras.Layer, twins: Replacements) -> keras.Layer:
    """A graph that need not be built yet, with `twins` in their places. It uses `layer` up."""

    def holds_one(outer: keras.Layer) -> bool:
        return id(outer) in twins or any(map(holds_one, layers_of_graph(outer)))

    if (twin := twins.get(id(layer))) is not None:
        return twins.get(id(twin), twin)  # It may have been rewired itself.
    if not holds_one(layer):
        return layer
    for inner in layers_of_graph(layer):
        if id(inner) not in twins:
            layer_utils.forget_calls(inner)
    twins[id(layer)] = clone_graph(layer, lambda one: rewired(one, twins))
    return twins[id(layer)]


def layers_of_graph(layer: keras.Layer) -> list[keras.Layer]:
    """The layers of a functional or a Sequential model, and none of any other."""
    layers = layer.layers if isinstance(layer, keras.Sequential | keras.Function) else []
    return [inner for inner in layers if not isinstance(inner, keras.layers.InputLayer)]


def policy_of(model: keras.Model) -> str:
    """The global dtype policy that `model` was most likely built under."""
    is_mixed = model.compute_dtype != model.variable_dtype
    return f"mixed_{model.compute_dtype}" if is_mixed else str(model.variable_dtype)


@contextlib.contextmanager
def under_policy(name: str | None) -> Iterator[None]:
    """Set the global dtype policy for a while. A layer that makes layers gives them that one."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name or before)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def set_weights(model: keras.Model, values: Iterable[tuple[keras.Variable, Any]]) -> None:
    """Give these weights of `model` copies of these values."""
    for weight, value in values:
        weight.assign(keras.ops.copy(value))  # JAX deletes the arrays that a step is given.
    layer_utils.refresh_constants(model)


def build(model: keras.Model, inputs: Any) -> bool:
    """Create any weights that a subclassed model still lacks, and return whether there were any."""
    count = len(model.weights)
    layers = layer_utils.all_layers(model)
    if (
        inputs is not None
        and not is_graph(model)
        and not (count and all(one.built for one in layers))
    ):
        # A lookup cannot run until its vocabulary has been loaded, but it can be traced.
        looks_up = layer_utils.lookups(model)
        with under_policy(policy_of(model)):
            model(
                (placeholders if looks_up else example)(inputs), **layer_utils.call_arguments(model)
            )
    return len(model.weights) > count


def _copy(value: Any, copies: Copies) -> Any:
    """A copy of anything that holds state, and `value` itself for anything else."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, keras.Sequential | keras.Function) and origins.is_stock(type(value)):
        copy = clone_graph(value, lambda inner: _copy(inner, copies))
    elif isinstance(value, keras.Sequential | keras.Function):  # It may have a `call` of its own.
        copy = (
            _copy_attributes(value, copies) if is_all_users(value) else _copy_layer(value, copies)
        )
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
    if set(map(id, layer_utils.all_layers(copy))) & set(map(id, layer_utils.all_layers(layer))):
        return _copy_attributes(layer, copies)  # Its config holds its very layers.
    _copy_vocabularies(layer, copy)
    if layer.built and not copy.built and (config := layer.get_build_config()):
        copy.build_from_config(config)
    is_users = not origins.is_library(type(layer))
    if is_users and layer.built and settings.changes(settings.of(copy), settings.of(layer)):
        with contextlib.suppress(ValueError):  # Its config leaves something out.
            return _copy_attributes(layer, copies) if is_all_users(layer) else copy
    return copy


def _copy_attributes(layer: keras.Layer, copies: Copies) -> keras.Layer:
    """Copy what the user's code has put on a layer, without calling its constructor.

    A subclassed model needs this: unless it has its own `get_config`, Keras describes it by its
    constructor's defaults, whatever arguments it was given.
    """
    graph = copies[-id(layer)] = plain_graph(layer)  # Kept alive, so that its `id` stays its own.
    graph = None if graph is None else _copy(graph, copies)
    copy = copies[id(layer)] = framed(type(layer), frame_of(layer), graph)
    copies.update(
        zip(map(id, layer_utils.own_weights(layer)), layer_utils.own_weights(copy), strict=True)
    )
    for inner in layer_utils.inner_layers(layer):
        layer_utils.adopt(copy, _copy(inner, copies))
    for name, value in layer_utils.users_attributes(layer).items():
        cells = getattr(value, "__closure__", None) or ()
        if any(isinstance(cell.cell_contents, keras.Layer | keras.Variable) for cell in cells):
            raise ValueError(f"'{name}' of '{layer.name}' is a function that holds on to a layer.")
        setattr(copy, name, _copy(value, copies))
    copy.built = layer.built
    return copy


def frame_of(layer: keras.Layer) -> dict[str, Any]:
    """What Keras's own `Layer` holds of a layer of the user's."""
    options = ("dtype", "trainable", "regularizer", "constraint", "name")
    return {
        "name": layer.name,
        "dtype": layer.dtype_policy,
        "autocast": layer.autocast,
        "activity_regularizer": layer.activity_regularizer,
        "trainable": layer.trainable,
        "supports_masking": layer.supports_masking,
        "supports_jit": layer.supports_jit,
        "built": layer.built,
        "arguments": layer_utils.recorded_arguments(layer),
        "shapes": layer_utils.built_shapes(layer),
        "weights": [
            {"shape": tuple(weight.shape), **{name: getattr(weight, name) for name in options}}
            for weight in layer_utils.own_weights(layer)
        ],
    }


def plain_graph(layer: keras.Layer) -> keras.Model | None:
    """For a subclass of a functional or a Sequential model, a plain model of the same layers."""
    graph = layer_utils.graph_of(layer)
    return None if graph is None else keras.Model(graph.input, graph.output, name=layer.name)


def framed(kind: Any, frame: dict[str, Any], graph: keras.Model | None) -> keras.Layer:
    """An instance of `kind` with nothing but `frame` and `graph`. The caller marks it `built`."""
    layer = kind.__new__(kind)
    base: Any = keras.Model if issubclass(kind, keras.Model) else keras.Layer
    if graph is None:
        base.__init__(layer, **{name: frame[name] for name in ("name", "dtype", "autocast")})
    elif issubclass(kind, keras.Sequential):
        keras.Sequential.__init__(layer, graph.layers, name=frame["name"])
    else:  # Keras makes such a class a child of `Functional` when it first has an instance.
        base = next(filter(origins.is_library, kind.__mro__))
        base.__init__(layer, inputs=graph.input, outputs=graph.output, name=frame["name"])
    for name in ("activity_regularizer", "trainable", "supports_masking", "supports_jit"):
        if getattr(layer, name) != frame[name]:  # Setting `trainable` reaches the inner layers.
            setattr(layer, name, frame[name])
    for weight in frame["weights"]:
        # All in one list, so that they keep their order.
        added = layer.add_weight(initializer="zeros", **{**weight, "trainable": True})
        added.trainable = weight["trainable"]
    layer_utils.set_built_shapes(layer, frame["shapes"])
    layer_utils.record_arguments(layer, frame["arguments"])
    return layer


def is_all_users(layer: keras.Layer) -> bool:
    """Whether it is the user's class, with none of Keras's above it but `Layer` or a model's."""
    base = next(filter(origins.is_library, type(layer).__mro__))
    is_wired = origins.is_stock(base) and layer_utils.graph_of(layer) is not None
    return base is not type(layer) and (is_wired or base in (keras.Layer, keras.Model))


def _copy_vocabularies(source: keras.Layer, target: keras.Layer) -> None:
    for original, copy in zip(*map(layer_utils.lookups, (source, target)), strict=True):
        if layer_utils.lookups(original)[1:] or not hasattr(original, "save_assets"):
            continue  # The vocabulary is an inner layer's, or is in the config.
        idf_weights: dict[str, Any] = {}
        original.save_own_variables(idf_weights)
        copy.load_own_variables(idf_weights)
        with tempfile.TemporaryDirectory() as folder:
            original.save_assets(folder)
            copy.load_assets(folder)


def own_objects(model: keras.Layer) -> dict[str, Any]:
    """The user's classes, activations, initializers and the like that a config may name."""
    objects = {}
    for layer in layer_utils.all_layers(model):
        for held in [layer, *vars(layer).values()]:
            for value in held if isinstance(held, list | tuple) else [held]:
                named = type(value) if hasattr(value, "get_config") else value
                if callable(named) and hasattr(named, "__name__") and not origins.is_stock(named):
                    objects[named.__name__] = objects[keras.saving.get_registered_name(named)] = (
                        named
                    )
    return objects
