"""`predict_step` and `test_step`, which on JAX take and give the variables' values as well."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_snapshot.ground import graphs

_IS_JAX: bool = keras.backend.backend() == "jax"


def run(model: keras.Model, name: str, data: Any, method: Any = None) -> Any:
    """Call the step `name`, or `method` in its place, and keep what it changes."""
    step = functools.partial(method, model) if method else getattr(model, name)
    if not _IS_JAX:
        return step(data)
    groups = _groups(model, name)
    state = tuple(list(map(graphs.uncast, group)) for group in groups)
    result, state = step(state, data)
    for group, values in zip(groups[1:], [state] if len(groups) == 2 else state[1:], strict=True):
        for variable, value in zip(group, values, strict=True):
            variable.assign(value)
    return result


def answer(model: keras.Model, name: str, function: Callable[[Any], Any], *arguments: Any) -> Any:
    """What the step `name` returns for its `arguments`, if it gives `function(data)`."""
    if not _IS_JAX:
        return function(*arguments)
    (state, data), groups = arguments, _groups(model, name)
    pairs = [pair for own in zip(groups, state, strict=True) for pair in zip(*own, strict=True)]
    with keras.StatelessScope(pairs) as scope:
        result = function(data)
    state = tuple(list(map(scope.get_current_value, group)) for group in groups)
    return result, state[1] if len(groups) == 2 else state


def lending(
    variables: list[keras.Variable], function: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[[], None]]:
    """Let `function` use `variables` inside another model's step, where JAX would hide them.

    Returns:
        The function to call in there, and one that takes its changes out afterwards.
    """
    values = list(map(graphs.uncast, variables)) if _IS_JAX else []

    def hand_over() -> None:
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)

    def inside(*args: Any, **kwargs: Any) -> Any:
        hand_over()
        result = function(*args, **kwargs)
        values[:] = map(graphs.uncast, variables[: len(values)])
        return result

    return inside, hand_over


def _groups(model: keras.Model, name: str) -> list[list[keras.Variable]]:
    groups = [model.trainable_variables, model.non_trainable_variables]
    return groups if name == "predict_step" else [*groups, model.metrics_variables]
