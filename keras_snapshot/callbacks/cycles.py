"""Running the cycles of one `fit` call, and saving a snapshot as each one ends."""

import collections
import contextlib
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_snapshot.callbacks import reinitialize, resume
from keras_snapshot.callbacks.backups import Backups
from keras_snapshot.callbacks.resume import Decision, Position
from keras_snapshot.compat import running_fit, trainer_utils
from keras_snapshot.schedules import InstalledRate
from keras_snapshot.store.writer import SnapshotWriter
from keras_snapshot.utils import lora, optimizers

_SHARE_FOR_NOTES = 0.005  # Of the time, for noting the weights at the ends of epochs.


class Cycles:
    """One `fit` call's part in a run, from its first batch to its end.

    Reading the optimizer's count waits for the device, and on JAX copies every variable's handle.
    So executions are counted here, and the true count is read only once a cycle's end may be near.

    Args:
        model: Gives the model with its variables up to date, which on JAX takes time.
        say: Prints a message, if the user wants them.
    """

    def __init__(
        self,
        model: Callable[[], keras.Model],
        writer: SnapshotWriter,
        backups: Backups,
        decision: Decision,
        say: Callable[[str], None],
    ) -> None:
        self._model, self._writer, self._backups, self._say = model, writer, backups, say
        manifest, plan, call = decision.manifest, decision.plan, decision.call
        self._manifest, self._plan = manifest, plan
        self._call, self._whole_call = call, decision.whole_call
        self._optimizer = model().optimizer
        self._may_skip = optimizers.may_skip_steps(self._optimizer)
        # Snapshots beyond the count stay listed until the first of them has been taken again.
        kept = [one for one in manifest.snapshots_of_plan if one.step <= call.first_step]
        last_kept = kept[-1].cycle if kept else manifest.cycles_before
        self._pending = collections.deque(  # Pairs of a cycle and its last step.
            (cycle, end)
            for cycle, end in enumerate(plan.snapshot_steps, manifest.cycles_before + 1)
            if end >= call.first_step and cycle > last_kept
        )
        # The cycle that has just ended. A backup made at its end holds the weights before a redraw.
        just_ended = self._has_just_reached(kept[-1].step) if kept else not decision.is_resumed
        self._redraw_after = last_kept if just_ended else None
        self._has_snapshot, self._is_redraw_checked = bool(kept), False
        self._epoch = call.first_epoch  # The one under way.
        self._executions, self._last_saved_at = 0, -1  # Counts of executions.
        self._slack: float = 0  # The batches that can surely run before a snapshot is due.
        self._logs: dict[str, Any] = {}
        self._last_fingerprint, self._next_note = 0, 0.0
        self._position = Position(
            manifest.run_id, str(writer.directory), call.first_epoch, call.skipped
        )
        self._changes, self._watch = contextlib.ExitStack(), contextlib.ExitStack()

    def begin(self, decision: Decision, sets_rate: bool) -> None:
        """Make the last checks, take the directory, and put the optimizer on its schedule."""
        model, writer, changes = self._model(), self._writer, self._changes
        self._check_redraw(model)
        # Should anything below fail, the next fit undoes these, as it does after an interruption.
        changes.callback(running_fit.retrace, model)
        running_fit.undo_at_next_fit(model, changes, self._before_extra_step)
        writer.manifest, writer.retakes_after = self._manifest, self._call.first_step
        writer.saver.check(model, self._manifest, writer.processes)
        changes.enter_context(self._watch).enter_context(writer.saver.watching(model))
        changes.enter_context(
            trainer_utils.watching_saves(model, lambda: writer.note_weights(model))
        )
        writer.lock()
        if self._manifest.snapshots and model.built:
            with optimizers.finalized(model) if decision.is_resumed else contextlib.nullcontext():
                writer.repair(model)
        with writer.processes.scope():
            if (redrawn := lora.redraw_zero_factors(model)) and self._optimizer.built:
                optimizers.forget(self._optimizer, redrawn)
        if sets_rate and not decision.is_resumed:
            optimizers.begin_cycles(self._optimizer)
        for leaf, schedule in zip(
            optimizers.leaves(self._optimizer), decision.schedules, strict=False
        ):
            InstalledRate(leaf, schedule, self._call.first_step).install(changes)
        running_fit.retrace(model)
        resume.set_position(self._optimizer, self._position)
        if decision.is_resumed:
            self._warn_of_gaps()
            self._say(
                f"Resuming the run in '{writer.directory}' after step {self._call.first_step}."
            )

    def before_epoch(self, epoch: int) -> None:
        self._epoch, self._slack = epoch, 0  # A callback may have used the optimizer.

    def before_execution(self, batch: int) -> None:
        if self._slack < self._call.steps_per_execution or self._redraw_after:
            self._save_if_due(next_batch=batch)
            self._redraw_if_due()
        self._executions += 1
        self._slack -= self._call.steps_per_execution
        self._position.executions += 1
        self._position.is_reloaded = False  # What a callback loads is the run's.

    def after_execution(self) -> None:
        if self._slack <= 0:
            self._save_if_due()

    def after_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        self.after_execution()
        if epoch + 1 == self._call.epochs:
            self._save_after_skipped_steps()
        self._logs, model = dict(logs), self._model()
        if self._last_saved_at == self._executions:  # Now with the results of validation.
            self._writer.set_last_metrics(logs)
        elif not self._writer.processes.are_several:  # They would not agree on when there is time.
            self._note_weights_if_cheap(model)
        self._position.epoch, self._position.executions = epoch + 1, 0
        logs.update(optimizers.rates_to_log(model.optimizer))

    def save_owed_snapshot(self) -> None:
        """For a call that has no batch left to run."""
        self._epoch = self._call.epochs - 1
        if not self._save_if_due():
            self._save_after_skipped_steps()

    def end_training(self) -> None:
        """Undo all changes to the model, and note its weights if the run may go on."""
        model = self._model()
        self.after_execution()
        if self._executions:
            self._backups.bring_up_to_date()
        self._changes.close()
        resume.set_position(model.optimizer, self._position if self._pending else None)
        self._position.is_interrupted = self._position.is_reloaded = False
        if self._pending and self._executions:
            self._last_fingerprint = found = self._writer.inspect(model).fingerprint
            self._writer.processes.on_chief(lambda: self._writer.note_weights(model, found))

    def finish(self) -> None:
        """Once other callbacks have had their say, keep the weights of a fit that was cut short."""
        model = self._model()
        self._warn_if_short(model)
        has_any = self._has_snapshot or self._manifest.cycles_before
        if self._pending and self._executions and (model.stop_training or not has_any):
            self._save_last_weights(model, self._pending[0][0])
        self._writer.set_status("stopped")  # Unless it has met its plan.

    def _before_extra_step(self) -> None:
        """Another callback is about to take a step, which counts as any other does."""
        self._save_if_due()
        self._redraw_if_due()
        self._slack = 0

    def _save_if_due(self, next_batch: int | None = None) -> bool:
        """Read the optimizer's count, and save if a cycle has ended or is about to be overrun.

        `next_batch` is the number, within its epoch, of a batch that is about to run.
        """
        model, call, pending = self._model(), self._call, self._pending
        if model.optimizer is not self._optimizer:
            raise ValueError(
                "The model was compiled with another optimizer during `fit`, and that one does not "
                "follow SnapshotCheckpoint's cycles. Keep the optimizer, or use two `fit` calls."
            )
        seen, ran = optimizers.batches_seen(model.optimizer), call.batches_in(self._executions)
        if self._executions == 1:
            self._after_first_execution(model, seen)
        if seen > call.first_batch + ran:
            self._writer.note_extra_steps()
        # After skipped steps an execution may run over the end, and then this is the last chance.
        coming = 0 if next_batch is None else call.batches_in(self._executions + 1) - ran
        step, next_step = (count // call.batches_per_update for count in (seen, seen + coming))
        is_due = pending and (step >= pending[0][1] or next_step > pending[0][1])
        cycle = pending.popleft()[0] if is_due else None
        end = pending[0][1] * call.batches_per_update if pending else math.inf
        # After the first execution look again, since a model that `fit` builds exists only then.
        self._slack = end - seen if self._executions else 0
        if cycle is None:
            return False
        self._redraw_after = cycle
        return self._save(model, cycle, between_epochs=next_batch == 0)

    def _save_after_skipped_steps(self) -> None:
        """At the call's end, save the snapshot that loss scaling has put out of reach."""
        model, planned_end = self._model(), self._whole_call.last_step
        if not (self._may_skip and self._pending) or self._last_saved_at == self._executions:
            return
        if model.stop_training and self._executions != self._call.executions:
            return
        if planned_end is None:  # The data's length was unknown, but every batch has been counted.
            planned_end = self._call.step_after(self._executions)
        if self._pending[0][1] <= planned_end:
            self._save(model, self._pending.popleft()[0])

    def _save(self, model: keras.Model, cycle: int, between_epochs: bool = False) -> bool:
        # Between epochs the weights are still the last epoch's, but Keras has reset the metrics.
        epoch = self._epoch if between_epochs else self._epoch + 1
        logs = model.get_metrics_result() if self._executions and not between_epochs else {}
        self._begin_writing(model)
        if self._pending and not self._has_snapshot:
            self._backups.ensure_one()
        with optimizers.finalized(model):
            found = self._writer.inspect(model)
            snapshot = self._writer.add(model, found, cycle, self._step(model), epoch, logs)
        if snapshot is not None:
            self._last_saved_at, self._has_snapshot = self._executions, True
            self._say(
                f"Snapshot {cycle}/{self._manifest.num_cycles} at step {snapshot.step} (epoch "
                f"{epoch}): {self._writer.directory.shown(snapshot.file)}"
            )
        return snapshot is not None

    def _save_last_weights(self, model: keras.Model, cycle: int) -> None:
        self._begin_writing(model)
        snapshots, found = self._manifest.snapshots, self._writer.inspect(model)
        if any(one.ends_cycle and one.cycle >= cycle for one in snapshots):
            return  # A resume has not yet caught up with those, which are worth more.
        if any(one.fingerprint == found.fingerprint for one in snapshots[-1:]):
            return
        # `EarlyStopping` may have brought back the weights of an earlier epoch.
        logs = self._logs if found.fingerprint == self._last_fingerprint else {}
        step, epoch = self._step(model), self._epoch + 1
        if last := self._writer.add(model, found, cycle, step, epoch, logs, ends_cycle=False):
            self._say(
                f"Training ended at step {step} (epoch {epoch}), before snapshot "
                f"{cycle}/{self._manifest.num_cycles}. Its last weights stand in for that one: "
                f"{self._writer.directory.shown(last.file)}"
            )

    def _after_first_execution(self, model: keras.Model, batches: int) -> None:
        if batches == self._call.first_batch and not self._may_skip:
            raise ValueError(
                "SnapshotCheckpoint follows `model.optimizer`, which this model's `train_step` "
                "does not use. Pass the optimizer that should cycle to `keras.Model.compile`."
            )
        self._check_redraw(model)
        self._begin_writing(model)

    def _begin_writing(self, model: keras.Model) -> None:
        """What the directory held is left alone until the model has taken a step."""
        self._watch.close()
        self._writer.begin(model)

    def _note_weights_if_cheap(self, model: keras.Model) -> None:
        """For a resume from weights that the user has kept unseen, as with `get_weights`."""
        if (start := time.monotonic()) >= self._next_note:
            self._writer.note_weights(model)
            self._next_note = start + (time.monotonic() - start) / _SHARE_FOR_NOTES

    def _check_redraw(self, model: keras.Model) -> None:
        """A model that `fit` builds can be checked only after its first step."""
        if self._plan.reinitialize is not None and model.built and not self._is_redraw_checked:
            reinitialize.check(model, self._plan.reinitialize)
            self._is_redraw_checked = True

    def _redraw_if_due(self) -> None:
        """Before a new cycle's first batch, draw the chosen layers afresh."""
        cycle, self._redraw_after = self._redraw_after, None
        if cycle and self._pending and (choice := self._plan.reinitialize):
            with self._writer.processes.scope():
                reinitialize.redraw(self._model(), choice, self._manifest.seed, cycle)

    def _warn_of_gaps(self) -> None:
        listed = {one.cycle for one in self._manifest.snapshots} | dict(self._pending).keys()
        if gaps := sorted(set(range(1, self._manifest.num_cycles + 1)) - listed):
            warnings.warn(
                f"The run in '{self._writer.directory}' has no snapshots {gaps}, and this fit "
                "resumes it after their steps. To take them again, resume from an earlier "
                "checkpoint.",
                stacklevel=2,
            )

    def _warn_if_short(self, model: keras.Model) -> None:
        missed = [cycle for cycle, step in self._pending if step <= (self._call.last_step or step)]
        if missed and not model.stop_training:
            cause = "loss scaling skipped steps" if self._may_skip else "the data ran out"
            warnings.warn(
                f"SnapshotCheckpoint did not reach snapshots {missed} of "
                f"{self._manifest.num_cycles}: {cause}, and this fit ended at step "
                f"{self._step(model)}.",
                stacklevel=2,
            )

    def _has_just_reached(self, step: int) -> bool:
        """Whether the call begins where the run first got control at `step`."""
        whole = self._whole_call
        batches = whole.first_batch + whole.batches_in(whole.executions_to(step))
        return self._call.first_step == step and self._call.first_batch <= batches

    def _step(self, model: keras.Model) -> int:
        return optimizers.batches_seen(model.optimizer) // self._call.batches_per_update
