"""Trying a model or a loss on made-up data, without touching what is under way."""

import concurrent.futures
import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import numpy as np

T = TypeVar("T")


def apart(task: Callable[[], T]) -> T:
    """Run `task` eagerly and quietly, outside any trace, strategy or scope of the caller's."""
    # All of those belong to a thread, as do Keras's counts of names.
    with (
        random_state_kept(),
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
