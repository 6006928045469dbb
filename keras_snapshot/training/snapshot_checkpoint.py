"""The callback that runs the cycles and saves a snapshot at the end of each."""

import itertools
import os
import threading
from collections.abc import Sequence
from typing import Any

import keras

from keras_snapshot.ground.running_fit import running_fit
from keras_snapshot.store.run_directory import RunDirectory
from keras_snapshot.training.attendant import AtCall, Attendant
from keras_snapshot.training.request import Request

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
        directory: Where the run is kept: a path, or a URL such as `"gs://bucket/run"`. One
            directory holds one run. Under KerasTuner, each trial gets a directory inside it.
        num_snapshots: The number of cycles. Defaults to that of the optimizer's schedule, or to 5.
            To extend a finished run, give the number that it should have in all.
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
        self._attendant: Attendant | None = None
        self._at_call = AtCall(0, [])

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._attendant = None
        if running_fit():  # No other callback has run yet, so none has restored.
            self._at_call = AtCall.of(model.optimizer)

    def on_train_begin(self, logs: Logs = None) -> None:
        fit, self._attendant = running_fit(), None
        if fit is None:
            raise ValueError("SnapshotCheckpoint works inside `model.fit`. Pass it in `callbacks`.")
        self._check_neighbours(fit.callbacks)
        # Go first, so that a snapshot is safe before another callback backs up, swaps the weights
        # or raises, and so that loggers see the rate. `fit` has its own copy of the user's list.
        fit.callbacks.insert(0, fit.callbacks.pop(fit.callbacks.index(self)))
        store = _of_trial(self._store, fit.callbacks)
        self._attendant = Attendant(
            fit, lambda: self.model, store, self._request, self._at_call, self._say
        )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._attendant:
            self._attendant.before_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._attendant:
            self._attendant.before_execution(batch)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        # In another thread the next step may be under way; the next hook saves instead.
        if self._attendant and self._attendant.batch_end_thread == threading.get_ident():
            self._attendant.after_execution()

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._attendant:
            self._attendant.after_execution()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._attendant and logs is not None:
            self._attendant.after_epoch(epoch, logs)

    def on_train_end(self, logs: Logs = None) -> None:
        attendant, self._attendant = self._attendant, None
        if attendant:
            attendant.finish()

    def _say(self, message: str) -> None:
        if self.verbose:
            below_progress_bar = "\n" if (self.params or {}).get("verbose") in (1, "auto") else ""
            print(f"{below_progress_bar}{message}", flush=True)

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


def _of_trial(store: RunDirectory, callbacks: list[keras.callbacks.Callback]) -> RunDirectory:
    """`store`, or under KerasTuner an unused directory in it, named after the trial."""
    trials = [other.trial for other in callbacks if type(other).__name__ == "TunerCallback"]
    if not trials:
        return store
    names = (f"{trials[0].trial_id}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(own for name in names if not (own := RunDirectory(store.shown(name))).names())
