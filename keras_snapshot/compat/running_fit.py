"""The `fit` call under way: what it does not tell its callbacks, and undoing changes after it."""

import contextlib
import functools
import inspect
import itertools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_snapshot.compat import private
from keras_snapshot.compat.private import patched

_JAX_STATE = ("trainable", "non_trainable", "optimizer", "metrics")


class RunningFit:
    """One call of `fit`."""

    def __init__(self, frame: types.FrameType) -> None:
        names = frame.f_locals
        self._frame = frame
        self.model, self._iterator = names["self"], names["epoch_iterator"]
        self._initial_epoch: int = names["initial_epoch"]
        self._list = names["callbacks"]  # In `set_model` this may still be the user's own.
        self.epochs: int = names["epochs"]
        every = names["validation_freq"]  # Or a list of epochs.
        self.validates = names["validation_data"] is not None and (
            min(keras.tree.flatten(every), default=math.inf) <= self.epochs
        )
        self.validation_data = names["validation_data"]
        self.validation_steps: int | None = names["validation_steps"]
        self.batch_size: int | None = names["batch_size"]
        self.validation_batch_size: int | None = names["validation_batch_size"] or self.batch_size
        self.steps_per_epoch: int | None = self._iterator.num_batches
        self.data_batches: int | None = self._iterator.data_adapter.num_batches

    @property
    def callbacks(self) -> list[keras.callbacks.Callback]:
        """In the order that they are called, with those inside any `CallbackList`."""
        return [callback for _, callback in _within(self._list) if not _is_list(callback)]

    def replace(self, old: keras.callbacks.Callback, new: keras.callbacks.Callback) -> None:
        for holder, callback in list(_within(self._list)):
            if callback is old:
                holder.callbacks[holder.callbacks.index(old)] = new

    def move_to_front(self, callback: keras.callbacks.Callback) -> None:
        """From a hook of `callback`, have it get the later ones first."""
        for holder, found in list(_within(self._list)):
            if found is callback:
                holder.callbacks.insert(0, holder.callbacks.pop(holder.callbacks.index(found)))
                self.move_to_front(holder)

    def is_running(self) -> bool:
        """Whether the call has neither returned nor raised. Any thread may ask."""
        # Walking another thread's stack to look for the frame can crash the interpreter.
        try:
            self._frame.clear()
        except RuntimeError:  # Python refuses only while the frame is executing.
            return True
        return False

    @property
    def has_begun_validating(self) -> bool:
        return getattr(self.model, "_eval_epoch_iterator", None) is not None

    @property
    def stacks_batches(self) -> bool:
        """Whether the batches of an execution come as one item."""
        return bool(_items_per_execution(self._iterator) < self._iterator.steps_per_execution)

    def is_same(self, other: "RunningFit") -> bool:
        return self._frame is other._frame

    def before_each_execution(self, task: Callable[[], Any]) -> None:
        hook = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: task())
        self._list.callbacks.append(hook)

    def after_all(self, hook: str, task: Callable[[], None]) -> None:
        """From within `hook`, have `task` run once every callback has had that hook."""

        def once(*_: Any) -> None:
            if self.is_running():  # A `CallbackList` may outlast a fit that failed.
                self._list.callbacks.remove(last)
                task()

        last = keras.callbacks.LambdaCallback(**{hook: once})
        self._list.callbacks.append(last)

    def diverting_early_stops(self, task: Callable[[], None]) -> contextlib.ExitStack:
        """A scope in which `task` runs in place of a stop that `EarlyStopping` alone asks for."""

        def on_epoch_end(own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            has_stopped = self.model.stop_training
            own(*args, **kwargs)
            if self.model.stop_training and not has_stopped and self.is_running():
                self.model.stop_training = False
                task()

        stack = contextlib.ExitStack()
        for one in self.callbacks:
            if isinstance(one, keras.callbacks.EarlyStopping):
                hook = functools.partial(on_epoch_end, one.on_epoch_end)
                stack.enter_context(patched(one, on_epoch_end=hook))
        return stack

    @property
    def first_epoch(self) -> int:
        """The epoch that the call will begin with, which a restore overrules."""
        return self.model._initial_epoch or self._initial_epoch

    def begin_with(self, epoch: int) -> None:
        """Before the first epoch, overrule `initial_epoch`, as a restore does."""
        self.model._initial_epoch = epoch

    def begin_at(self, epoch: int, skipped_executions: int) -> None:
        """Before the first epoch, move the start to a point within `epoch`."""
        self.begin_with(epoch)
        iterator = self._iterator
        batches, whole_epoch = _items_per_execution(iterator), iterator._enumerate_iterator

        def rest_of_epoch() -> Iterator[Any]:
            del iterator._enumerate_iterator
            executions = whole_epoch()
            for *_, data in itertools.islice(executions, skipped_executions):
                for _ in range(batches):
                    next(data)
            yield from executions

        iterator._enumerate_iterator = rest_of_epoch

    def forget_start(self) -> None:
        """Keras would begin every later `fit` of the model at the epoch of a restore."""
        self.model._initial_epoch = None


def current_fit() -> RunningFit | None:
    """The `fit` call that this code runs inside, if there is one."""
    private.check("fit")
    frame = _fit_frame()
    return frame and RunningFit(frame)


def _fit_frame() -> types.FrameType | None:
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "fit" and "epoch_iterator" in frame.f_code.co_varnames
    ):
        frame = frame.f_back
    return frame


