"""What a compiled model and its optimizer keep private, and their steps on each backend."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_snapshot.compat import distribution, layer_utils, origins
from keras_snapshot.compat.private import patched

_IS_JAX: bool = keras.backend.backend() == "jax"


def own_metrics(model: keras.Model) -> list[keras.Metric]:
    """The metrics that are attributes of `model`, and were not given to `compile`."""
    return list(model._metrics)


def collected_losses(model: keras.Model) -> list[Any]:
    """The penalties that a stateless call has already gathered for the loss, if any."""
    return list(model._losses_override)


def total_penalty(model: keras.Model) -> Any:
    """What `compute_loss` adds for regularizers, which on several replicas is a share of them."""
    return _as_added(model.losses)


def weight_penalty(model: keras.Model) -> Any:
    """The part of `total_penalty` that the regularizers of weights give, whatever the data."""
    regularized = (one for one in model.trainable_weights if one.regularizer is not None)
    return _as_added([one.regularizer(one.value) for one in regularized])


def _as_added(penalties: list[Any]) -> Any:
    total = sum(keras.ops.sum(keras.ops.cast(one, keras.config.floatx())) for one in penalties)
    return total / distribution.replicas_in_process()


def compute_loss(
    model: keras.Model, x: Any, y: Any, y_pred: Any, weights: Any, training: Any
) -> Any:
    """Call `model.compute_loss`, which may not take `training`."""
    takes_it = "training" in origins.parameters(type(model).compute_loss)
    return model.compute_loss(x, y, y_pred, weights, **({"training": training} if takes_it else {}))


def compiled_as(model: keras.Model, other: keras.Model) -> Any:
    """A scope in which `model` computes with the loss and the metrics of `other`."""
    names = ("compiled", "loss", "_compile_loss", "_compile_metrics", "_loss_tracker")
    return patched(model, **{name: getattr(other, name, None) for name in names})


def with_loss(model: keras.Model, loss: Any) -> Any:
    """A scope in which the stock `compute_loss` gives `loss(y, y_pred)`, or 0, and no penalty."""
    compiled = loss and (lambda y, y_pred, _: keras.ops.mean(loss(y, y_pred)))
    return patched(model, _compile_loss=compiled, _losses_override=[keras.ops.zeros(())])


def with_penalties(model: keras.Model, penalties: list[Any]) -> Any:
    """A scope in which these are `model.losses`."""
    return patched(model, _losses_override=penalties)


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
        for inner in (layer for model in models for layer in layer_utils.all_layers(model)):
            if isinstance(inner, keras.Model) and inner.compiled:
                stack.enter_context(patched(inner, **_as_uncompiled(inner)))
        yield


def uncompile(model: keras.Model) -> None:
    """For good. A KerasHub task compiles itself, and would look for an optimizer in its file."""
    if model.compiled:
        vars(model).update(_as_uncompiled(model))


def _as_uncompiled(model: keras.Model) -> dict[str, Any]:
    names = ["loss", "_compile_loss", "_compile_metrics", "_loss_tracker"]
    names += [name for name, one in vars(model).items() if isinstance(one, keras.Optimizer)]
    return {"compiled": False, **dict.fromkeys(names)}


def batch_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """The count that Keras calls a schedule with: batches, also under accumulation."""
    return optimizer._iterations


def optimized_weights(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The weights that `optimizer` was built for, in the order of its lists of state."""
    return list(optimizer._trainable_variables)


def moving_averages(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._model_variables_moving_average) if optimizer.use_ema else []


def rate_source(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function that gives an optimizer its learning rate."""
    return optimizer._learning_rate


def set_rate_source(optimizer: keras.Optimizer, source: Any) -> None:
    """Replace `rate_source`. Unlike the public setter, this leaves `optimizer.variables` alone."""
    vars(optimizer)["_learning_rate"] = source


def data_adapter(
    x: Any, y: Any, sample_weight: Any, batch_size: Any, steps: Any, shuffle: bool = False
) -> Any:
    """What `evaluate` reads its data through."""
    from keras.src.trainers.data_adapters import get_data_adapter

    return get_data_adapter(x, y, sample_weight, batch_size, steps, shuffle)


def run_step(model: keras.Model, name: str, data: Any, method: Any = None) -> Any:
    """Call the step `name`, or `method` in its place, and keep what it changes."""
    step = functools.partial(method, model) if method else getattr(model, name)
    if not _IS_JAX:
        return step(data)
    groups = _state_groups(model, name)
    state = tuple(list(map(layer_utils.uncast, group)) for group in groups)
    result, state = step(state, data)
    for group, values in zip(groups[1:], [state] if len(groups) == 2 else state[1:], strict=True):
        for variable, value in zip(group, values, strict=True):
            variable.assign(value)
    return result


def as_step(model: keras.Model, name: str, function: Callable[[Any], Any], *arguments: Any) -> Any:
    """What the step `name` returns for its `arguments`, if it gives `function(data)`."""
    if not _IS_JAX:
        return function(*arguments)
    (state, data), groups = arguments, _state_groups(model, name)
    pairs = [pair for own in zip(groups, state, strict=True) for pair in zip(*own, strict=True)]
    with keras.StatelessScope(pairs) as scope:
        result = function(data)
    state = tuple(list(map(scope.get_current_value, group)) for group in groups)
    return result, state[1] if len(groups) == 2 else state


def with_variables(
    variables: list[keras.Variable], function: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[[], None]]:
    """Let `function` use `variables` inside another model's step, where JAX would hide them.

    Returns:
        The function to call in there, and one that takes its changes out afterwards.
    """
    values = list(map(layer_utils.uncast, variables)) if _IS_JAX else []

    def hand_over() -> None:
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)

    def inside(*args: Any, **kwargs: Any) -> Any:
        hand_over()
        result = function(*args, **kwargs)
        values[:] = map(layer_utils.uncast, variables[: len(values)])
        return result

    return inside, hand_over


def _state_groups(model: keras.Model, name: str) -> list[list[keras.Variable]]:
    groups = [model.trainable_variables, model.non_trainable_variables]
    return groups if name == "predict_step" else [*groups, model.metrics_variables]


def watching_saves(model: keras.Model, task: Callable[[], None]) -> Any:
    """A scope in which `task` runs whenever `model` is about to be saved."""

    def watched(method: Callable[..., Any], suffixes: tuple[str, ...] = ("",)) -> Any:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if str([*args, *kwargs.values(), ""][0]).endswith(suffixes):
                with contextlib.suppress(Exception):  # The user's save must go through.
                    task()
            return method(*args, **kwargs)

        return wrapper

    # What Keras's files, Orbax, PyTorch and `tf.train.Checkpoint` call on a model to save it.
    names = ("save_own_variables", "get_state_tree", "state_dict", "_trackable_children")
    hooks = {name: watched(getattr(model, name)) for name in names if hasattr(model, name)}
    return patched(model, **hooks, save=watched(model.save, (".h5", ".hdf5")))


def synced(model: keras.Model) -> keras.Model:
    """`model` with its variables up to date. In a `fit` on JAX, only a callback has those."""
    callback = keras.callbacks.Callback()
    callback.set_model(model)
    return callback.model


def trial_loss(model: keras.Model, y: Any, y_pred: Any) -> Any:
    """The loss of one output as `fit` works it out, from objects that are not the model's."""
    return type(model._compile_loss)(model.loss)(y, y_pred)
