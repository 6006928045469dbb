"""What has to differ by backend. Keras has already imported the one that is in use."""

import sys
from typing import Any

import keras

_BACKEND: str = keras.backend.backend()


def torch_is_compiling() -> bool:
    """Whether `torch.compile` is reading the code, which must then keep to tensor operations."""
    return _BACKEND == "torch" and bool(sys.modules["torch"].compiler.is_compiling())


def step_on_host(step: Any) -> int | None:
    """The value of a step counter, or `None` while it is being traced and has none."""
    value = step.value if isinstance(step, keras.Variable) else step
    if not keras.ops.is_tensor(value) or value.shape != () or torch_is_compiling():
        return None
    if _BACKEND == "jax" and isinstance(value, sys.modules["jax"].core.Tracer):
        return None
    if _BACKEND == "tensorflow":  # A mirrored variable is no number until it has been read.
        return int(value.numpy()) if sys.modules["tensorflow"].executing_eagerly() else None
    return int(value)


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
