"""The processes and replicas that train one model. One process, the chief, writes files."""

import base64
import builtins
import contextlib
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat.private import patched

_BACKEND: str = keras.backend.backend()


class Processes:
    """The processes of `model`, or of this scope. Each must make the same calls, in one order."""

    def __init__(self, model: keras.Model | None = None) -> None:
        self._strategy = None
        if _BACKEND == "tensorflow":
            self._strategy = (
                model.distribute_strategy if model is not None else _tf().distribute.get_strategy()
            )
        self.are_several, self.is_chief = False, True
        if self._strategy is not None:
            if isinstance(self._strategy, _tf().distribute.MultiWorkerMirroredStrategy):
                extended = self._strategy.extended
                self.are_several = self._strategy.num_replicas_in_sync > len(
                    extended.worker_devices
                )
                self.is_chief = bool(extended.should_checkpoint)
        elif _spans_processes():
            self.are_several, self.is_chief = True, sys.modules["jax"].process_index() == 0

    def gather[T](self, value: T) -> list[T]:
        """Each process's `value`, which is plain data."""
        if not self.are_several:
            return [value]
        # Floats, since those are what every kind of device can exchange.
        codes = np.frombuffer(json.dumps(value).encode() + b"\n", "uint8").astype("float32")
        joined = _join_on_jax(codes) if self._strategy is None else self._join_on_tensorflow(codes)
        lines = joined[joined > 0].astype("uint8").tobytes().splitlines()
        return [json.loads(line) for line in lines]

    def on_chief[T](self, task: Callable[[], T], reads: Iterable[keras.Variable] = ()) -> T:
        """Run `task` on the chief, and return its plain result, or raise its error, everywhere.

        `task` sees the whole value of each variable in `reads`, and needs no other process.
        """
        if not self.are_several:
            return task()
        outcome: dict[str, Any] = {}
        with self._alone_with(reads):
            try:
                outcome = {"result": task()} if self.is_chief else {}
            except Exception as error:
                kind = next(one for one in type(error).__mro__ if one.__module__ == "builtins")
                outcome, failure = {"error": [kind.__name__, str(error)]}, error
        outcome = next(filter(None, self.gather(outcome)))
        if "error" not in outcome:
            result: T = outcome["result"]
            return result
        if self.is_chief:
            raise failure
        name, message = outcome["error"]
        raise getattr(builtins, name)(f"On the chief process: {message}")

    def from_chief(self, values: list[Any], like: Sequence[keras.Variable]) -> list[Any]:
        """The chief's `values` for the variables `like`. The other processes need have none."""
        if not self.are_several:
            return values
        own = values if self.is_chief else [np.zeros(one.shape, one.dtype) for one in like]
        if self._strategy is None:
            return list(map(np.asarray, _multihost().broadcast_one_to_all(own)))
        joined = (self._join_on_tensorflow(one.ravel().astype("float32")) for one in own)
        pairs = zip(joined, own, strict=True)  # The chief's part comes first.
        return [part[: one.size].reshape(one.shape).astype(one.dtype) for part, one in pairs]

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """The scope in which variables that go with the model's are created."""
        return contextlib.nullcontext() if self._strategy is None else self._strategy.scope()

    @contextlib.contextmanager
    def _alone_with(self, variables: Iterable[keras.Variable]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for variable in {id(one): one for one in variables}.values():
                whole = self._whole_value(variable)
                if whole is not None and self.is_chief:
                    stack.enter_context(_held_locally(variable, whole))
            stack.callback(keras.distribution.set_distribution, keras.distribution.distribution())
            keras.distribution.set_distribution(None)
            yield

    def _whole_value(self, variable: keras.Variable) -> Any:
        """A variable's value, if reading it takes every process; otherwise `None`."""
        value = variable.value
        if self._strategy is not None:
            on_read = value.synchronization == _tf().VariableSynchronization.ON_READ
            return _tf().constant(value.numpy()) if on_read else None
        if value.is_fully_addressable:
            return None
        if value.is_fully_replicated:
            return np.asarray(value)
        return _multihost().process_allgather(value, tiled=True)

    def _join_on_tensorflow(self, codes: Any) -> Any:
        assert self._strategy is not None
        parts = iter([codes])  # From one replica of each worker.
        values = self._strategy.experimental_distribute_values_from_function(
            lambda _: _tf().constant(next(parts, np.zeros(1, "float32")))
        )
        return self._strategy.gather(values, axis=0).numpy()


def whole_batch(model: keras.Model, batch: Any) -> Any:
    """A batch with the rows of every replica. All processes must call this."""
    if _BACKEND == "tensorflow" and model.distribute_strategy.num_replicas_in_sync > 1:
        return _tf().nest.map_structure(lambda one: _whole_on_tensorflow(model, one), batch)
    return _multihost().process_allgather(batch, tiled=True) if _spans_processes() else batch


def readable_everywhere(outputs: Any) -> Any:
    """Give each process the whole of a compiled step's outputs, which Keras's `predict` reads."""
    if not _spans_processes():
        return outputs
    mesh = keras.distribution.distribution().device_mesh

    def replicated(tensor: Any) -> Any:
        layout = keras.distribution.TensorLayout([None] * tensor.ndim, mesh)
        return keras.distribution.distribute_tensor(tensor, layout)

    # On JAX the step also returns the model's state, which stays where it is.
    return keras.tree.map_structure(replicated, outputs[0]), *outputs[1:]


def _spans_processes() -> bool:
    distributed = _BACKEND == "jax" and keras.distribution.distribution() is not None
    return distributed and sys.modules["jax"].process_count() > 1


def _whole_on_tensorflow(model: keras.Model, value: Any) -> Any:
    """A strategy's own `gather` takes few types: neither pixels in bytes, nor text."""
    tf, strategy, processes = _tf(), model.distribute_strategy, Processes(model)
    if (parts := strategy.experimental_local_results(value))[0] is None:
        return None
    if processes.are_several:
        if parts[0].dtype in (tf.float32, tf.float64, tf.int32, tf.int64):
            return strategy.gather(value, 0)
        own = [base64.b64encode(tf.io.serialize_tensor(one).numpy()).decode() for one in parts]
        texts = itertools.chain.from_iterable(processes.gather(own))
        parts = [tf.io.parse_tensor(base64.b64decode(text), parts[0].dtype) for text in texts]
    parts = [one for one in parts if one.shape[0] != 0] or parts  # Empty ones may differ in shape.
    is_sparse = isinstance(parts[0], tf.SparseTensor)
    return tf.sparse.concat(0, parts) if is_sparse else tf.concat(parts, 0)


def _join_on_jax(codes: Any) -> Any:
    longest = int(_multihost().process_allgather(np.int32(len(codes))).max())
    size = max(1024, 1 << longest.bit_length())  # Each size is compiled, so keep to a few.
    return _multihost().process_allgather(np.pad(codes, (0, size - len(codes)))).ravel()


def _multihost() -> Any:
    from jax.experimental import multihost_utils

    return multihost_utils


def _tf() -> Any:
    return sys.modules["tensorflow"]


def replicas_in_process() -> int:
    """How many times this process runs the Python of one step."""
    if _BACKEND != "tensorflow":
        return 1
    return int(sys.modules["tensorflow"].distribute.get_strategy().num_replicas_in_sync)


def sum_over_replicas(tensor: Any) -> Any:
    """The sum of `tensor` over the replicas. JAX needs none: its step sees the whole batch."""
    if _BACKEND == "torch":
        distributed = sys.modules["torch"].distributed
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(tensor)
    elif replicas_in_process() > 1:
        return sys.modules["tensorflow"].distribute.get_replica_context().all_reduce("SUM", tensor)
    return tensor


def _held_locally(variable: keras.Variable, value: Any) -> contextlib.AbstractContextManager[None]:
    """Have a distributed variable read as `value` for a while, with no other process involved."""
    return patched(variable, _value=value, _layout=None)
