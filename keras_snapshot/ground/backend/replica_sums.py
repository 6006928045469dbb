"""Numbers that all replicas of a training step must agree on."""

import sys
from typing import Any

import keras

_BACKEND: str = keras.backend.backend()


def replicas_in_process() -> int:
    """How many times this process runs the Python of one step."""
    if _BACKEND != "tensorflow":
        return 1
    return int(sys.modules["tensorflow"].distribute.get_strategy().num_replicas_in_sync)


def summed(tensor: Any) -> Any:
    """The sum of `tensor` over the replicas. JAX needs none: its step sees the whole batch."""
    if _BACKEND == "torch":
        distributed = sys.modules["torch"].distributed
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(tensor)
    elif replicas_in_process() > 1:
        return sys.modules["tensorflow"].distribute.get_replica_context().all_reduce("SUM", tensor)
    return tensor
