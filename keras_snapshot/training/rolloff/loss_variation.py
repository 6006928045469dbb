"""The callback that measures how much the losses in a batch vary."""

import contextlib
from typing import Any

import keras

from keras_snapshot.ground import arguments
from keras_snapshot.ground.backend import loss_taps, step_hook
from keras_snapshot.ground.running_fit import running_fit
from keras_snapshot.training import installed_rate
from keras_snapshot.training.rolloff.tally import Tally

Logs = dict[str, Any] | None

_BATCHES_BETWEEN_READS = 1024  # Each read waits for the device.


class LossVariation(keras.callbacks.Callback):
    """Measures the coefficient of variation (CV) of each batch's per-sample losses.

    ```python
    history = model.fit(x, y, epochs=10, callbacks=[ks.LossVariation()])
    history.history["loss_cv"]
    ```

    The CV is their standard deviation over their mean, without regularisation terms. It is taken
    inside the training step, from the losses that the step computes anyway, under any optimizer.
    A batch's logs get its `loss_cv`, and an epoch's get the mean over its batches. A `RolloffSGD`
    is given the measurement, and the logs then show its `momentum`.

    Args:
        keep_history: Whether to keep every batch's values in `history`.

    Attributes:
        history: For the latest `fit`, lists with an entry for each batch: `"epoch"`, counted from
            0, `"mean_loss"`, `"loss_cv"`, and under `RolloffSGD` `"momentum"`. They are complete
            at the end of each epoch.
    """

    def __init__(self, *, keep_history: bool = False) -> None:
        super().__init__()
        self.keep_history = keep_history
        self.history: dict[str, list[float]] = {}
        self._changes = contextlib.ExitStack()
        self._epoch = self._executions = self._executions_per_read = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        model, fit = self.model, running_fit()
        if fit is None:
            raise ValueError("LossVariation works inside `model.fit`. Pass it in `callbacks`.")
        if sum(isinstance(other, LossVariation) for other in fit.callbacks) > 1:
            raise ValueError("A fit can have only one LossVariation. Remove the others.")
        if not loss_taps.has_compiled_loss(model):
            raise step_hook.unmeasurable("it was compiled without a loss")
        self._executions = 0
        self._executions_per_read = max(_BATCHES_BETWEEN_READS // model.steps_per_execution, 1)
        capacity = self._executions_per_read * model.steps_per_execution
        self._tally = Tally(model, capacity if self.keep_history else 0)
        self.history = {name: [] for name in ("epoch", *self._tally.columns) if self.keep_history}

        # An interrupted fit tells no callback, so then the next fit undoes these.
        self._changes = contextlib.ExitStack()
        self._changes.callback(installed_rate.retrace, model)
        installed_rate.undo_at_next_fit(model, self._changes)
        for optimizer in self._tally.optimizers.values():
            optimizer.forget_observations()
            self._changes.callback(optimizer.forget_observations)
        self._hook = step_hook.StepHook(model, self._tally, self._changes)
        installed_rate.retrace(model)

    def set_model(self, model: keras.Model) -> None:
        arguments.refuse_keras_2("model", model)
        super().set_model(model)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch
        self._tally.begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._check_step()
        if self._executions == self._executions_per_read:
            self._read()
        self._executions += 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._check_step()
        self._read()

    def on_train_end(self, logs: Logs = None) -> None:
        self._changes.close()

    def _check_step(self) -> None:
        if self._executions and not self._hook.has_run:
            raise step_hook.unmeasurable("its `make_train_function` goes round `self.train_step`")

    def _read(self) -> None:
        self._executions = 0
        if self._tally.capacity:
            _ = self.model  # On JAX, this brings the variables up to date.
            rows = self._tally.take_rows()
            self.history["epoch"].extend([self._epoch] * len(rows["loss_cv"]))
            for name, values in rows.items():
                self.history[name].extend(values)
