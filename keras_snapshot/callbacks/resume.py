"""Deciding what a `fit` call does with the run that its directory already holds.

It *resumes* that run if it has the run's own model and plan, and an optimizer that is part of the
way through. It *extends* a finished run if it has the last weights and asks for more cycles.
Otherwise it is a *new* run, which replaces snapshots only under `overwrite=True`. A call that sets
out to resume and cannot is refused, whatever `overwrite` says.

`Resume` acts twice: `after_restore` moves the call on to the batch at which the run stopped, and
`decide`, at the first batch, picks one of the three.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self

import keras

from keras_snapshot.callbacks import planning, reinitialize
from keras_snapshot.callbacks.backups import Backups, Notes, check_backup_is_of_run
from keras_snapshot.callbacks.planning import FitCall, Options, make_plan
from keras_snapshot.compat.distribution import Processes
from keras_snapshot.compat.running_fit import RunningFit
from keras_snapshot.schedules import CyclicSchedule, float_rates, uninstall
from keras_snapshot.store.manifest import Manifest, Plan, Snapshot
from keras_snapshot.store.writer import SnapshotWriter
from keras_snapshot.utils import comparing, optimizers

_POSITION = "keras_snapshot_position"  # The attribute of an optimizer.
_BACKUP_KEY = "bookmark"  # In the notes of a backup.
_START_AFRESH = "To start afresh, use a new directory"
_OTHER_WEIGHTS = "this model has weights that the run never saved, so it may be another model"


@dataclasses.dataclass
class Position:
    """A place in a run, kept in backups and on the optimizer. The count alone may not tell it."""

    run_id: str
    directory: str
    epoch: int
    executions: int  # Those of `epoch` that have run.
    is_interrupted: bool = True  # If not, its `fit` returned, with snapshots still to come.
    is_reloaded: bool = False  # Whether a file has been loaded over the model since.


def position_of(optimizer: keras.Optimizer) -> Position | None:
    """Where a `fit` that did not finish its run has left `optimizer`."""
    position: Position | None = vars(optimizer).get(_POSITION)
    return position


def set_position(optimizer: keras.Optimizer, position: Position | None) -> None:
    def load_own_variables(store: Any) -> None:
        if (own := position_of(optimizer)) is not None:
            own.is_reloaded = True
        type(optimizer).load_own_variables(optimizer, store)

    vars(optimizer).update({_POSITION: position, "load_own_variables": load_own_variables})
    if position is None:
        del vars(optimizer)["load_own_variables"]


@dataclasses.dataclass(frozen=True)
class BeforeRestore:
    """The optimizer as `fit` was given it. A `CallbackList` leaves its count unknown."""

    batches: int | None
    rates: list[float]

    @classmethod
    def of(cls, optimizer: keras.Optimizer, is_in_fit: bool) -> Self:
        rates = [float(rate.numpy()) for rate in float_rates(optimizer)]
        return cls(optimizers.batches_seen(optimizer) if is_in_fit else None, rates)


@dataclasses.dataclass(frozen=True)
class Decision:
    """What a `fit` call is to do."""

    manifest: Manifest
    plan: Plan
    schedules: list[CyclicSchedule]  # To install, one for each optimizer that has a float rate.
    call: FitCall
    whole_call: FitCall  # The call, wound back to where the plan began.
    is_resumed: bool


class Resume:
    """Places one `fit` call within the run that `writer` finds.

    Attributes:
        first_epoch: The epoch that the call begins with, as far as that is known.
    """

    def __init__(
        self, fit: RunningFit, writer: SnapshotWriter, options: Options, before: BeforeRestore
    ) -> None:
        self._fit, self._writer, self._options, self._before = fit, writer, options, before
        self.first_epoch = self._skipped = 0
        self._has_backup = self._is_own_model = False

    @contextlib.contextmanager
    def backup_notes(self) -> Iterator[Notes]:
        """The scope in which a backup is written. It gives what `after_restore` will read."""
        position = position_of(self._fit.model.optimizer)
        plain = position and {**vars(position), "is_reloaded": False}
        with self._writer.saving() as manifest:
            yield {_BACKUP_KEY: plain, "manifest": manifest}

    def after_restore(self, model: keras.Model, processes: Processes, backups: Backups) -> None:
        """Open the directory, and have a resume begin at the batch at which its run stopped."""
        folder, notes = backups.restored() or (None, {})
        self._has_backup = folder is not None
        saved = Position(**notes[_BACKUP_KEY]) if notes.get(_BACKUP_KEY) else None
        position = saved if self._has_backup else position_of(model.optimizer)
        if saved:
            self._fit.begin_with(saved.epoch)
        self.first_epoch = self._fit.first_epoch
        uninstall(model.optimizer)
        call = self._call(model)
        starts = processes.gather([call.first_epoch, call.first_step])
        if any(start != starts[0] for start in starts):
            raise ValueError(
                f"The processes begin at different epochs and steps: {starts}. Restore the same "
                "backup on each, from a directory that all of them can read."
            )
        backups.check_writable()
        copy = (notes["manifest"], saved.directory) if saved and notes.get("manifest") else None
        self._writer.open(processes, self._fit.is_running, copy)
        if saved:
            self._accept_backup(str(folder), saved, model)
        self._is_own_model = self._is_model_of_run(model, position)
        if (match := self._match(model, call)) and (moved := match.caught_up(position)):
            self._fit.begin_at(moved.first_epoch, moved.skipped)
            self.first_epoch, self._skipped = moved.first_epoch, moved.skipped

    def decide(self, model: keras.Model) -> Decision:
        """Resume, extend or begin a run, or raise. This waits until any restore is done."""
        options, writer, call = self._options, self._writer, self._call(model)
        match = self._match(model, call)
        if match and not match.why_not_a_resume:
            manifest, whole = dataclasses.replace(match.earlier), match.whole_call
            plan, schedules = make_plan(options, model.optimizer, whole, manifest.cycles_before)
            if not optimizers.may_skip_steps(model.optimizer):
                planning.check_control(options, plan.snapshot_steps, call)
            return Decision(manifest, plan, schedules, call, whole, is_resumed=True)
        if not match and writer.earlier and writer.earlier.snapshots and not options.overwrite:
            saver = "an EnsembleCheckpoint" if writer.earlier.selection else "a SnapshotWriter"
            raise writer.occupied(f"{saver} saved them")
        finished = match.run_to_extend() if match else None
        plan, schedules = make_plan(
            options, model.optimizer, call, finished.num_cycles if finished else 0
        )
        planning.check_new_run(options, plan.snapshot_steps, call)
        if finished and finished.plan:
            plans = [*finished.earlier_plans, finished.plan]
            manifest = dataclasses.replace(finished, plan=plan, earlier_plans=plans)
        else:
            manifest = writer.new_manifest(model, plan, reinitialize.new_seed())
            manifest.weighs_by_loss = options.member_weights == "auto"
        return Decision(manifest, plan, schedules, call, call, is_resumed=False)

    def _accept_backup(self, folder: str, saved: Position, model: keras.Model) -> None:
        check_backup_is_of_run(self._writer, folder, saved.run_id, saved.directory)
        if not self._options.save_at_steps:  # Or the backup would hide that the rate was changed.
            rates = float_rates(model.optimizer)
            for variable, rate in zip(rates, self._before.rates, strict=False):
                variable.assign(rate)

    def _is_model_of_run(self, model: keras.Model, position: Position | None) -> bool:
        """By its optimizer's or its backup's word, or else by its weights."""
        if (earlier := self._writer.earlier) is None:
            return False
        if position and position.run_id == earlier.run_id and not position.is_reloaded:
            return True
        if earlier.has_had(self._writer.inspect(model).fingerprint):
            return True
        if earlier.checkpoints is not None or earlier.has_met_plan:
            return False
        # The first release noted no weights. A model is taken at its word if that deletes nothing.
        return all(one.step <= self._call(model).first_step for one in earlier.snapshots_of_plan)

    def _match(self, model: keras.Model, call: FitCall) -> "_Match | None":
        if (earlier := self._writer.earlier) is None or earlier.plan is None:
            return None
        restored = self._has_backup or self._before.batches not in (None, call.first_batch)
        found = self._writer, earlier, earlier.plan
        return _Match(*found, self._options, model, call, restored, self._is_own_model)

    def _call(self, model: keras.Model) -> FitCall:
        return FitCall(
            first_epoch=self.first_epoch,
            epochs=self._fit.epochs,
            first_batch=optimizers.batches_seen(model.optimizer),
            steps_per_epoch=self._fit.steps_per_epoch,
            data_batches=self._fit.data_batches,
            steps_per_execution=model.steps_per_execution,
            batches_per_update=optimizers.batches_per_update(model.optimizer),
            skipped=self._skipped,
        )


@dataclasses.dataclass
class _Match:
    """How a `fit` call compares with the run `earlier`, whose latest plan is `plan`."""

    writer: SnapshotWriter
    earlier: Manifest
    plan: Plan
    options: Options
    model: keras.Model
    call: FitCall
    restored: bool  # Whether a callback has set the optimizer's count since `fit` was called.
    is_own_model: bool

    @property
    def whole_call(self) -> FitCall:
        """The call, wound back to where the earlier run's plan began."""
        return dataclasses.replace(
            self.call,
            first_epoch=self.plan.first_epoch,
            first_batch=self.plan.first_batch,
            skipped=0,
        )

    @functools.cached_property
    def why_not_a_resume(self) -> str | None:
        return self._mismatch or (None if self.is_own_model else _OTHER_WEIGHTS)

    def caught_up(self, position: Position | None) -> FitCall | None:
        """The call, moved on to the very batch at which the run stopped, if it resumes the run.

        `position` is that of a restored backup, or else of an optimizer that was interrupted.
        """
        call, earlier, whole = self.call, self.earlier, self.whole_call
        if position and not (position.is_interrupted and position.run_id == earlier.run_id):
            position = None
        place = None
        if earlier.has_extra_steps or optimizers.may_skip_steps(self.model.optimizer):
            if position is None:
                return None
            place = position.epoch, position.executions
        moved = whole.from_batch(call.first_batch, place)
        if moved is None or moved.first_epoch < call.first_epoch:
            return None
        if (whole.last_step or 0) < self.plan.snapshot_steps[-1]:
            return None  # The plan is spread over several calls.
        # In the first epoch `initial_epoch` says nothing, so it takes a run that was cut short.
        named_by_user = moved.first_epoch == call.first_epoch and (
            call.first_epoch > whole.first_epoch
            or not (earlier.has_met_plan or self.options.save_at_steps)
        )
        if not (self.restored or position or named_by_user):
            return None
        return None if dataclasses.replace(self, call=moved).why_not_a_resume else moved

    def run_to_extend(self) -> Manifest | None:
        """For a call that is no resume: the run that it extends, or `None` if it replaces it."""
        earlier = self.earlier
        if not earlier.has_met_plan:
            self._refuse_failed_resume()
        newest_cycle = max((one.cycle for one in earlier.snapshots), default=0)
        if earlier.earlier_plans and newest_cycle <= earlier.cycles_before:  # It never began.
            *plans, plan = earlier.earlier_plans
            earlier = dataclasses.replace(earlier, plan=plan, earlier_plans=plans)
        if self.options.overwrite or not earlier.snapshots:
            return None
        advice = ""
        if earlier.has_met_plan and not self._change_of_model:
            newest = earlier.snapshots[-1]
            if not self._has_weights_of(newest):
                path = self.writer.directory.shown(newest.file)
                advice = f" To extend that run, load the weights of {path} first."
            elif self._adds_cycles(earlier):
                return earlier
            else:
                advice = f" To extend that run, ask for more than its {newest.cycle} snapshots."
        raise self.writer.occupied(str(self.why_not_a_resume), advice)

    @functools.cached_property
    def _mismatch(self) -> str | None:
        call, earlier = self.call, self.earlier
        if call.first_batch <= self.plan.first_batch:
            return f"the optimizer is at step {call.first_step}, not past that run's start"
        finished = earlier.has_met_plan
        end = earlier.snapshots[-1].step if finished else self.plan.snapshot_steps[-1]
        # A backup may be as new as the run's last step.
        if finished and call.first_step >= end and not self.restored:
            return "that run has finished"
        if call.first_step > end and not self.restored:
            return f"that run ends at step {end}, and the optimizer is at step {call.first_step}"
        if self._change_of_plan:
            return self._change_of_plan
        if self._falls_short():
            return "the optimizer is behind the epoch that this fit begins with"
        if not self.restored and (finished or not self.options.save_at_steps) and self._overruns():
            done = (call.first_batch - self.plan.first_batch) // (call.steps_per_epoch or 1)
            return (
                f"it would go on to step {call.last_step}, and that run ends at step {end} (if it "
                f"should resume, pass initial_epoch={self.plan.first_epoch + done} to fit)"
            )
        return self._change_of_model and f"this model is not that run's: {self._change_of_model}"

    def _refuse_failed_resume(self) -> None:
        """Raise if the call sets out to resume. `overwrite` is no licence to delete that run."""
        call, plan = self.call, self.plan
        if self._change_of_model:
            return
        problem = f"This fit cannot resume the run in '{self.writer.directory}'"
        lost = call.first_batch <= plan.first_batch or self._falls_short()
        if lost and call.first_epoch > plan.first_epoch and not self._change_of_plan:
            due = dataclasses.replace(self.whole_call, epochs=call.first_epoch).last_step
            can_assign = due is not None and call.batches_per_update == 1
            raise ValueError(
                f"{problem}: it has initial_epoch={call.first_epoch}, but the optimizer is at step "
                f"{call.first_step}, so it has lost its count. Restore the optimizer with the "
                "weights, through BackupAndRestore or load_model, and do not compile again"
                + (f"; or call model.optimizer.iterations.assign({due})" if can_assign else "")
                + f". {_START_AFRESH}."
            )
        by_hand = call.first_epoch > plan.first_epoch and call.first_step <= plan.snapshot_steps[-1]
        tries = self.restored or (by_hand and self.earlier.snapshots)
        if tries and call.first_batch > plan.first_batch and self._change_of_plan:
            raise ValueError(
                f"{problem}: {self._change_of_plan}. Put the rate, the epochs, the batch size and "
                "the callback's arguments back as they were; a finished run can then be extended. "
                f"{_START_AFRESH}, and delete any backup."
            )
        if self.earlier.snapshots and self.is_own_model and call.first_epoch > plan.first_epoch:
            raise ValueError(f"{problem}: {self._mismatch}. {_START_AFRESH}.")
        if self.earlier.snapshots and not self._mismatch:
            raise ValueError(
                f"{problem}: {_OTHER_WEIGHTS}. Restore one that Keras saved during that run, "
                f"through BackupAndRestore or load_model. {_START_AFRESH}."
            )

    @functools.cached_property
    def _change_of_plan(self) -> str | None:
        stored, differs = self.plan, "its schedule or its steps differ from this fit's"
        plan = self._plan(self.whole_call, self.earlier.cycles_before)
        if plan is None or plan == stored:
            return None if plan else differs
        name = next(name for name in vars(plan) if vars(plan)[name] != vars(stored)[name])
        return f"{differs} ({name}: {vars(stored)[name]} then, and {vars(plan)[name]} now)"

    @functools.cached_property
    def _change_of_model(self) -> str | None:
        return comparing.difference(self.earlier.architecture or [], self.model, self.is_own_model)

    def _plan(self, call: FitCall, cycles_before: int) -> Plan | None:
        try:
            return make_plan(self.options, self.model.optimizer, call, cycles_before)[0]
        except ValueError:
            return None

    def _falls_short(self) -> bool:
        """Whether the call's epochs would have finished the plan, but not from this count."""
        if optimizers.may_skip_steps(self.model.optimizer) or self.call.last_step is None:
            return False
        return self.call.last_step < self.plan.snapshot_steps[-1] == self.whole_call.last_step

    def _overruns(self) -> bool:
        """Whether the call brings a budget of its own, and not just what the run had left."""
        call, plan = self.call, self.plan
        has_moved = call.first_epoch > plan.first_epoch or call.skipped
        if call.last_step is None or (self.earlier.has_extra_steps and has_moved):
            return False
        end = max(self.whole_call.last_step or 0, plan.snapshot_steps[-1])
        # A model that was saved in mid-epoch may have to replay that epoch.
        replayed = (call.steps_per_epoch or 0) * (call.first_epoch > plan.first_epoch)
        return (call.last_step - end) * call.batches_per_update > replayed

    def _has_weights_of(self, newest: Snapshot) -> bool:
        if self.restored and self.is_own_model and self.call.first_step >= newest.step:
            return True  # A backup holds the weights from before any averaging.
        return self.writer.inspect(self.model).fingerprint == newest.fingerprint

    def _adds_cycles(self, finished: Manifest) -> bool:
        if self.options.num_snapshots and self.options.num_snapshots > finished.num_cycles:
            return True  # If that cannot be planned, the run's start says why.
        return self._plan(self.call, finished.num_cycles) is not None
