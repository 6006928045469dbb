"""What the callback does during one `fit` call, from before any restore to the end."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, Self

import keras

from keras_snapshot.ground.backend.distribution import Processes
from keras_snapshot.ground.running_fit import RunningFit
from keras_snapshot.store.manifest import Snapshot
from keras_snapshot.store.run_directory import RunDirectory
from keras_snapshot.training import bookmark, installed_rate, optimizers
from keras_snapshot.training.backups import Backups
from keras_snapshot.training.bookmark import Bookmark
from keras_snapshot.training.custody import Custody
from keras_snapshot.training.fit_call import FitCall
from keras_snapshot.training.request import Request
from keras_snapshot.training.resuming import Arrival, is_model_of
from keras_snapshot.training.run import Run


@dataclasses.dataclass(frozen=True)
class AtCall:
    """The optimizer as `fit` was given it, before any restore.

    A `CallbackList` is given the model when it is made, and the count may have moved since.
    """

    batches: int | None
    rates: list[float]

    @classmethod
    def of(cls, optimizer: keras.Optimizer, is_in_fit: bool) -> Self:
        rates = [float(rate.numpy()) for rate in installed_rate.float_rates(optimizer)]
        return cls(optimizers.batches_seen(optimizer) if is_in_fit else None, rates)


class Attendant:
    """Takes the directory, places the call within its run, and passes Keras's hooks to a `Run`.

    `model` gives the model with its variables up to date, which on JAX takes time. The callbacks
    that `have_begun` have had their `on_train_begin`.

    Attributes:
        batch_end_thread: The thread from which a batch's end may call `after_execution`.
    """

    def __init__(
        self,
        fit: RunningFit,
        model: Callable[[], keras.Model],
        store: RunDirectory,
        request: Request,
        at_call: AtCall,
        have_begun: list[keras.callbacks.Callback],
        say: Callable[[str], None],
    ) -> None:
        self._fit, self._model, self._store, self._request = fit, model, store, request
        self._at_call = at_call
        self._processes = Processes(fit.model)
        self._say = say if self._processes.is_chief else lambda _: None
        # That thread depends on a process's other callbacks, and all must save at the same point.
        self.batch_end_thread = None if self._processes.are_several else threading.get_ident()
        self._backups = Backups(fit, have_begun, self._processes, self.after_execution)
        self._run: Run | None = None
        self._first_epoch = self._skipped = 0
        self._has_backup = self._is_own = False
        fit.after_all("on_train_begin", self._after_restores)

    def is_running(self) -> bool:
        return self._fit.is_running()

    def before_epoch(self, epoch: int) -> None:
        self._backups.note_epoch(epoch)
        if self._run is None:
            self._fit.forget_start()
            self._first_epoch = epoch
        else:
            self._run.epoch = epoch
            self._run.progress.slack = 0  # A callback may have used the optimizer.

    def before_execution(self, batch: int) -> None:
        run = self._run or self._start()
        progress = run.progress
        if progress.slack < progress.fit.steps_per_execution or run.restart_after:
            self._announce(run, run.save_due(self._model(), next_batch=batch))
            run.restart_if_due(self._model())
        progress.count_execution()
        self._bookmark.executions += 1
        self._bookmark.is_reloaded = False  # What a callback loads is the run's.

    def after_execution(self) -> None:
        if (run := self._run) is not None and run.progress.slack <= 0:
            self._announce(run, run.save_due(self._model()))

    def after_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        if (run := self._run) is None:
            return
        self.after_execution()
        if epoch + 1 == run.progress.fit.epochs:
            self._announce(run, run.save_at_completion(self._model()))
        run.after_epoch(self._model(), logs)
        self._bookmark.epoch, self._bookmark.executions = epoch + 1, 0
        logs.update(optimizers.rates_to_log(self._model().optimizer))

    def finish(self) -> None:
        self._fit.forget_start()
        model, run = self._model(), self._run
        self.after_execution()
        if run is not None and run.progress.executions:
            self._backups.bring_up_to_date()
        bookmark.put_on(model.optimizer, None)
        if run is not None:
            run.give_back(model)
            if run.progress.pending:
                self._bookmark.is_interrupted = self._bookmark.is_reloaded = False
                bookmark.put_on(model.optimizer, self._bookmark)
        self._fit.after_all("on_train_end", self._after_the_end)

    def _after_the_end(self) -> None:
        try:
            if self._run and (last := self._run.finish(self._model())):
                self._say(
                    f"Training ended at step {last.step} (epoch {last.epoch}), before snapshot "
                    f"{last.cycle}/{self._run.num_snapshots}. Its last weights stand in for that "
                    f"one: {self._store.shown(last.file)}"
                )
            self._backups.delete_temporary()
        finally:
            self._custody.writer.release()

    def _before_extra_step(self) -> None:
        """Another callback is about to take a step, which counts as any other does."""
        if (run := self._run) is not None:
            self._announce(run, run.save_due(self._model()))
            run.restart_if_due(self._model())
            run.progress.slack = 0

    def _after_restores(self) -> None:
        """Take the directory, and have a resume begin at the batch at which its run stopped."""
        model, backup = self._model(), self._backups.restored()
        self._has_backup = backup is not None
        place = backup.bookmark if backup else bookmark.of_optimizer(model.optimizer)
        if backup and place:
            self._fit.begin_with(place.epoch)
        self._first_epoch = self._fit.first_epoch
        for leaf in optimizers.leaves(model.optimizer):
            installed_rate.release(leaf)
        call = self._call(model)
        starts = self._processes.gather([call.first_epoch, call.first_step])
        if any(start != starts[0] for start in starts):
            raise ValueError(
                f"The processes begin at different epochs and steps: {starts}. Restore the same "
                "backup on each, from a directory that all of them can read."
            )
        self._backups.check_writable()
        self._custody = Custody(self._store, self._processes, self._fit.is_running, backup)
        if backup and place:
            self._accept(backup.directory, place, model)
        if (earlier := self._custody.earlier) is None:
            return
        self._is_own = is_model_of(earlier, model, place, self._processes)
        arrival = self._arrival(model, call)
        if arrival and (moved := arrival.caught_up(place)):
            self._fit.begin_at(moved.first_epoch, moved.skipped)
            self._first_epoch, self._skipped = moved.first_epoch, moved.skipped
        if self._first_epoch >= call.epochs:  # No batch will come, but a snapshot may be owed.
            run = self._start()
            run.epoch = call.epochs - 1
            self._announce(run, run.save_due(model) or run.save_at_completion(model))

    def _accept(self, folder: str, place: Bookmark, model: keras.Model) -> None:
        """Refuse a restored backup unless it is of the run in the directory."""
        earlier = self._custody.earlier
        if earlier is None or earlier.run_id != place.run_id:
            raise ValueError(
                f"BackupAndRestore has restored '{folder}', which is a backup of another run than "
                f"that in '{self._store}': it was made with '{place.directory}'. Give each run a "
                "backup directory of its own. To start afresh, delete that one and build the "
                "model again."
            )
        if not self._request.save_at_steps:  # Or the backup would hide that the rate was changed.
            rates = installed_rate.float_rates(model.optimizer)
            for variable, rate in zip(rates, self._at_call.rates, strict=False):
                variable.assign(rate)

    def _start(self) -> Run:
        """Begin or resume the run. This waits for the first batch, when any restore is done."""
        model = self._model()
        call = self._call(model)
        arrival = self._arrival(model, call)
        self._run = run = Run(
            self._custody,
            self._backups,
            self._request,
            model,
            call,
            arrival,
            self._before_extra_step,
        )
        self._bookmark = Bookmark(run.run_id, str(self._store), call.first_epoch, call.skipped)
        bookmark.put_on(model.optimizer, self._bookmark)
        if run.is_resumed:
            self._say(f"Resuming the run in '{self._store}' after step {call.first_step}.")
        return run

    def _arrival(self, model: keras.Model, call: FitCall) -> Arrival | None:
        restored = self._has_backup or self._at_call.batches not in (None, call.first_batch)
        if (earlier := self._custody.earlier) is None:
            return None
        return Arrival(earlier, self._request, model, call, restored, self._is_own)

    def _call(self, model: keras.Model) -> FitCall:
        """The call as it stands."""
        return FitCall(
            first_epoch=self._first_epoch,
            epochs=self._fit.epochs,
            first_batch=optimizers.batches_seen(model.optimizer),
            steps_per_epoch=self._fit.steps_per_epoch,
            data_batches=self._fit.data_batches,
            steps_per_execution=model.steps_per_execution,
            batches_per_update=optimizers.batches_per_update(model.optimizer),
            skipped=self._skipped,
        )

    def _announce(self, run: Run, snapshot: Snapshot | None) -> None:
        if snapshot is not None:
            self._say(
                f"Snapshot {snapshot.cycle}/{run.num_snapshots} at step {snapshot.step} (epoch "
                f"{snapshot.epoch}): {self._store.shown(snapshot.file)}"
            )
