"""The callback that measures how much the losses in a batch vary."""

import contextlib
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.compat import running_fit, train_step
from keras_snapshot.compat.distribution import Processes
from keras_snapshot.compat.running_fit import current_fit
from keras_snapshot.compat.train_step import LossTerm, StepHook
from keras_snapshot.momentum import moments, scalars
from keras_snapshot.momentum.moments import Moments, Running, variation
from keras_snapshot.momentum.rolloff_sgd import RolloffSGD
from keras_snapshot.momentum.scalars import DTYPE
from keras_snapshot.utils import arguments, optimizers

Logs = dict[str, Any] | None

_BATCHES_BETWEEN_READS = 1024  # Each read waits for the device.


class LossVariation(keras.callbacks.Callback):
    """Measures the coefficient of variation (CV) of each batch's per-sample losses.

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

    Raises:
        ValueError: At the first step, if the model's loss has no value for each sample, or its
            `train_step` does not compute the compiled loss exactly once.

    Example:
        ```python
        history = model.fit(x, y, epochs=10, callbacks=[ks.LossVariation()])
        history.history["loss_cv"]
        ```
    """

    def __init__(self, *, keep_history: bool = False) -> None:
        super().__init__()
        self.keep_history = keep_history
        self.history: dict[str, list[float]] = {}
        self._changes = contextlib.ExitStack()
        self._epoch = self._executions = self._executions_per_read = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        model, fit = self.model, current_fit()
        if fit is None:
            raise ValueError("LossVariation works inside `model.fit`. Pass it in `callbacks`.")
        if sum(isinstance(other, LossVariation) for other in fit.callbacks) > 1:
            raise ValueError("A fit can have only one LossVariation. Remove the others.")
        if not train_step.has_compiled_loss(model):
            raise train_step.unmeasurable("it was compiled without a loss")
        self._executions = 0
        self._executions_per_read = max(_BATCHES_BETWEEN_READS // model.steps_per_execution, 1)
        capacity = self._executions_per_read * model.steps_per_execution
        self._tracker = _Tracker(model, capacity if self.keep_history else 0)
        self.history = {name: [] for name in ("epoch", *self._tracker.columns) if self.keep_history}

        # An interrupted fit tells no callback, so then the next fit undoes these.
        self._changes = contextlib.ExitStack()
        self._changes.callback(running_fit.retrace, model)
        running_fit.undo_at_next_fit(model, self._changes)
        for optimizer in self._tracker.optimizers.values():
            optimizer.forget_observations()
            self._changes.callback(optimizer.forget_observations)
        self._hook = StepHook(model, self._tracker, self._changes)
        running_fit.retrace(model)

    def set_model(self, model: keras.Model) -> None:
        arguments.refuse_keras_2("model", model)
        super().set_model(model)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch
        self._tracker.begin_epoch()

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
            raise train_step.unmeasurable("its `make_train_function` goes round `self.train_step`")

    def _read(self) -> None:
        self._executions = 0
        if self._tracker.capacity:
            _ = self.model  # On JAX, this brings the variables up to date.
            rows = self._tracker.take_rows()
            self.history["epoch"].extend([self._epoch] * len(rows["loss_cv"]))
            for name, values in rows.items():
                self.history[name].extend(values)


class _Tracker:
    """Measures each batch, feeds the optimizers, and holds up to `capacity` batches' values."""

    def __init__(self, model: keras.Model, capacity: int) -> None:
        leaves = optimizers.leaves(model.optimizer) if model.optimizer else []
        rolling = [leaf for leaf in leaves if isinstance(leaf, RolloffSGD)]
        self.optimizers = {
            f"momentum_{leaf.name}" if rolling[1:] else "momentum": leaf for leaf in rolling
        }
        self.columns = ["mean_loss", "loss_cv", *self.optimizers]
        self.capacity = capacity
        self.variables: list[keras.Variable] = []
        with Processes(model).scope():
            self._running = self._zeros("running", len(Running._fields))
            self._epoch = self._zeros("epoch", 2)  # The batches so far, and their mean CV.
            if capacity:
                self._rows = self._zeros("rows", capacity, len(self.columns))
                self._rows_used = self._zeros("rows_used")

    def summarize(self, terms: list[LossTerm]) -> Moments:
        if not terms:
            raise train_step.unmeasurable("none of its outputs has a loss")
        return moments.moments_of(terms)

    def before_update(self, summary: Moments) -> None:
        for optimizer in self.optimizers.values():
            optimizer.observe_moments(summary)

    def after_update(self, summary: Moments) -> dict[str, Any]:
        cv = variation(summary, self._running)
        batches, mean = scalars.unpack(self._epoch)
        updated = [batches + 1, mean + (cv - mean) / (batches + 1)]
        scalars.store(self._epoch, updated, only_if=summary.count > 0)
        logs = {"loss_cv": cv, **self._momenta()}
        if self.capacity:
            place = ops.reshape(ops.cast(self._rows_used, "int32"), (1, 1))
            row = ops.expand_dims(scalars.pack([summary.mean, *logs.values()]), 0)
            self._rows.assign(ops.scatter_update(ops.convert_to_tensor(self._rows), place, row))
            self._rows_used.assign(self._rows_used + 1)
        return logs

    def epoch_logs(self) -> dict[str, float]:
        momenta = {name: float(value) for name, value in self._momenta().items()}
        return {"loss_cv": float(self._epoch.numpy()[1]), **momenta}

    def begin_epoch(self) -> None:
        self._epoch.assign(np.zeros(2))

    def take_rows(self) -> dict[str, list[float]]:
        """The values of the batches since the last call, by column."""
        rows = self._rows.numpy()[: int(self._rows_used.numpy())]
        self._rows_used.assign(0)
        return dict(zip(self.columns, rows.T.tolist(), strict=True))

    def _momenta(self) -> dict[str, Any]:
        return {name: scalars.number(one.current_momentum) for name, one in self.optimizers.items()}

    def _zeros(self, name: str, *shape: int) -> keras.Variable:
        variable = keras.Variable(
            "zeros",
            shape,
            DTYPE,
            trainable=False,
            aggregation="only_first_replica",
            name=f"loss_variation_{name}",
        )
        self.variables.append(variable)
        return variable
