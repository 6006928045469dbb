"""Arithmetic on single numbers inside a training step.

They are tensors wherever the step may be compiled. Eager PyTorch would dispatch each operation on
its own, at a cost that a small model notices, so there they are Python floats.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_snapshot.compat import backend

DTYPE = "float32"
_TORCH: bool = keras.backend.backend() == "torch"


def _on_host() -> bool:
    return _TORCH and not backend.torch_is_compiling()


def _as_it_is_now(value: Any) -> Any:
    # PyTorch would give a view of a variable, which the next assignment changes.
    tensor = ops.cast(value, DTYPE)
    return tensor.clone() if _TORCH else tensor


def _traceable(value: Any) -> Any:
    # Keras's own conversion of 0.0 ends the graph of `torch.compile`.
    return sys.modules["torch"].tensor(value) if _TORCH and isinstance(value, float) else value


def _either(on_floats: Callable[..., Any], on_tensors: Callable[..., Any]) -> Callable[..., Any]:
    def function(*numbers: Any) -> Any:
        return on_floats(*numbers) if _on_host() else on_tensors(*map(_traceable, numbers))

    return function


where = _either(lambda condition, yes, no: yes if condition else no, ops.where)
minimum = _either(min, ops.minimum)
maximum = _either(max, ops.maximum)
sqrt = _either(math.sqrt, ops.sqrt)
is_finite = _either(math.isfinite, ops.isfinite)
divide_no_nan = _either(lambda a, b: a / b if b else 0.0, ops.divide_no_nan)
number = _either(
    lambda value: float(value.numpy() if isinstance(value, keras.Variable) else value),
    _as_it_is_now,
)


def unpack(vector: Any) -> list[Any]:
    """The entries of a tensor or a variable that has one axis."""
    vector = vector.value if isinstance(vector, keras.Variable) else vector
    return list(vector.tolist() if _on_host() else ops.unstack(_as_it_is_now(vector)))


def pack(numbers: Sequence[Any]) -> Any:
    """Undo `unpack`."""
    if _on_host():
        torch = sys.modules["torch"]  # Keras is slow to convert a list.
        return ops.convert_to_tensor(torch.tensor(numbers, dtype=torch.float32))
    return ops.stack([ops.convert_to_tensor(_traceable(entry), DTYPE) for entry in numbers])


def store(variable: keras.Variable, numbers: Sequence[Any], only_if: Any = True) -> None:
    """Assign `numbers` to a variable that has one axis."""
    if not isinstance(only_if, bool):
        variable.assign(ops.where(only_if, pack(numbers), variable.value))
    elif only_if:
        variable.assign(pack(numbers))