def _is_list(callback: Any) -> bool:
    return isinstance(callback, keras.callbacks.CallbackList)


def _within(holder: Any) -> Iterator[tuple[Any, keras.callbacks.Callback]]:
    """Each callback at any depth, with the `CallbackList` that holds it."""
    for callback in holder.callbacks if _is_list(holder) else ():
        yield holder, callback
        yield from _within(callback)


def _items_per_execution(iterator: Any) -> int:
    # On JAX, newer releases of Keras hand over the batches of an execution as one item.
    stacks = "super_batch" in inspect.signature(iterator.data_adapter.get_jax_iterator).parameters
    return 1 if stacks and keras.backend.backend() == "jax" else iterator.steps_per_execution


def keep_weights_on_error() -> None:
    """Call this before raising from a step that is being traced.

    On JAX, `fit` takes the values out of all variables before a step, and puts back only those
    that a step has returned. An error in the first would leave the model without weights.
    """
    frame = _fit_frame()
    if keras.backend.backend() == "jax" and frame and "state" in frame.f_locals:
        names = (f"{kind}_variables" for kind in _JAX_STATE)
        frame.f_locals["self"]._jax_state = dict(zip(names, frame.f_locals["state"], strict=True))


def retrace(model: keras.Model) -> None:
    """Make the next training step see the model and optimizer as they are now."""
    # A new function object, since JAX may reuse its trace of a bound method that compares equal.
    with patched(model, train_step=functools.partial(model.train_step)):
        model.make_train_function(force=True)


def undo_at_next_fit(
    model: keras.Model, changes: contextlib.ExitStack, before_extra_step: Callable[[], Any] = bool
) -> None:
    """Close `changes` when `model` next trains, since an interrupted `fit` tells no callback.

    A step that a callback takes within this `fit` closes nothing, and calls `before_extra_step`.
    """
    fit, inner = current_fit(), model.make_train_function

    def make_train_function(force: bool = False) -> Any:
        if force:
            return type(model).make_train_function(model, force=True)
        if fit and fit.is_running():
            if (nested := current_fit()) and nested.model is model and not nested.is_same(fit):
                nested.before_each_execution(before_extra_step)
            before_extra_step()
            return inner()
        changes.close()
        return model.make_train_function()

    changes.enter_context(patched(model, make_train_function=make_train_function))
