"""Whether an operation draws random numbers in inference, as dropout that stays on does."""

import math
import weakref
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import graphs, internals, origins, signature, trials

_TRIED_VALUES = 256

_known: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def is_random(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Call `operation` twice, if it may be. Its arguments are symbolic, or a signature's inputs."""
    if operation not in _known:
        may_be = may_be_random(operation)
        _known[operation] = may_be and trials.apart(lambda: _varies(operation, args, kwargs))
    return _known[operation]


def may_be_random(operation: Any) -> bool:
    """Whether it has code of the user's, or a graph that tells a layer to train."""
    is_layer = isinstance(operation, keras.Layer)
    return any(map(_may_draw, internals.all_layers(operation) if is_layer else [operation]))


def _may_draw(part: Any) -> bool:
    if isinstance(part, keras.layers.Lambda) or not origins.is_library(type(part)):
        return True
    return internals.graph_of(part) is not None and not graphs.is_transparent(part)


def _varies(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    def is_symbolic(leaf: Any) -> bool:
        return isinstance(leaf, keras.KerasTensor | signature.Input)

    def made_up(leaf: Any) -> Any:
        return signature.example(leaf, rows) if is_symbolic(leaf) else leaf

    def result() -> Any:  # With the seeds, since a rare draw may well give the same twice.
        seeds = [one for one in variables if one.name == "seed_generator_state"]
        return operation(*args, **kwargs), [seed.value for seed in seeds]

    try:
        shapes = [leaf.shape[1:] for leaf in keras.tree.flatten(args) if is_symbolic(leaf)]
        width = max(
            (math.prod(side or signature.ANY_LENGTH for side in shape) for shape in shapes),
            default=1,
        )
        rows, variables = max(2, _TRIED_VALUES // width), getattr(operation, "variables", [])
        args, kwargs = keras.tree.map_structure(made_up, (args, kwargs))
        kwargs = {**kwargs, "training": False} if graphs.takes_training(operation) else kwargs
        # Made up too, since on JAX the true ones are out of reach while a step is traced.
        values = [(one, _value_for(one)) for one in variables]
        return trials.steady_result(result, values) is None
    except Exception:  # It needs real data.
        return False


def _value_for(variable: keras.Variable) -> Any:
    if len(variable.shape) < 2 or not keras.backend.is_float_dtype(variable.dtype):
        return np.ones(variable.shape, "int8")
    values = np.random.default_rng(0).standard_normal(variable.shape, np.float32)
    return values / math.sqrt(max(math.prod(variable.shape[:-1]), 1))
