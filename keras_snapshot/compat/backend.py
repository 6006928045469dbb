"""What differs between TensorFlow, JAX and PyTorch when a model is run or exported."""

import concurrent.futures
import contextlib
import functools
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.compat import layer_utils, private
from keras_snapshot.compat.private import patched

_BACKEND: str = keras.backend.backend()
# Whether a crop needs the size of its images to be known as it is traced.
HAS_STATIC_SHAPES = _BACKEND == "jax"

# What turns off cuDNN's recurrent kernels, and fused attention.
_SWITCHES = ("use_cudnn", "_flash_attention")
# Whose `_cpu_only` says to transpose channels-first images, which TensorFlow's CPU kernels refuse.
_MODULES = ("keras.src.backend.tensorflow.nn", "keras.src.backend.tensorflow.ops.nn")
_ROWS_OF_UNKNOWN_BATCH = 8
_VECTORIZED_EVERYWHERE = re.compile(
    "(Einsum)?Dense|Embedding|(Batch|Layer)Normalization|Activation|ReLU|Softmax|Dropout|Identity"
    "|Flatten|Reshape|Rescaling|Add|Multiply|Concatenate|(Global)?(Max|Average)Pooling[12]D"
)

Take = Callable[[Any], Any]


def torch_is_compiling() -> bool:
    """Whether `torch.compile` is reading the code, which must then keep to tensor operations."""
    return _BACKEND == "torch" and bool(sys.modules["torch"].compiler.is_compiling())


def step_on_host(step: Any) -> int | None:
    """The value of a step counter, or `None` while it is being traced and has none."""
    value = step.value if isinstance(step, keras.Variable) else step
    if torch_is_compiling() or not ops.is_tensor(value) or value.shape != () or is_traced(value):
        return None
    # A mirrored variable is no number until it has been read.
    return int(value.numpy() if _BACKEND == "tensorflow" else value)


def host_view(value: Any) -> Any:
    """A weight or a tensor as an array to read at once. On a CPU that takes no copy."""
    value = ops.convert_to_tensor(value.value if isinstance(value, keras.Variable) else value)
    if _BACKEND != "torch":
        return np.asarray(value)
    is_plain = type(value.data) is sys.modules["torch"].Tensor and value.element_size() != 2
    return value.numpy(force=True) if is_plain else ops.convert_to_numpy(value)


def table_of(function: Callable[[Any], Any], steps: range) -> Any:
    """`function` of all `steps` at once. An entry of the result goes through `to_device`."""
    values = np.arange(steps.start, steps.stop, dtype="int32")
    if _BACKEND == "jax":  # Left alone, it would compile each operation, and the indexing too.
        return np.asarray(_jax_call()(function, values))
    return function(ops.convert_to_tensor(values))


def to_device(entry: Any) -> Any:
    return sys.modules["jax"].device_put(entry) if _BACKEND == "jax" else entry


def losses_read_hidden_logits() -> bool:
    """Whether cross-entropy looks behind a softmax or a sigmoid for its logits."""
    return _BACKEND == "tensorflow"


def saved_model_options(options: dict[str, Any]) -> dict[str, Any]:
    """Complete the user's options for a SavedModel endpoint, or say why there can be none."""
    if _BACKEND == "jax":
        # Left alone, JAX pins the SavedModel to the kind of device that exported it.
        portable = {"native_serialization_platforms": ("cpu", "cuda", "tpu")}
        return {**options, "jax2tf_kwargs": {**portable, **(options.get("jax2tf_kwargs") or {})}}
    if _BACKEND != "tensorflow":
        raise NotImplementedError(
            f"A SavedModel cannot be written from the {_BACKEND} backend. Snapshots load on any "
            "backend: open the run, or the saved ensemble, in a process with "
            "KERAS_BACKEND=tensorflow and export it there."
        )
    return options


def without_gradients(options: dict[str, Any]) -> dict[str, Any]:
    """The options of an export whose loops have no fixed length, and so no gradient on JAX."""
    own = {"with_gradient": False, **(options.get("jax2tf_kwargs") or {})}
    return {**options, "jax2tf_kwargs": own} if _BACKEND == "jax" else options


def tensorflow() -> Any:
    """The `tensorflow` module, which every backend needs to write a SavedModel."""
    try:
        import tensorflow as tf
    except ImportError as error:
        raise ImportError(
            "Writing a SavedModel needs TensorFlow. Run `pip install tensorflow`, or copy the run "
            "directory to a machine that has it and export there."
        ) from error
    return tf


