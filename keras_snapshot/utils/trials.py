"""Trying a model or a loss on made-up data, without touching what is under way."""

import concurrent.futures
import contextlib
import math
import random
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import backend, layer_utils, origins
from keras_snapshot.utils import input_specs
from keras_snapshot.utils.input_specs import ANY_LENGTH, Input

_TRIED_VALUES = 256

_known: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def run_isolated[T](task: Callable[[], T], *called: Any) -> T:
    """Run `task` eagerly and quietly, outside any trace, strategy or scope of the caller's.

    `called` are the layers of the user's that it calls.
    """
    # All of those belong to a thread, as do Keras's counts of names.
    with (
        random_state_kept(),
        backend.torch_state_kept(called),
        warnings.catch_warnings(action="ignore"),
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        return pool.submit(task).result()


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Keras's initializers take their seeds from Python, so a draw would change a seeded run."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


def steady_result(function: Callable[[], Any], values: Any = ()) -> list[Any] | None:
    """The arrays that `function` gives, or `None` if they differ between calls.

    No variable changes. `values` are pairs of a variable and what it should read as.
    """
    with keras.StatelessScope(values):
        first, second = arrays(function()), arrays(function())
    return first if are_close(first, second) else None


def arrays(nest: Any) -> list[Any]:
    leaves = keras.tree.flatten(nest)
    return [np.asarray(keras.ops.convert_to_numpy(one)) for one in leaves if one is not None]


def are_close(expected: list[Any], found: list[Any], tolerance: float = 1e-4) -> bool:
    """Whether two lists of arrays are the same, but for rounding."""

    def is_close(one: Any, other: Any) -> bool:
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if "float" not in one.dtype.name:
            return np.array_equal(one, other)
        share = max(tolerance, 0.02) if one.itemsize < 4 else tolerance
        one, other = one.astype(float), other.astype(float)
        size = abs(one[np.isfinite(one)]).max(initial=0)
        return np.allclose(one, other, rtol=0, atol=share * size, equal_nan=True)

    return len(expected) == len(found) and all(map(is_close, expected, found))


def is_random(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Call `operation` twice, if it may be. Its arguments are symbolic, or a signature's inputs."""
    if operation not in _known:
        may_be = may_be_random(operation)
        _known[operation] = may_be and run_isolated(
            lambda: _varies(operation, args, kwargs), operation
        )
    return _known[operation]


def may_be_random(operation: Any) -> bool:
    """Whether it has code of the user's, or a graph that tells a layer to train."""
    is_layer = isinstance(operation, keras.Layer)
    return any(map(_may_draw, layer_utils.all_layers(operation) if is_layer else [operation]))


def _may_draw(part: Any) -> bool:
    if isinstance(part, keras.layers.Lambda) or not origins.is_library(type(part)):
        return True
    return layer_utils.graph_of(part) is not None and not layer_utils.is_transparent(part)


def _varies(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    def is_symbolic(leaf: Any) -> bool:
        return isinstance(leaf, keras.KerasTensor | Input)

    def made_up(leaf: Any) -> Any:
        return input_specs.example(leaf, rows) if is_symbolic(leaf) else leaf

    def result() -> Any:  # With the seeds, since a rare draw may well give the same twice.
        seeds = [one for one in variables if one.name == "seed_generator_state"]
        return operation(*args, **kwargs), [seed.value for seed in seeds]

    try:
        shapes = [leaf.shape[1:] for leaf in keras.tree.flatten(args) if is_symbolic(leaf)]
        width = max(
            (math.prod(side or ANY_LENGTH for side in shape) for shape in shapes),
            default=1,
        )
        rows, variables = max(2, _TRIED_VALUES // width), getattr(operation, "variables", [])
        args, kwargs = keras.tree.map_structure(made_up, (args, kwargs))
        kwargs = {**kwargs, "training": False} if layer_utils.takes_training(operation) else kwargs
        # Made up too, since on JAX the true ones are out of reach while a step is traced.
        values = [(one, _value_for(one)) for one in variables]
        return steady_result(result, values) is None
    except Exception:  # It needs real data.
        return False


def _value_for(variable: keras.Variable) -> Any:
    if len(variable.shape) < 2 or not keras.backend.is_float_dtype(variable.dtype):
        return np.ones(variable.shape, "int8")
    values = np.random.default_rng(0).standard_normal(variable.shape, np.float32)
    return values / math.sqrt(max(math.prod(variable.shape[:-1]), 1))
