"""What `fit` knows and does not tell its callbacks, read from its frame by private names."""

import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras


class RunningFit:
    """One call of `fit`."""

    def __init__(self, frame: types.FrameType) -> None:
        names = frame.f_locals
        self._frame = frame
        self._model, self._iterator = names["self"], names["epoch_iterator"]
        self._initial_epoch: int = names["initial_epoch"]
        # The list that it calls them from. That is not there yet in `set_model`.
        self.callbacks: list[keras.callbacks.Callback] = getattr(
            names["callbacks"], "callbacks", []
        )
        self.epochs: int = names["epochs"]
        self.steps_per_epoch: int | None = self._iterator.num_batches
        self.data_batches: int | None = self._iterator.data_adapter.num_batches

    def is_running(self) -> bool:
        """Whether the call has neither returned nor raised. Any thread may ask."""
        # Walking another thread's stack to look for the frame can crash the interpreter.
        try:
            self._frame.clear()
        except RuntimeError:  # Python refuses only while the frame is executing.
            return True
        return False

    def after_train_begin(self, task: Callable[[], None]) -> None:
        """From `on_train_begin`, have `task` run once every callback has had that hook."""

        def once(_: Any) -> None:
            self.callbacks.remove(last)
            task()

        last = keras.callbacks.LambdaCallback(on_train_begin=once)
        self.callbacks.append(last)

    @property
    def first_epoch(self) -> int:
        """The epoch that the call will begin with, which a restore overrules."""
        return self._model._initial_epoch or self._initial_epoch

    def begin_at(self, epoch: int, skipped_executions: int) -> None:
        """Before the first epoch, move the start to a point within `epoch`."""
        self._model._initial_epoch = epoch
        iterator = self._iterator
        batches = _items_per_execution(iterator)

        def rest_of_epoch() -> Iterator[Any]:
            del iterator._enumerate_iterator
            executions = iterator._enumerate_iterator()
            for *_, data in itertools.islice(executions, skipped_executions):
                for _ in range(batches):
                    next(data)
            yield from executions

        iterator._enumerate_iterator = rest_of_epoch

    def forget_start(self) -> None:
        """Keras would begin every later `fit` of the model at the epoch of a restore."""
        self._model._initial_epoch = None


def running_fit() -> RunningFit | None:
    """The `fit` call that this code runs inside, if there is one."""
    frame = fit_frame()
    return frame and RunningFit(frame)


def fit_frame() -> types.FrameType | None:
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "fit" and "epoch_iterator" in frame.f_code.co_varnames
    ):
        frame = frame.f_back
    return frame


def _items_per_execution(iterator: Any) -> int:
    # On JAX, newer releases of Keras hand over the batches of an execution as one item.
    stacks = "super_batch" in inspect.signature(iterator.data_adapter.get_jax_iterator).parameters
    return 1 if stacks and keras.backend.backend() == "jax" else iterator.steps_per_execution
