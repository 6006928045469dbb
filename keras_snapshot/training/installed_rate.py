"""Putting an optimizer with a float rate on a schedule, for the length of one `fit`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_snapshot.ground import backend, internals
from keras_snapshot.ground.running_fit import running_fit
from keras_snapshot.training import optimizers
from keras_snapshot.training.cyclic_schedule import CyclicSchedule


class InstalledRate:
    """Stands in for an optimizer's rate variable, which stays among the optimizer's variables.

    Keras's own setter would drop that variable for good. Keeping it means that whatever is saved
    during the run, by `ModelCheckpoint` or `BackupAndRestore`, fits the optimizer as the user
    builds it, and that the user's rate can come back afterwards.
    """

    def __init__(self, optimizer: keras.Optimizer, schedule: CyclicSchedule, step: int) -> None:
        self._optimizer = optimizer
        self._schedule = schedule
        fit = running_fit()
        assert fit is not None
        self._is_running = fit.is_running
        self._variable = internals.rate_source(optimizer)
        # One of several optimizers may have a count of its own.
        self._lag = step - int(keras.ops.convert_to_numpy(optimizer.iterations))

    def __call__(self) -> Any:
        if not backend.torch_is_compiling() and not self._is_running():
            return self._variable  # The run was interrupted.
        step = self._optimizer.iterations
        return self._schedule(step + self._lag if self._lag else step)

    def assign(self, rate: float) -> None:
        """Keras calls this for `optimizer.learning_rate = rate`."""
        if self._is_running():
            raise ValueError(
                "The learning rate cannot be set while SnapshotCheckpoint runs it in cycles. "
                "Remove the callback that sets it, or pass `save_at_steps` to leave the rate alone."
            )
        self._variable.assign(rate)

    def install(self, changes: contextlib.ExitStack) -> None:
        """Take the variable's place until `changes` is closed."""
        self.changes = changes
        changes.enter_context(self._in_place())

    @contextlib.contextmanager
    def _in_place(self) -> Iterator[None]:
        optimizer = self._optimizer
        get_config = optimizer.get_config

        def config_with_users_rate() -> Any:
            source = internals.rate_source(optimizer)
            internals.set_rate_source(optimizer, self._variable if source is self else source)
            try:
                return get_config()
            finally:
                internals.set_rate_source(optimizer, source)

        internals.set_rate_source(optimizer, self)
        try:
            with internals.shadowed(optimizer, get_config=config_with_users_rate):
                yield
        finally:
            source = internals.rate_source(optimizer)
            internals.set_rate_source(optimizer, self._variable)
            if source is not self:
                optimizer.learning_rate = source  # A schedule that was set after an interruption.


def release(optimizer: keras.Optimizer) -> None:
    """Undo an interrupted run of another model that had this optimizer."""
    if isinstance(source := internals.rate_source(optimizer), InstalledRate):
        source.changes.close()


def float_rates(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that hold the user's rates, also while a schedule stands in for them."""
    sources = map(internals.rate_source, optimizers.leaves(optimizer))
    own = (one._variable if isinstance(one, InstalledRate) else one for one in sources)
    return [one for one in own if isinstance(one, keras.Variable)]


def retrace(model: keras.Model) -> None:
    """Make the next training step see the model and optimizer as they are now."""
    # A new function object, since JAX may reuse its trace of a bound method that compares equal.
    with internals.shadowed(model, train_step=functools.partial(model.train_step)):
        model.make_train_function(force=True)


def undo_at_next_fit(
    model: keras.Model, changes: contextlib.ExitStack, before_extra_step: Callable[[], Any] = bool
) -> None:
    """Close `changes` when `model` next trains, since an interrupted `fit` tells no callback.

    A step that a callback takes within this `fit` closes nothing, and calls `before_extra_step`.
    """
    fit, inner = running_fit(), model.make_train_function

    def make_train_function(force: bool = False) -> Any:
        if force:
            return type(model).make_train_function(model, force=True)
        if fit and fit.is_running():
            if (nested := running_fit()) and nested.model is model and not nested.is_same(fit):
                nested.before_each_execution(before_extra_step)
            before_extra_step()
            return inner()
        changes.close()
        return model.make_train_function()

    changes.enter_context(internals.shadowed(model, make_train_function=make_train_function))
