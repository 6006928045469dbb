"""The callback that runs the cycles and saves a snapshot at the end of each."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Sequence
from typing import Any

import keras

from keras_snapshot.callbacks.backups import Backups
from keras_snapshot.callbacks.base import Logs, RunCallback
from keras_snapshot.callbacks.cycles import Cycles
from keras_snapshot.callbacks.planning import Options
from keras_snapshot.callbacks.resume import Resume, set_position
from keras_snapshot.compat.running_fit import RunningFit


class SnapshotCheckpoint(RunCallback):
    """Saves the model at the end of each learning-rate cycle.

    If the optimizer has a float rate, that becomes the peak of cosine cycles which fill the `fit`
    call, and it is the optimizer's rate again afterwards. If the optimizer has a `CyclicSchedule`
    or `CosineDecayRestarts`, the callback follows it. Any other schedule needs `save_at_steps`, or
    `EnsembleCheckpoint`. After an early stop, the weights that `fit` ends with are the last
    snapshot.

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
        member_weights: `"auto"` has `from_directory` give a weight of 0 to snapshots whose loss is
            too far above the newest one's. `"equal"` has it give the paper's plain mean.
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
        member_weights: str = "auto",
        output_kinds: Any = None,
        verbose: int = 1,
    ) -> None:
        super().__init__(directory, overwrite, save_weights_only, output_kinds, verbose)
        self.reinitialize, self.first_cycle = reinitialize, first_cycle
        self.num_snapshots, self.save_at_steps = num_snapshots, save_at_steps
        self.member_weights = member_weights
        for name, checked in vars(self._options()).items():  # A generator is read only once.
            setattr(self, name, checked)
        self._cycles: Cycles | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        options = self._options()
        fit, have_begun = self._join_fit()
        # That thread depends on a process's other callbacks, and all must save at the same point.
        self._batch_end_thread = None if self._processes.are_several else threading.get_ident()
        self._resume = Resume(fit, self._writer, options, self._before_restore)
        self._backups = Backups(
            fit, have_begun, self._processes, self._after_execution, self._resume.backup_notes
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
        self._forget_fit()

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

    def _options(self) -> Options:
        return Options(**{one.name: getattr(self, one.name) for one in dataclasses.fields(Options)})

    def _forget_fit(self) -> None:
        self._fit = self._cycles = None

    def _check_neighbours(self, callbacks: list[keras.callbacks.Callback]) -> None:
        super()._check_neighbours(callbacks)
        setters = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)
        for other in callbacks:
            if isinstance(other, setters) and self.save_at_steps is None:
                raise ValueError(
                    f"{type(other).__name__} sets the learning rate, which SnapshotCheckpoint runs "
                    "in cycles. Use EnsembleCheckpoint, which leaves the rate alone, or pass "
                    "`save_at_steps`."
                )
