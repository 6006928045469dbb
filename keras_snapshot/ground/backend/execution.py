"""How the backend is running the code, and running it on some of a batch's rows."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.ground import trials
from keras_snapshot.ground.arguments import ceil_divide

_BACKEND: str = keras.backend.backend()
_ROWS_OF_UNKNOWN_BATCH = 8
_VECTORIZED_EVERYWHERE = re.compile(
    "(Einsum)?Dense|Embedding|(Batch|Layer)Normalization|Activation|ReLU|Softmax|Dropout|Identity"
    "|Flatten|Reshape|Rescaling|Add|Multiply|Concatenate|(Global)?(Max|Average)Pooling[12]D"
)

Take = Callable[[Any], Any]


@functools.cache
def on_accelerator() -> bool:
    library = sys.modules[_BACKEND]
    if _BACKEND == "jax":
        return bool(library.default_backend() != "cpu")
    if _BACKEND == "tensorflow":
        return any(one.device_type != "CPU" for one in library.config.list_logical_devices())
    # Apart, since Keras works out shapes on the device "meta".
    return _BACKEND == "torch" and bool(trials.apart(lambda: ops.zeros(()).device.type != "cpu"))


def is_traced(tensors: Any) -> bool:
    """Whether the code is being recorded for a compiler, and `tensors` have no values."""
    if _BACKEND == "tensorflow":
        return not sys.modules["tensorflow"].executing_eagerly()
    tracer = sys.modules["jax"].core.Tracer if _BACKEND == "jax" else ()
    return any(isinstance(one, tracer) for one in keras.tree.flatten(tensors))


def stacking_limits(traced: bool) -> tuple[int, int] | None:
    """How large members may be for one vectorised pass to beat a loop, if it ever does.

    These count values over all members: of the weights, which each call stacks anew, and of the
    widest activation. On a CPU the gain is only that of dispatching fewer operations.
    """
    if _BACKEND == "tensorflow" and not traced:
        return None  # Its `vectorized_map` would trace at every call.
    if on_accelerator():
        return 2**26, 2**29
    if not traced:
        return 2**20, 2**18
    return (2**16, 2**15) if _BACKEND == "tensorflow" else None


def vectorizes(operation: Any) -> bool:
    """Whether `vectorized_map` is known to do better than a loop on one of Keras's operations."""
    name = type(operation).__name__
    if hasattr(operation, "kernel_size"):
        # TensorFlow loops over a convolution, and on a CPU grouped ones are slow.
        return on_accelerator() and _BACKEND != "tensorflow"
    if name == "MultiHeadAttention":
        return _BACKEND != "torch"
    return _BACKEND == "jax" or bool(_VECTORIZED_EVERYWHERE.fullmatch(name))


def compiles_some_rows() -> bool:
    """Whether `update_rows` still saves time under `jit_compile`. Elsewhere XLA pads it back."""
    return _BACKEND == "jax"


def update_rows(
    state: list[Any], chosen: Any, compute: Callable[[Take], list[Any]], may_branch: bool = True
) -> list[Any]:
    """Replace the `chosen` rows of each tensor in `state`, and spend time on few others.

    `compute` gives the new rows. It gets a function that takes the same rows from any tensor.
    Unless it `may_branch`, a TensorFlow graph runs that even on no rows.
    """

    def updated(into: list[Any], rows: Any) -> list[Any]:
        new = compute(lambda tensor: ops.take(tensor, rows, axis=0))
        places = ops.expand_dims(rows, -1)
        return [ops.scatter_update(one, places, own) for one, own in zip(into, new, strict=True)]

    if not is_traced(chosen):
        rows = np.flatnonzero(ops.convert_to_numpy(chosen)).astype("int32")
        if len(rows) in (0, len(chosen)):
            return compute(lambda tensor: tensor) if len(rows) else state
        if _BACKEND == "jax":  # It compiles each operation for each new shape.
            chunk = _chunk(len(chosen))
            rows = np.resize(rows, ceil_divide(len(rows), chunk) * chunk)
        return updated(state, ops.convert_to_tensor(rows))
    if may_branch and isinstance(chosen.shape[0], int) and chosen.shape[0] == 1:
        return list(ops.cond(chosen[0], lambda: compute(lambda tensor: tensor), lambda: state))
    if _BACKEND == "tensorflow":
        tf = sys.modules["tensorflow"]

        def merged() -> list[Any]:  # By a gather, since LiteRT has no scatter.
            rows, size = tf.reshape(tf.where(chosen), [-1]), tf.size(chosen)
            new = compute(lambda tensor: tf.gather(tensor, rows))
            among_new = tf.cumsum(tf.cast(chosen, "int32"), exclusive=True)
            places = tf.where(chosen, size + among_new, tf.range(size))
            return [tf.gather(tf.concat(pair, 0), places) for pair in zip(state, new, strict=True)]

        result = tf.cond(tf.reduce_any(chosen), merged, lambda: state) if may_branch else merged()
        return [tf.ensure_shape(new, old.shape) for new, old in zip(result, state, strict=True)]

    # Shapes are fixed, so the rows go through in chunks, and the last is padded with repeats.
    chunk, count = _chunk(chosen.shape[0]), ops.sum(ops.cast(chosen, "int32"))
    in_order = ops.argsort(ops.cast(~chosen, "int32"))

    def next_chunk(start: Any, into: list[Any]) -> tuple[Any, list[Any]]:
        rows = ops.take(in_order, ops.minimum(start + ops.arange(chunk), count - 1))
        return start + chunk, updated(into, rows)

    return list(ops.while_loop(lambda start, _: start < count, next_chunk, (0, state))[1])


def _chunk(rows: Any) -> int:
    if not isinstance(rows, int):  # As in an export.
        return _ROWS_OF_UNKNOWN_BATCH
    return max(ceil_divide(rows, 4 if on_accelerator() else 16), min(rows, 4), 1)
