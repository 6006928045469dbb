"""The private names of Keras objects that the package relies on, for want of public ones."""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import keras

from keras_snapshot.ground import origins

# What Keras's files, Orbax, PyTorch and `tf.train.Checkpoint` call on a model to save it.
SAVERS = ("save_own_variables", "get_state_tree", "state_dict", "_trackable_children")


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and each layer inside it, at any depth, without input placeholders."""
    layers = layer._flatten_layers()
    # A Sequential model keeps a functional twin of itself, which holds nothing more.
    twins = {id(getattr(inner, "_functional", None)) for inner in layers}
    return [
        inner
        for inner in layers
        if id(inner) not in twins and not isinstance(inner, keras.layers.InputLayer)
    ]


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


def unmerged_weight(layer: keras.Layer, name: str) -> keras.Variable:
    """The kernel or the embeddings of a layer, without what LoRA adds."""
    return getattr(layer, f"_{name}")


def dequantized(layer: keras.Layer) -> Any:
    """The real kernel that a layer's integers stand for, or `None` if this Keras cannot say."""
    weight = getattr(layer, "_quantized_weight", lambda: None)()
    return weight and weight.dequantize("float32")


def own_metrics(model: keras.Model) -> list[keras.Metric]:
    """The metrics that are attributes of `model`, and were not given to `compile`."""
    return list(model._metrics)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The weights of `layer` that belong to no layer inside it, in the order that Keras saves."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def own_attributes(instance: Any) -> dict[str, Any]:
    """The attributes of a layer or an optimizer, less the backends' bookkeeping."""
    # PyTorch keeps the attributes that are layers apart.
    attributes = {**vars(instance), **vars(instance).get("_modules", {})}
    bookkeeping = ("_self_", "_torch_params", "_jax_state", "_compile", "make_train_function")
    return {name: value for name, value in attributes.items() if not name.startswith(bookkeeping)}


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
    options = {"training": bool(training)} if model._call_has_training_arg else {}
    if model._call_has_mask_arg and any(entry is not None for entry in keras.tree.flatten(mask)):
        options["mask"] = mask
    return options


def collected_losses(model: keras.Model) -> list[Any]:
    """The penalties that a stateless call has already gathered for the loss, if any."""
    return list(model._losses_override)


def total_penalty(model: keras.Model) -> Any:
    """What `compute_loss` adds for regularizers, which on several replicas is a share of them."""
    return sum(keras.ops.sum(model._aggregate_additional_loss(one)) for one in model.losses)


def hidden_logits(probabilities: Any) -> Any:
    """The logits that Keras keeps behind the result of a softmax or a sigmoid, or `None`."""
    return getattr(probabilities, "_keras_logits", None)


def set_hidden_logits(probabilities: Any, logits: Any) -> None:
    probabilities._keras_logits = logits


def compute_loss(
    model: keras.Model, x: Any, y: Any, y_pred: Any, weights: Any, training: Any
) -> Any:
    """Call `model.compute_loss`, which may not take `training`."""
    return model._compute_loss(x, y, y_pred, weights, training)


def compiled_as(model: keras.Model, other: keras.Model) -> Any:
    """A scope in which `model` computes with the loss and the metrics of `other`."""
    names = ("compiled", "loss", "_compile_loss", "_compile_metrics", "_loss_tracker")
    return shadowed(model, **{name: getattr(other, name, None) for name in names})


def with_loss(model: keras.Model, loss: Any) -> Any:
    """A scope in which the stock `compute_loss` gives `loss(y, y_pred)`, or 0, and no penalty."""
    compiled = loss and (lambda y, y_pred, _: keras.ops.mean(loss(y, y_pred)))
    return shadowed(model, _compile_loss=compiled, _losses_override=[keras.ops.zeros(())])


def with_penalties(model: keras.Model, penalties: list[Any]) -> Any:
    """A scope in which these are `model.losses`."""
    return shadowed(model, _losses_override=penalties)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The objects that were passed to `compile`; empty if it was not called."""
    if not model.compiled:
        return {}
    arguments = dict(model._compile_config.config)
    # Keras keeps what "auto" came to on this machine. Only a refusal holds on the next one too.
    refused = not arguments["jit_compile"] and model._resolve_auto_jit_compile()
    return {**arguments, "jit_compile": False if refused else "auto"}


@contextlib.contextmanager
def uncompiled(*models: keras.Model) -> Iterator[None]:
    """Hide what `compile` added to `models`, so that a save holds no optimizer or metric state."""
    with contextlib.ExitStack() as stack:
        for inner in (layer for model in models for layer in all_layers(model)):
            if isinstance(inner, keras.Model) and inner.compiled:
                state = vars(inner)
                names = ["loss", "_compile_loss", "_compile_metrics", "_loss_tracker"]
                names += [name for name in state if isinstance(state[name], keras.Optimizer)]
                stack.enter_context(shadowed(inner, compiled=False, **dict.fromkeys(names)))
        yield


@contextlib.contextmanager
def shadowed(instance: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on one instance for a while, unseen by Keras's tracking."""
    state = vars(instance)
    before = {name: state[name] for name in attributes if name in state}
    state.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            state.pop(name, None)
        state.update(before)


def batch_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """The count that Keras calls a schedule with: batches, also under accumulation."""
    return optimizer._iterations


def optimized_weights(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The weights that `optimizer` was built for, in the order of its lists of state."""
    return list(optimizer._trainable_variables)


def moving_averages(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(getattr(optimizer, "_model_variables_moving_average", []))


def rate_source(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function that gives an optimizer its learning rate."""
    return optimizer._learning_rate


def set_rate_source(optimizer: keras.Optimizer, source: Any) -> None:
    """Replace `rate_source`. Unlike the public setter, this leaves `optimizer.variables` alone."""
    vars(optimizer)["_learning_rate"] = source


def held_locally(variable: keras.Variable, value: Any) -> contextlib.AbstractContextManager[None]:
    """Have a distributed variable read as `value` for a while, with no other process involved."""
    return shadowed(variable, _value=value, _layout=None)


def data_adapter(
    x: Any, y: Any, sample_weight: Any, batch_size: Any, steps: Any, shuffle: bool = False
) -> Any:
    """What `evaluate` reads its data through."""
    from keras.src.trainers.data_adapters import get_data_adapter

    return get_data_adapter(x, y, sample_weight, batch_size, steps, shuffle)