def track_resources(archive: Any, layers: Iterable[keras.Layer]) -> None:
    """Put what these layers hold of TensorFlow's own, such as lookup tables, in an export."""
    trackable = tensorflow().__internal__.tracking.Trackable
    for layer in layers:
        for value in keras.tree.flatten(list(layer_utils.own_attributes(layer).values())):
            is_kerass = isinstance(value, keras.Layer | keras.Variable | keras.Metric)
            if isinstance(value, trackable) and not is_kerass:
                archive.track(value)


@contextlib.contextmanager
def for_any_device(model: keras.Model) -> Iterator[None]:
    """A scope in which a trace of `model` holds only operations that a CPU has too."""
    private.check("export")
    with contextlib.ExitStack() as stack:
        for layer in layer_utils.all_layers(model):
            switches = [name for name in _SWITCHES if name in vars(layer)]
            stack.enter_context(patched(layer, **dict.fromkeys(switches, False)))
        modules = [one for one in map(sys.modules.get, _MODULES) if hasattr(one, "_cpu_only")]
        for module in modules:
            stack.enter_context(patched(module, _cpu_only=lambda: True))
        formats = {getattr(one, "data_format", None) for one in layer_utils.all_layers(model)}
        if (
            "channels_first" in formats
            and _BACKEND == "tensorflow"
            and not modules
            and on_accelerator()
        ):
            warnings.warn(
                f"Under Keras {keras.__version__}, this export of a channels-first model will not "
                "run on a CPU. For that, export it on a machine without a GPU.",
                stacklevel=2,
            )
        yield


@functools.cache
def on_accelerator() -> bool:
    library = sys.modules[_BACKEND]
    if _BACKEND == "jax":
        return bool(library.default_backend() != "cpu")
    if _BACKEND == "tensorflow":
        return any(one.device_type != "CPU" for one in library.config.list_logical_devices())
    # In another thread, since this one may be working out shapes on the device "meta".
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return _BACKEND == "torch" and pool.submit(ops.zeros, ()).result().device.type != "cpu"


def is_traced(tensors: Any) -> bool:
    """Whether the code is being recorded for a compiler, and `tensors` have no values."""
    if _BACKEND == "tensorflow":
        return not sys.modules["tensorflow"].executing_eagerly()
    tracer = sys.modules["jax"].core.Tracer if _BACKEND == "jax" else ()
    return any(isinstance(one, tracer) for one in keras.tree.flatten(tensors))


def stacking_limits(traced: bool) -> tuple[int, int] | None:
    """How large members may be for one vectorised pass to beat a loop, if it ever does.

    These count values over all members: of the weights, which each call stacks anew, and of the
    widest activation. On a CPU the only gain is that of dispatching fewer operations eagerly.
    """
    if _BACKEND == "tensorflow" and not traced:
        return None  # Its `vectorized_map` would trace at every call.
    if on_accelerator():
        return 2**26, 2**29
    return None if traced else (2**20, 2**18)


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
            rows = np.resize(rows, math.ceil(len(rows) / chunk) * chunk)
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
    return max(math.ceil(rows / (4 if on_accelerator() else 16)), min(rows, 4), 1)


class HasDefaultSignature:
    """Gives `tf.saved_model.save` a signature, in the form that it has for a functional model."""

    def serving_inputs(self) -> Any:
        """A nest of objects that have a `shape` and a `dtype`."""
        raise NotImplementedError

    @property
    def _default_save_signature(self: Any) -> Any:
        if _BACKEND != "tensorflow":
            return None
        tf = tensorflow()
        specs = keras.tree.map_structure(
            lambda one: one and tf.TensorSpec(one.shape, one.dtype), self.serving_inputs()
        )

        @tf.function(input_signature=[specs])
        def serving_default(inputs: Any) -> Any:
            with for_any_device(self):
                return self(inputs, training=False)

        return serving_default


@functools.cache
def _jax_call() -> Any:
    """Calls a function, compiled once. `jit` alone would take each bound method for a new one."""
    return sys.modules["jax"].jit(lambda function, values: function(values), static_argnums=0)


@contextlib.contextmanager
def torch_state_kept(parts: Iterable[Any]) -> Iterator[None]:
    """Restore the buffers and modes of wrapped PyTorch modules, which no stateless scope covers."""
    layers = [one for one in parts if _BACKEND == "torch" and isinstance(one, keras.Layer)]
    modes = [(module, module.training) for layer in layers for module in layer.modules()]
    buffers = [(buffer, buffer.clone()) for layer in layers for buffer in layer.buffers()]
    try:
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.training = training
        for buffer, value in buffers:
            buffer.data.copy_(value)
