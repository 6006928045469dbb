"""What layers, graphs and tensors keep private."""

import functools
import inspect
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_snapshot.compat import origins

_BOOKKEEPING = re.compile(
    "_self_(setattr_tracking|unconditional_|update_uid|name_based_|saveable_object_|tracked_)"
    "|_torch_params|_jax_state|_compile|make_train_function"
)


def is_graph(model: keras.Model) -> bool:
    """Whether the model knows its own inputs: a functional model, or a built Sequential one."""
    return graph_of(model) is not None


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and each layer inside it, at any depth, without input placeholders.

    A run's manifest refers to layers by their place in this list, so its order must never change.
    A `text_preprocessor` is left out: the model never calls it, and it makes layers as it runs.
    """
    return _walk(layer, _tracked)


def wired_layers(layer: keras.Layer) -> list[keras.Layer]:
    """As `all_layers`, in an order that is the same on every backend. Settings go by this one.

    On PyTorch, KerasHub's models list their layers in another order, and leave some out. So for
    those it has the graph's layers, and then any others that have weights.
    """

    def inside(outer: keras.Layer) -> list[keras.Layer]:
        inner = _tracked(outer)
        if not (isinstance(outer, keras.Function) and origins.is_from_hub(type(outer))):
            return inner
        wired = [one for one in outer.operations if isinstance(one, keras.Layer)]
        known = set(map(id, wired))
        return [*wired, *(one for one in inner if id(one) not in known and one.weights)]

    return _walk(layer, inside)


def _walk(layer: keras.Layer, inside: Callable[[Any], list[keras.Layer]]) -> list[keras.Layer]:
    found, waiting = {id(layer): layer}, inside(layer)[::-1]
    while waiting:
        if id(inner := waiting.pop()) not in found:
            found[id(inner)] = inner
            waiting += inside(inner)
    # A Sequential model keeps a functional twin of itself, which holds nothing more.
    twins = {id(getattr(inner, "_functional", None)) for inner in found.values()}
    return [
        inner
        for inner in found.values()
        if id(inner) not in twins and not isinstance(inner, keras.layers.InputLayer)
    ]


def is_task(model: Any) -> bool:
    """Whether it is one of KerasHub's tasks, which preprocess in `predict` but not in a call."""
    return hasattr(model, "preprocess_samples")


def text_preprocessor(model: Any) -> keras.Layer | None:
    """What a KerasHub task tokenizes with, outside the model."""
    preprocessor = getattr(model, "preprocessor", None) if is_task(model) else None
    return None if getattr(preprocessor, "tokenizer", None) is None else preprocessor


def _tracked(layer: keras.Layer) -> list[keras.Layer]:
    outside = text_preprocessor(layer)
    return [one for one in layer._layers if one is not outside]


def is_lookup(layer: Any) -> bool:
    """Whether it has a vocabulary, which is state but no weight."""
    return hasattr(layer, "get_vocabulary")


def lookups(layer: keras.Layer) -> list[keras.Layer]:
    return list(filter(is_lookup, all_layers(layer)))


def graph_of(model: Any) -> Any:
    """A functional model itself, or the functional twin of a built Sequential one, or `None`."""
    return model if isinstance(model, keras.Function) else getattr(model, "_functional", None)


def inner_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that `layer` itself holds, in the order that it came by them."""
    twin = getattr(layer, "_functional", None)
    inner = (one for one in layer._layers if one is not twin)
    return [one for one in inner if not isinstance(one, keras.layers.InputLayer)]


def adopt(layer: keras.Layer, inner: keras.Layer) -> None:
    """Make `inner` the next of the `inner_layers`, before any attribute holds it."""
    layer._tracker.track(inner)


def replace_inner(layer: keras.Layer, old: keras.Layer, new: keras.Layer) -> None:
    """Have a layer of the user's hold `new` wherever it holds `old`."""
    layer._tracker.replace_tracked_value("layers", old, new)
    for name, value in users_attributes(layer).items():
        if any(one is old for one in keras.tree.flatten(value)):
            setattr(layer, name, keras.tree.map_structure(lambda o: new if o is old else o, value))


