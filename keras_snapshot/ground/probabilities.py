"""Class probabilities on plain arrays. Classes are the last axis, and members the first."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from keras_snapshot.ground.output_kinds import Output

Array: TypeAlias = NDArray[Any]

_LEAST = 1e-300
# What a probability of exactly 0 or 1 may have been rounded from: its distance from that end.
_ROUNDED_AWAY = {
    "float16": (2.0**-25, 2.0**-12),
    "bfloat16": (1e-37, 2.0**-9),
    "float32": (1e-37, 2.0**-25),
    "float64": (_LEAST, 2.0**-54),
}


def has_classes(output: Output) -> bool:
    return output.kind not in (None, "values")


def is_sigmoid(output: Output) -> bool:
    return output.kind in ("sigmoid", "sigmoid_logits")


def is_logits(output: Output) -> bool:
    return output.kind in ("softmax_logits", "sigmoid_logits")


def floors(dtype: str) -> tuple[float, float]:
    """The least that `p` and `1 - p` count as, so that their logarithms are finite."""
    return _ROUNDED_AWAY[dtype]


def of_members(values: Array, output: Output) -> Array:
    """The probabilities, none of them 0, in the members' `values` of an output that has classes.

    Each sigmoid becomes two classes: no and yes.
    """
    near_zero, near_one = floors(values.dtype.name)
    if not is_sigmoid(output):
        values = np.moveaxis(values, output.axis + (output.axis >= 0), -1)
    wide = values.astype(np.float64, order="C")
    if is_logits(output):
        logits = np.stack([-wide.clip(0), wide.clip(max=0)], -1) if is_sigmoid(output) else wide
        return softmax(logits)
    if is_sigmoid(output):
        return np.stack([np.maximum(1 - wide, near_one), np.maximum(wide, near_zero)], axis=-1)
    return np.maximum(wide, near_zero, out=wide)


def softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):  # Whoever reads the result reports what is not finite.
        powers: Array = np.exp(logits - logits.max(axis=-1, keepdims=True))
    powers /= powers.sum(axis=-1, keepdims=True)
    return np.maximum(powers, _LEAST, out=powers)


def pooled(values: Array, shares: Sequence[float] | Array, temperature: float = 1.0) -> Array:
    """What an ensemble makes of its members' probabilities, or of their real values."""
    mean: Array = np.einsum("m,m...->...", shares, values)
    return mean if temperature == 1 else softmax(np.log(mean) / temperature)
