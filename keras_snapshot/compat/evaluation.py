"""Evaluating other weights inside a running `fit`, on its validation data, and changing nothing."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import distribution
from keras_snapshot.compat.private import patched

_BACKEND: str = keras.backend.backend()


def watching_validation(
    model: keras.Model, are_stacked: bool, record: Callable[[Any], None]
) -> contextlib.AbstractContextManager[None]:
    """A scope in which `record` gets each batch that `evaluate` reads, whole and on the host.

    A pass of our own would use up a generator and move a seeded shuffle on.

    Args:
        are_stacked: Whether the batches of an execution come as one item.
    """
    function = model.test_function

    def recorded(item: Any) -> Any:
        whole = keras.tree.map_structure(on_host, distribution.whole_batch(model, item))
        if not are_stacked:
            record(whole)
        elif isinstance(item, list):  # The data's last batches, which differ in size.
            list(map(record, whole))
        else:
            for index in range(len(keras.tree.flatten(whole)[0])):
                record(rows_of(whole, index))
        return item

    def watched(*arguments: Any) -> Any:
        *state, batches = arguments
        if _BACKEND == "jax":
            return function(*state, map(recorded, batches))
        if not (items := list(map(recorded, itertools.islice(batches, model.steps_per_execution)))):
            raise StopIteration
        return function(items)

    return patched(model, test_function=watched)


def on_host(value: Any) -> Any:
    """A dense tensor as an array of its own. Anything else stays as it is."""
    is_dense = isinstance(value, np.ndarray | keras.Variable) or (
        keras.ops.is_tensor(value) and hasattr(value, "__array__")
    )
    if not is_dense or hasattr(value, "row_splits"):
        return value
    array = np.asarray(keras.ops.convert_to_numpy(value))
    return array if array.flags.owndata and array is not value else array.copy()


def rows_of(nest: Any, rows: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: None if leaf is None else leaf[rows], nest)


def as_tensors(nest: Any) -> Any:
    """`nest` as a compiled function takes it. JAX moves arrays faster by itself."""
    if _BACKEND == "jax":
        return nest
    return keras.tree.map_structure(
        lambda one: keras.ops.convert_to_tensor(one) if isinstance(one, np.ndarray) else one, nest
    )


def compiled(function: Callable[..., Any], model: keras.Model, may_fuse: bool) -> Any:
    """`function` of tensors, run as the model's own steps are. TensorFlow `may_fuse` it by XLA."""
    library = sys.modules[_BACKEND]
    if _BACKEND == "torch":
        return library.no_grad()(function)
    if model.run_eagerly or (_BACKEND == "jax" and not model.jit_compile):
        return function
    if _BACKEND == "jax":
        return library.jit(function)
    options = {"jit_compile": may_fuse and model.jit_compile, "reduce_retracing": True}
    return library.function(function, autograph=False, **options)


@contextlib.contextmanager
def holding(variables: Sequence[keras.Variable], values: Sequence[Any]) -> Iterator[Any]:
    """A stateless scope in which `variables` have these values, and which collects penalties."""
    scope = keras.StatelessScope(zip(variables, values, strict=True), collect_losses=True)
    with contextlib.ExitStack() as stack:
        # A wrapped PyTorch module reads its parameters, whatever the scope says.
        for variable in variables if _BACKEND == "torch" else ():
            parameter = variable.value
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = scope.get_current_value(variable).data
        yield stack.enter_context(scope)


@contextlib.contextmanager
def data_seeds_kept() -> Iterator[None]:
    """A scope in which data may be shuffled, and a seeded run's own order stays as it is."""
    with contextlib.ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