def recorded_arguments(layer: keras.Layer) -> dict[str, Any] | None:
    """The constructor's arguments, from which Keras makes a config for a class without one."""
    recorded = getattr(layer, "_auto_config", None)
    return None if recorded is None else dict(recorded.config)


def record_arguments(layer: keras.Layer, arguments: dict[str, Any] | None) -> None:
    vars(layer)["_auto_config"] = (
        None if arguments is None else types.SimpleNamespace(config=arguments)
    )


def dequantized(layer: keras.Layer) -> Any:
    """The real kernel that a layer's integers stand for, or `None` if this Keras cannot say."""
    weight = getattr(layer, "_quantized_weight", lambda: None)()
    return weight and weight.dequantize("float32")


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The weights of `layer` that belong to no layer inside it, in the order that Keras saves."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def made_to_train(layer: keras.Layer) -> list[keras.Variable]:
    """Its own weights that gradients update unless they are frozen, unlike its statistics."""
    return list(layer._trainable_variables)


def refresh_constants(model: keras.Layer) -> None:
    """`Normalization` works from constants that it makes of its weights."""
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def own_attributes(instance: Any) -> dict[str, Any]:
    """The attributes of a layer or an optimizer, less the backends' bookkeeping."""
    # PyTorch keeps the attributes that are layers apart.
    attributes = {**vars(instance), **vars(instance).get("_modules", {})}
    return {name: value for name, value in attributes.items() if not _BOOKKEEPING.match(name)}


def users_attributes(layer: keras.Layer) -> dict[str, Any]:
    """The attributes that the user's code, and not Keras's, has put on a layer."""
    kind: Any = type(layer)
    theirs = _kerass_attributes(kind)
    return {
        name: value
        for name, value in own_attributes(layer).items()
        if name not in theirs and not inspect.isroutine(getattr(kind, name, None))
    }


@functools.cache
def _kerass_attributes(kind: type) -> frozenset[str]:
    # A bare model has those that the backend sets, and the code of Keras's classes has the rest.
    names = {*vars(keras.Model(name="bare")), "history", "_initial_epoch", "stop_training"}
    for parent in filter(origins.is_library, kind.__mro__):
        names |= _assigned_in(parent)
    return frozenset(names)


def _assigned_in(kind: type) -> set[str]:
    members = (getattr(one, "fset", one) for one in vars(kind).values())
    return set[str]().union(*map(origins.assigned_by, members))


def built_shapes(layer: keras.Layer) -> Any:
    return layer._build_shapes_dict


def set_built_shapes(layer: keras.Layer, shapes: Any) -> None:
    """Say what shapes `layer` was built for, without which it reloads empty."""
    vars(layer)["_build_shapes_dict"] = shapes


def producer(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor], int]:
    """The operation that made a symbolic tensor, its inputs, and which of its outputs this is."""
    operation, node, index = tensor._keras_history
    return operation, operation._inbound_nodes[node].input_tensors, index


def call_number(tensor: keras.KerasTensor) -> int:
    """Which call of its operation made a symbolic tensor."""
    return int(tensor._keras_history.node_index)


def forget_calls(layer: keras.Layer) -> None:
    """Cut a layer loose from the graphs that it is in, so that it does not keep them alive."""
    layer._inbound_nodes, layer._outbound_nodes = [], []


def is_optional(tensor: keras.KerasTensor) -> bool:
    """Whether an input of a graph may be `None`."""
    return bool(getattr(producer(tensor)[0], "optional", False))


def pass_inputs_through(model: keras.Layer) -> None:
    """Have `model.call` get its inputs as the caller gave them, as a functional model's does."""
    model._convert_input_args = False
    model._allow_non_tensor_positional_args = True


