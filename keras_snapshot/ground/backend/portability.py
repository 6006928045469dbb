"""Tracing a model without the kernels that Keras picks when it sees an accelerator."""

import contextlib
import sys
from collections.abc import Iterator

import keras

from keras_snapshot.ground import internals

# What turns off cuDNN's recurrent kernels, and fused attention.
_SWITCHES = ("use_cudnn", "_flash_attention")
# Whose `_cpu_only` says to transpose channels-first images, which TensorFlow's CPU kernels refuse.
_MODULES = ("keras.src.backend.tensorflow.nn", "keras.src.backend.tensorflow.ops.nn")


@contextlib.contextmanager
def for_any_device(model: keras.Model) -> Iterator[None]:
    """A scope in which a trace of `model` holds only operations that a CPU has too."""
    with contextlib.ExitStack() as stack:
        for layer in internals.all_layers(model):
            switches = [name for name in _SWITCHES if name in vars(layer)]
            stack.enter_context(internals.shadowed(layer, **dict.fromkeys(switches, False)))
        for module in map(sys.modules.get, _MODULES):
            if hasattr(module, "_cpu_only"):
                stack.enter_context(internals.shadowed(module, _cpu_only=lambda: True))
        yield
