"""The callback that runs the cycles and saves a snapshot at the end of each."""

import contextlib
import dataclasses
import itertools
import os
import threading
from collections.abc import Sequence
from typing import Any

import keras

from keras_snapshot.callbacks.backups import Backups
from keras_snapshot.callbacks.cycles import Cycles
from keras_snapshot.callbacks.planning import Options
from keras_snapshot.callbacks.resume import BeforeRestore, Resume, set_position
from keras_snapshot.compat.distribution import Processes
from keras_snapshot.compat.running_fit import RunningFit, current_fit
from keras_snapshot.store.directory import RunDirectory
from keras_snapshot.store.writer import SnapshotWriter
from keras_snapshot.utils import arguments

Logs = dict[str, Any] | None


class SnapshotCheckpoint(keras.callbacks.Callback):
    """Saves the model at the end of each learning-rate cycle.

    If the optimizer has a float rate, that becomes the peak of cosine cycles which fill the `fit`
    call, and it is the optimizer's rate again afterwards. If the optimizer has a `CyclicSchedule`,
    the callback follows it. Any other schedule needs `save_at_steps`. After an early stop, the
    weights that `fit` ends with are the last snapshot.

    Args:
        directory: Where the run is kept: a path, or a URL such as `"gs://bucket/run"`. One
            directory holds one run. Under KerasTuner, each trial gets a directory inside it.
        num_snapshots: The number of cycles. Defaults to that of the optimizer's schedule, or to 5.
            To extend a finished run, give the number that it should have in all.
        overwrite: Whether to delete another run's snapshots from `directory`, rather than refuse
            it. A run that is being resumed is never deleted, nor is any other file.
        save_weights_only: Whether to save weights alone, for a model that no file can rebuild.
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

    Raises:
        ValueError: Before the first step, if the cycles cannot be planned, no file can rebuild the
            model, or `directory` holds a run that this `fit` neither resumes nor extends.
        BlockingIOError: If another run is writing to `directory`.
        OSError: If `directory` cannot be written.

    Example:
        ```python
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy")
        model.fit(x, y, epochs=50, callbacks=[ks.SnapshotCheckpoint("run", num_snapshots=5)])
        ensemble = ks.SnapshotEnsemble.from_directory("run")
        ```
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
        self.directory, self.num_snapshots, self.overwrite = directory, num_snapshots, overwrite
        self.save_weights_only, self.output_kinds = save_weights_only, output_kinds
        self.reinitialize, self.first_cycle = reinitialize, first_cycle
        self.save_at_steps, self.verbose = save_at_steps, verbose
        for name, checked in vars(self._options()).items():  # A generator is read only once.
            setattr(self, name, checked)
        self._fit: RunningFit | None = None
        self._cycles: Cycles | None = None
        self._before_restore = BeforeRestore(None, [])

    @property
    def directory(self) -> str | os.PathLike[str]:
        """Like the other arguments, it can be set for the next `fit`."""
        return self._directory

    @directory.setter
    def directory(self, directory: str | os.PathLike[str]) -> None:
        self._store, self._directory = RunDirectory(directory), directory

    def set_model(self, model: keras.Model) -> None:
        arguments.refuse_keras_2("model", model)
        if self._fit and self._fit.is_running():
            return  # Another callback has passed this one on to `evaluate` or `predict`.
        super().set_model(model)
        self._fit = self._cycles = None
        if getattr(model, "optimizer", None) is not None:  # No other callback has restored yet.
            self._before_restore = BeforeRestore.of(model.optimizer, is_in_fit=bool(current_fit()))

    def on_train_begin(self, logs: Logs = None) -> None:
        self._fit = self._cycles = None
        if (fit := current_fit()) is None:
            raise ValueError(
                "SnapshotCheckpoint works inside `model.fit`. Pass it in `callbacks`, or in a loop "
                "of your own use SnapshotWriter."
            )
        options, callbacks = self._options(), fit.callbacks
        self._check_neighbours(callbacks, options)
        have_begun = list(itertools.takewhile(lambda other: other is not self, callbacks))
        before = self._before_restore
        if not any(isinstance(one, keras.callbacks.BackupAndRestore) for one in have_begun):
            before = BeforeRestore(
                before.batches, BeforeRestore.of(fit.model.optimizer, False).rates
            )
        super().set_model(fit.model)
        # Go first, so that a snapshot is safe before another callback backs up, swaps the weights
        # or raises, and so that loggers see the rate.
        fit.move_to_front(self)
        self._processes = processes = Processes(fit.model)
        # That thread depends on a process's other callbacks, and all must save at the same point.
        self._batch_end_thread = None if processes.are_several else threading.get_ident()
        self._writer = SnapshotWriter(
            _of_trial(self._store, callbacks),
            save_weights_only=options.save_weights_only,
            output_kinds=options.output_kinds,
        )
        self._resume = Resume(fit, self._writer, options, before)
        self._backups = Backups(
            fit, have_begun, processes, self._after_execution, self._resume.backup_notes
        )
        self._fit = fit
        fit.after_all("on_train_begin", lambda: self._after_restore(fit))

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._fit:
            self._backups.note_epoch(epoch)
            if self._cycles:
                self._cycles.before_epoch(epoch)
            else:
                self._fit.forget_start()
                self._resume.first_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._fit:
            (self._cycles or self._begin_cycles()).before_execution(batch)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        # In another thread the next step may be under way; the next hook saves instead.
        if self._cycles and self._batch_end_thread == threading.get_ident():
            self._cycles.after_execution()

    def on_test_begin(self, logs: Logs = None) -> None:
        self._after_execution()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._cycles and logs is not None:
            self._cycles.after_epoch(epoch, logs)

    def on_train_end(self, logs: Logs = None) -> None:
        if (fit := self._fit) is None:
            return
        fit.forget_start()
        if cycles := self._cycles:
            cycles.end_training()
        else:
            set_position(self.model.optimizer, None)
        self._fit = self._cycles = None

        def finish() -> None:
            with contextlib.closing(self._writer):
                if cycles:
                    cycles.finish()
                self._backups.delete_temporary()

        fit.after_all("on_train_end", finish)

    def _after_restore(self, fit: RunningFit) -> None:
        self._resume.after_restore(self.model, self._processes, self._backups)
        if self._writer.earlier and self._resume.first_epoch >= fit.epochs:
            self._begin_cycles().save_owed_snapshot()

    def _begin_cycles(self) -> Cycles:
        decision = self._resume.decide(self.model)
        cycles = Cycles(lambda: self.model, self._writer, self._backups, decision, self._say)
        cycles.begin(decision, sets_rate=self.save_at_steps is None)
        self._cycles = cycles
        return cycles

    def _after_execution(self) -> None:
        if self._cycles:
            self._cycles.after_execution()

    def _say(self, message: str) -> None:
        if self.verbose and self._processes.is_chief:
            below_progress_bar = "\n" if (self.params or {}).get("verbose") in (1, "auto") else ""
            print(f"{below_progress_bar}{message}", flush=True)

    def _options(self) -> Options:
        return Options(**{one.name: getattr(self, one.name) for one in dataclasses.fields(Options)})

    def _check_neighbours(
        self, callbacks: list[keras.callbacks.Callback], options: Options
    ) -> None:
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
            if isinstance(other, setters) and options.save_at_steps is None:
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