def call_arguments(model: keras.Model, training: Any = False, mask: Any = None) -> dict[str, Any]:
    """Those of `training` and `mask` that the model's `call` takes."""
    options = {"training": bool(training)} if takes_training(model) else {}
    has_mask = any(entry is not None for entry in keras.tree.flatten(mask))
    if has_mask and "mask" in origins.parameters(type(model).call):
        options["mask"] = mask
    return options


def hidden_logits(probabilities: Any) -> Any:
    """The logits that Keras keeps behind the result of a softmax or a sigmoid, or `None`."""
    return getattr(probabilities, "_keras_logits", None)


def set_hidden_logits(probabilities: Any, logits: Any) -> None:
    probabilities._keras_logits = logits


def graph_calls(
    model: keras.Model,
) -> Iterator[tuple[Any, tuple[Any, ...], dict[str, Any], list[Any]]]:
    """Each operation of a graph in running order, with its symbolic arguments and outputs."""
    by_depth = graph_of(model)._nodes_by_depth
    for depth in sorted(by_depth, reverse=True):
        for node in by_depth[depth]:
            if node.operation and not node.is_input:
                yield node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


def is_transparent(layer: Any) -> bool:
    """Whether calling `layer` for inference does no more than make its `graph_calls`."""
    return (
        isinstance(layer, keras.Model)
        and graph_of(layer) is not None
        and origins.is_stock(type(layer).call)
        and origins.is_library(type(layer).__call__)
        and layer.activity_regularizer is None
        # Releases of Keras differ on whether a recorded `training=True` holds at inference.
        and not any(options.get("training") for _, _, options, _ in graph_calls(layer))
    )


def standardize_inputs(model: keras.Model, inputs: Any, mask: Any) -> list[Any]:
    """Check and convert `inputs` as a call of a transparent model does, and flatten them."""
    masks = keras.tree.flatten(mask)
    if all(one is None for one in masks):
        masks = [mask_of(one) for one in keras.tree.flatten(inputs)]
    if model._convert_input_args:
        convert = model.dtype_policy.convert_input
        inputs = keras.tree.map_structure(
            lambda one: convert(one, model.autocast, model.input_dtype), inputs
        )
    model._assert_input_compatibility(inputs)
    flat: list[Any] = graph_of(model)._standardize_inputs(inputs)
    for tensor, own in zip(flat, masks, strict=False):
        with_mask(tensor, own)
    return flat


def input_settings(model: keras.Model) -> str:
    """The same text for two models whose `standardize_inputs` does the same."""
    graph = graph_of(model)
    inputs = keras.tree.map_structure(
        lambda one: repr(
            (
                one.shape,
                one.dtype,
                one.sparse,
                is_optional(one),
                graph.inputs[1:] and one.name,
            )
        ),
        graph.input,
    )
    return repr((inputs, model._convert_input_args and (model.autocast, model.input_dtype)))


def takes_training(operation: Any) -> bool:
    is_layer = isinstance(operation, keras.Layer)
    return is_layer and "training" in origins.parameters(type(operation).call)


def uncast(variable: keras.Variable) -> Any:
    """Its value, which mixed precision would otherwise round as it is read."""
    with keras.src.backend.common.AutocastScope(None):
        return variable.value


def mask_of(tensor: Any) -> Any:
    return None if tensor is None else keras.src.backend.common.masking.get_keras_mask(tensor)


def with_mask(tensor: Any, mask: Any) -> Any:
    if mask is not None:
        keras.src.backend.common.masking.set_keras_mask(tensor, mask)
    return tensor


def stateless_scope(
    layers_: Sequence[keras.Layer], values: dict[int, Any], more: Sequence[keras.Variable] = ()
) -> keras.StatelessScope:
    """A scope that nothing traced can leak from, in which some variables have other `values`."""
    # It hides the scope around it, in which JAX keeps every variable.
    variables = {id(one): one for layer in layers_ for one in layer.variables}
    variables.update({id(one): one for one in more})
    scope = keras.StatelessScope()  # Its constructor would round the values, as autocast does.
    for key, variable in variables.items():
        scope.add_update((variable, values[key] if key in values else uncast(variable)))
    return scope
