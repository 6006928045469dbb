"""One `fit` call's part in a run, from its first batch to its end."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_snapshot.ground import lora, objectives
from keras_snapshot.store.manifest import Manifest, Plan, Snapshot
from keras_snapshot.training import installed_rate, optimizers, plan_checks, restarts
from keras_snapshot.training.backups import Backups
from keras_snapshot.training.custody import Custody
from keras_snapshot.training.fit_call import FitCall
from keras_snapshot.training.planning import make_plan
from keras_snapshot.training.progress import Progress
from keras_snapshot.training.recorder import Recorder
from keras_snapshot.training.request import Request
from keras_snapshot.training.resuming import Arrival


class Run:
    """Begins, resumes or extends a run, and saves each snapshot when it is due."""

    def __init__(
        self,
        custody: Custody,
        backups: Backups,
        request: Request,
        model: keras.Model,
        fit: FitCall,
        arrival: Arrival | None,
        before_extra_step: Callable[[], None],
    ) -> None:
        self._backups, self._processes = backups, custody.processes
        self._may_skip = optimizers.may_skip_steps(model.optimizer)
        self._optimizer = model.optimizer
        self.is_resumed = arrival is not None and not arrival.why_not_a_resume
        if arrival and self.is_resumed:
            manifest, self._whole_fit = dataclasses.replace(arrival.earlier), arrival.whole_fit
            plan, schedules = make_plan(
                request, model.optimizer, self._whole_fit, manifest.cycles_before
            )
            if not self._may_skip:
                plan_checks.check_control(request, plan.snapshot_steps, fit)
        else:
            finished, self._whole_fit = arrival.run_to_extend(custody) if arrival else None, fit
            before = finished.num_cycles if finished else 0
            plan, schedules = make_plan(request, model.optimizer, fit, before)
            plan_checks.check_new_run(request, plan.snapshot_steps, fit)
            manifest = _extended(finished, plan) if finished else self._new_manifest(model, plan)

        # A model that `fit` builds can be checked only after its first step.
        self._unchecked_choice = plan.reinitialize
        self._check_restart(model)

        self.run_id, self.num_snapshots = manifest.run_id, manifest.num_cycles
        # Snapshots beyond the count stay listed until the first of them has been taken again.
        kept = [one for one in manifest.snapshots_of_plan if one.step <= fit.first_step]
        self._has_snapshot, self._cycles_before = bool(kept), manifest.cycles_before
        self._logs: dict[str, Any] = {}
        self._fingerprint = 0
        last_kept = kept[-1].cycle if kept else manifest.cycles_before
        cycles = enumerate(plan.snapshot_steps, manifest.cycles_before + 1)
        ahead = [(cycle, end) for cycle, end in cycles if end >= fit.first_step]
        self.progress = Progress(fit, [pair for pair in ahead if pair[0] > last_kept])
        self._recorder = Recorder(custody, manifest, request, fit.first_step)
        backups.writing = self._recorder.backing_up
        self._last_saved_at = -1  # A count of executions.
        self.epoch = fit.first_epoch  # The one under way.
        # The cycle that has just ended. A backup made at its end holds the weights before a redraw.
        just_ended = self._has_just_reached(kept[-1].step) if kept else not self.is_resumed
        self.restart_after = last_kept if just_ended else None

        # Should anything below fail, the next fit undoes these, as it does after an interruption.
        self._changes = contextlib.ExitStack()
        self._changes.callback(installed_rate.retrace, model)
        installed_rate.undo_at_next_fit(model, self._changes, before_extra_step)
        self._recorder.prepare(model, self._changes)
        custody.claim()
        self._recorder.save_lost_snapshot(model, self.is_resumed)
        if self.is_resumed:
            self._warn_of_gaps(manifest, custody)
        with self._processes.scope():
            if (revived := lora.revive(model)) and model.optimizer.built:
                optimizers.forget(model.optimizer, revived)
        if not (self.is_resumed or request.save_at_steps):
            optimizers.begin_cycles(model.optimizer)
        for leaf, schedule in zip(optimizers.leaves(model.optimizer), schedules, strict=False):
            installed_rate.InstalledRate(leaf, schedule, fit.first_step).install(self._changes)
        installed_rate.retrace(model)

    def save_due(self, model: keras.Model, next_batch: int | None = None) -> Snapshot | None:
        """Read the optimizer's count, and save if a cycle has ended or is about to be overrun.

        `next_batch` is the number, within its epoch, of a batch that is about to run.
        """
        if model.optimizer is not self._optimizer:
            raise ValueError(
                "The model was compiled with another optimizer during `fit`, and that one does not "
                "follow SnapshotCheckpoint's cycles. Keep the optimizer, or use two `fit` calls."
            )
        batches = optimizers.batches_seen(model.optimizer)
        if self.progress.executions == 1:
            self._after_first_execution(model, batches)
        fit = self.progress.fit
        if batches > fit.first_batch + fit.batches_in(self.progress.executions):
            self._recorder.record_extra_steps()
        cycle = self.progress.take_due(batches, about_to_run=next_batch is not None)
        if cycle is None:
            return None
        self.restart_after = cycle
        return self._save(model, cycle, between_epochs=next_batch == 0)

    def restart_if_due(self, model: keras.Model) -> None:
        """Before a new cycle's first batch, draw the chosen layers afresh."""
        cycle, self.restart_after = self.restart_after, None
        manifest = self._recorder.manifest
        if cycle and self.progress.pending and manifest.plan.reinitialize:
            with self._processes.scope():
                restarts.redraw(model, manifest.plan.reinitialize, manifest.seed, cycle)

    def save_at_completion(self, model: keras.Model) -> Snapshot | None:
        """Save the snapshot that would be due if loss scaling had not skipped steps."""
        progress, planned_end = self.progress, self._whole_fit.last_step
        if not (self._may_skip and progress.pending) or self._last_saved_at == progress.executions:
            return None
        if model.stop_training and progress.executions != progress.fit.executions:
            return None
        cycle, step = progress.pending[0]
        if planned_end is None:  # The data's length was unknown, but every batch has been counted.
            planned_end = progress.fit.step_after(progress.executions)
        if step > planned_end:
            return None
        progress.pending.popleft()
        return self._save(model, cycle)

    def after_epoch(self, model: keras.Model, logs: dict[str, Any]) -> None:
        """Add the epoch's validation results to a snapshot of its last step."""
        self._logs = dict(logs)
        if self._last_saved_at == self.progress.executions:
            self._recorder.complete_metrics(logs)
        elif not self._processes.are_several:  # They would not agree on when there is time.
            self._recorder.checkpoints.after_epoch(model)

    def give_back(self, model: keras.Model) -> None:
        """At the end of training, undo all changes, and note the weights if the run may go on."""
        self._changes.close()
        if self.progress.pending and self.progress.executions:
            self._fingerprint = self._recorder.fingerprint(model)
            self._processes.on_chief(lambda: self._recorder.record_checkpoint(self._fingerprint))

    def finish(self, model: keras.Model) -> Snapshot | None:
        """Once other callbacks have had their say, keep the weights of a fit that was cut short."""
        self._warn_if_short(model)
        progress, has_any = self.progress, self._has_snapshot or self._cycles_before
        if not (progress.pending and progress.executions) or (has_any and not model.stop_training):
            return None
        # `EarlyStopping` may have brought back the weights of an earlier epoch.
        logs = self._logs if self._recorder.fingerprint(model) == self._fingerprint else {}
        cycle = progress.pending[0][0]
        return self._recorder.save_last_weights(
            model, cycle, self._step(model), self.epoch + 1, logs
        )

    def _warn_of_gaps(self, manifest: Manifest, custody: Custody) -> None:
        listed = {one.cycle for one in manifest.snapshots} | dict(self.progress.pending).keys()
        if gaps := sorted(set(range(1, self.num_snapshots + 1)) - listed):
            warnings.warn(
                f"The run in '{custody.directory}' has no snapshots {gaps}, and this fit resumes "
                "it after their steps. To take them again, resume from an earlier checkpoint.",
                stacklevel=2,
            )

    def _warn_if_short(self, model: keras.Model) -> None:
        planned_end = self.progress.fit.last_step
        missed = [cycle for cycle, step in self.progress.pending if step <= (planned_end or step)]
        if missed and not model.stop_training:
            cause = "loss scaling skipped steps" if self._may_skip else "the data ran out"
            warnings.warn(
                f"SnapshotCheckpoint did not reach snapshots {missed} of {self.num_snapshots}: "
                f"{cause}, and this fit ended at step {self._step(model)}.",
                stacklevel=2,
            )

    def _has_just_reached(self, step: int) -> bool:
        """Whether the call begins where the run first got control at `step`."""
        fit, whole = self.progress.fit, self._whole_fit
        batches = whole.first_batch + whole.batches_in(whole.executions_to(step))
        return fit.first_step == step and fit.first_batch <= batches

    def _new_manifest(self, model: keras.Model, plan: Plan) -> Manifest:
        compiled = objectives.to_json(objectives.of_model(model))
        manifest = Manifest(plan, compiled, restarts.new_seed(), checkpoints=[])
        seed, run_id = self._processes.on_chief(lambda: (manifest.seed, manifest.run_id))
        return dataclasses.replace(manifest, seed=seed, run_id=run_id)

    def _after_first_execution(self, model: keras.Model, batches: int) -> None:
        if batches == self.progress.fit.first_batch and not self._may_skip:
            raise ValueError(
                "SnapshotCheckpoint follows `model.optimizer`, which this model's `train_step` "
                "does not use. Pass the optimizer that should cycle to `keras.Model.compile`."
            )
        self._check_restart(model)
        self._recorder.open(model)

    def _check_restart(self, model: keras.Model) -> None:
        if self._unchecked_choice is not None and model.built:
            restarts.check(model, self._unchecked_choice)
            self._unchecked_choice = None

    def _save(
        self, model: keras.Model, cycle: int, between_epochs: bool = False
    ) -> Snapshot | None:
        # Between epochs the weights are still the last epoch's, but Keras has reset the metrics.
        epoch = self.epoch if between_epochs else self.epoch + 1
        has_logs = self.progress.executions and not between_epochs
        logs = model.get_metrics_result() if has_logs else {}
        if self.progress.pending and not self._has_snapshot:
            self._recorder.open(model)
            self._backups.ensure_one()
        snapshot = self._recorder.save(model, cycle, self._step(model), epoch, logs)
        if snapshot is not None:
            self._last_saved_at, self._has_snapshot = self.progress.executions, True
        return snapshot

    def _step(self, model: keras.Model) -> int:
        return optimizers.batches_seen(model.optimizer) // self.progress.fit.batches_per_update


def _extended(finished: Manifest, plan: Plan) -> Manifest:
    plans = [*finished.earlier_plans, finished.plan]
    return dataclasses.replace(finished, plan=plan, earlier_plans=plans)
