"""The callback that runs the cycles and saves a snapshot at the end of each."""

import os
import threading
from collections.abc import Sequence
from typing import Any

import keras

from keras_snapshot.ground import internals
from keras_snapshot.store.manifest import Snapshot
from keras_snapshot.store.run_directory import RunDirectory
from keras_snapshot.training import optimizers
from keras_snapshot.training.fit_call import FitCall
from keras_snapshot.training.request import Request
from keras_snapshot.training.run import Run

Logs = dict[str, Any] | None


class SnapshotCheckpoint(keras.callbacks.Callback):
    """Saves the model at the end of each learning-rate cycle.

    ```python
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=50, callbacks=[ks.SnapshotCheckpoint("run", num_snapshots=5)])
    ensemble = ks.SnapshotEnsemble.from_directory("run")
    ```

    If the optimizer has a float rate, that becomes the peak of cosine cycles which fill the `fit`
    call, and it is the optimizer's rate again afterwards. If the optimizer has a `CyclicSchedule`,
    the callback follows it. Any other schedule needs `save_at_steps`.

    Args:
        directory: Where the run is kept. One directory holds one run.
        num_snapshots: The number of cycles. Defaults to that of the optimizer's schedule, or to 5.
        overwrite: Whether to delete another run's snapshots from `directory`, rather than refuse
            it. A run that is being resumed is never deleted, nor is any other file.
        save_weights_only: Whether to save weights alone, for a model that Keras cannot describe.
            Loading then needs `model=`.
        reinitialize: Layers to draw afresh after each snapshot, with their optimizer state:
            `"all"`, a list of names, or a number of last layers. Frozen layers are left alone.
        first_cycle: The share of the run that the first cycle takes, for a float rate. The other
            cycles divide the rest. By default all are equal.
        save_at_steps: Values of `optimizer.iterations` at which to save, in place of cycles. The
            learning rate is left as it is.
        output_kinds: What the model's outputs are, where neither the final activation nor the loss
            says so. See `SnapshotEnsemble`.
        verbose: 1 prints a line for each snapshot, and 0 does not.
    """

    # Otherwise Keras would wait for the device after every batch, to hand over the logs.
    async_safe = True

    def __init__(
        self,
        directory: str | os.PathLike[str],
        num_snapshots: int | None = None,
        *,
        overwrite: bool = False,
        save_weights_only: bool = False,
        reinitialize: str | int | Sequence[str] | None = None,
        first_cycle: float | None = None,
        save_at_steps: Sequence[int] | None = None,
        output_kinds: Any = None,
        verbose: int = 1,
    ) -> None:
        super().__init__()
        self.directory = directory
        self.verbose = verbose
        self._store = RunDirectory(directory)
        self._request = Request(
            num_snapshots,
            overwrite,
            save_weights_only,
            save_at_steps,
            output_kinds,
            reinitialize,
            first_cycle,
        )
        self._fit: internals.RunningFit | None = None
        self._run: Run | None = None
        self._batches_at_call = self._first_epoch = self._thread = 0

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._fit = self._run = None
        if internals.running_fit():  # No other callback has run yet, so none has restored.
            self._batches_at_call = optimizers.batches_seen(model.optimizer)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._fit, self._run = internals.running_fit(), None
        if self._fit is None:
            raise ValueError("SnapshotCheckpoint works inside `model.fit`. Pass it in `callbacks`.")
        callbacks = self._fit.callbacks
        self._check_neighbours(callbacks)
        # Go first, so that a snapshot is safe before another callback backs up, swaps the weights
        # or raises, and so that loggers see the rate. `fit` has its own copy of the user's list.
        callbacks.insert(0, callbacks.pop(callbacks.index(self)))
        self._thread = threading.get_ident()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._run is None:
            self._first_epoch = epoch
        else:
            self._run.epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        run = self._run or self._start()
        progress = run.progress
        if progress.slack < progress.fit.steps_per_execution or run.restart_after:
            self._announce(run, run.save_due(self.model, next_batch=batch))
            run.restart_if_due(self.model)
        progress.count_execution()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        # In another thread the next step may be under way; the next hook saves instead.
        if threading.get_ident() == self._thread:
            self._after_execution()

    def on_test_begin(self, logs: Logs = None) -> None:
        self._after_execution()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._run is None or logs is None:
            return
        self._after_execution()
        if epoch + 1 == self._run.progress.fit.epochs:
            self._announce(self._run, self._run.save_at_completion(self.model))
        self._run.complete_metrics(logs)
        logs.update(optimizers.rates_to_log(self.model.optimizer))

    def on_train_end(self, logs: Logs = None) -> None:
        run, self._run, self._fit = self._run, None, None
        if run is not None:
            run.finish(self.model)

    def _start(self) -> Run:
        """Begin or resume the run. This waits for the first batch, when any restore is done."""
        assert self._fit is not None
        model = self.model
        fit = FitCall(
            first_epoch=self._first_epoch,
            epochs=self._fit.epochs,
            first_batch=optimizers.batches_seen(model.optimizer),
            steps_per_epoch=self._fit.steps_per_epoch,
            data_batches=self._fit.data_batches,
            steps_per_execution=model.steps_per_execution,
            batches_per_update=optimizers.batches_per_update(model.optimizer),
        )
        restored = fit.first_batch != self._batches_at_call
        self._run = Run(self._store, self._request, model, fit, restored)
        return self._run

    def _after_execution(self) -> None:
        if (run := self._run) is not None and run.progress.slack <= 0:
            self._announce(run, run.save_due(self.model))

    def _announce(self, run: Run, snapshot: Snapshot | None) -> None:
        if snapshot is not None and self.verbose:
            below_progress_bar = "\n" if (self.params or {}).get("verbose") in (1, "auto") else ""
            print(
                f"{below_progress_bar}Snapshot {snapshot.cycle}/{run.num_snapshots} at step "
                f"{snapshot.step} (epoch {snapshot.epoch}): {self._store.shown(snapshot.file)}",
                flush=True,
            )

    def _check_neighbours(self, callbacks: list[keras.callbacks.Callback]) -> None:
        if sum(isinstance(other, SnapshotCheckpoint) for other in callbacks) > 1:
            raise ValueError("A fit can have only one SnapshotCheckpoint. Remove the others.")
        setters = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)
        for other in callbacks:
            backs_up = isinstance(other, keras.callbacks.BackupAndRestore)
            if backs_up and other.delete_checkpoint and self._store.lies_in(other.backup_dir):
                raise ValueError(
                    f"BackupAndRestore deletes '{other.backup_dir}' when training ends, and with "
                    f"it the snapshots in '{self._store}'. Give it a directory of its own."
                )
            if isinstance(other, setters) and self._request.save_at_steps is None:
                raise ValueError(
                    f"{type(other).__name__} sets the learning rate, which SnapshotCheckpoint runs "
                    "in cycles. Remove it, or pass `save_at_steps` to leave the rate alone."
                )
