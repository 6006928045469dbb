"""The private names of Keras objects that the package relies on, for want of public ones."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras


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


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The weights of `layer` that belong to no layer inside it, in the order that Keras saves."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def own_attributes(instance: Any) -> dict[str, Any]:
    """The attributes of a layer or an optimizer, less the backends' bookkeeping."""
    # PyTorch keeps the attributes that are layers apart.
    attributes = {**vars(instance), **vars(instance).get("_modules", {})}
    bookkeeping = ("_self_", "_torch_params", "_jax_state", "_compile", "make_train_function")
    return {name: value for name, value in attributes.items() if not name.startswith(bookkeeping)}


def mark_built_like(copy: keras.Layer, layer: keras.Layer) -> None:
    """Give `copy` the shapes that `layer` was built for, without which it reloads empty."""
    copy.built = layer.built
    vars(copy)["_build_shapes_dict"] = layer._build_shapes_dict


def producer(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor], int]:
    """The operation that made a symbolic tensor, its inputs, and which of its outputs this is."""
    operation, node, index = tensor._keras_history
    return operation, operation._inbound_nodes[node].input_tensors, index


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


def loss_arguments(loss: keras.Loss) -> dict[str, Any]:
    """The options of a built-in loss, which `get_config` may be overridden to hide or refuse."""
    return dict(getattr(loss, "_fn_kwargs", {}))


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
