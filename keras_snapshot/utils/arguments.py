"""Checks of users' arguments, and the whole-number arithmetic that they need."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

MAX_SNAPSHOTS = 10_000
MAX_STEP = 2**31 - 1  # Keras counts steps in 32 bits.


def whole_number(name: str, value: Any, minimum: int = 1, maximum: int = MAX_STEP) -> int:
    """Return `value` as an int. A whole float, such as `np.ceil(n / 32)`, counts as one."""
    if not (_is_finite_number(value) and value == int(value) and minimum <= value <= maximum):
        raise ValueError(
            f"`{name}` must be a whole number from {minimum} to {maximum:,}. Received: {value!r}."
        )
    return int(value)


def non_negative(name: str, value: Any) -> float:
    """Return `value` as a finite float of zero or more."""
    if not (_is_finite_number(value) and value >= 0):
        raise ValueError(f"`{name}` must be a finite number, zero or more. Received: {value!r}.")
    return float(value)


def is_sequence(value: Any) -> bool:
    """Whether `value` holds several values, as a list, a range or an array does."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | dict)


def sequence(name: str, values: Any) -> list[Any]:
    """Return `values`, which hold one entry for each snapshot, as a list."""
    if not is_sequence(values):
        raise ValueError(f"`{name}` must be a list. Received: {values!r}.")
    entries = list(values)
    if not 1 <= len(entries) <= MAX_SNAPSHOTS:
        raise ValueError(
            f"`{name}` must have from 1 to {MAX_SNAPSHOTS:,} entries. Received {len(entries):,}."
        )
    return entries


def refuse_keras_2(name: str, value: Any) -> None:
    """Name the cause, if `value` is an object of Keras 2."""
    packages = ("tf_keras.", "tensorflow.python.keras.")
    if any(parent.__module__.startswith(packages) for parent in type(value).__mro__):
        raise ValueError(
            f"keras_snapshot needs Keras 3, and `{name}` comes from Keras 2 (tf_keras). Build it "
            "with `import keras`. TF_USE_LEGACY_KERAS=1 makes `tf.keras` Keras 2."
        )


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
