"""Telling a resumed run from an extended one, and both from a new one."""

import dataclasses
import functools

import keras

from keras_snapshot.ground import architecture, weights
from keras_snapshot.ground.backend.distribution import Processes
from keras_snapshot.store.manifest import Manifest, Plan
from keras_snapshot.training import optimizers
from keras_snapshot.training.bookmark import Bookmark
from keras_snapshot.training.custody import Custody
from keras_snapshot.training.fit_call import FitCall
from keras_snapshot.training.planning import make_plan
from keras_snapshot.training.request import Request

_START_AFRESH = "To start afresh, use a new directory"
_OTHER_WEIGHTS = "this model has weights that the run never saved, so it may be another model"


def is_model_of(
    earlier: Manifest, model: keras.Model, bookmark: Bookmark | None, processes: Processes
) -> bool:
    """Whether `model` is the run's: by its optimizer's or its backup's word, or by its weights."""
    if bookmark and bookmark.run_id == earlier.run_id and not bookmark.is_reloaded:
        return True
    if earlier.has_had(processes.on_chief(lambda: weights.inspect(model)[0], model.weights)):
        return True
    if earlier.checkpoints is not None or earlier.is_finished:
        return False
    # The first release kept no checkpoints. A model is taken at its word if that deletes nothing.
    step = optimizers.batches_seen(model.optimizer) // optimizers.batches_per_update(
        model.optimizer
    )
    return all(one.step <= step for one in earlier.snapshots_of_plan)


@dataclasses.dataclass
class Arrival:
    """A `fit` call that finds the run `earlier` in its directory.

    `restored` says that a callback has set the optimizer's count since `fit` was called, and
    `is_own` that the model is the run's own: see `is_model_of`.
    """

    earlier: Manifest
    request: Request
    model: keras.Model
    fit: FitCall
    restored: bool
    is_own: bool

    @property
    def whole_fit(self) -> FitCall:
        """The call, wound back to where the earlier run's plan began."""
        plan = self.earlier.plan
        return dataclasses.replace(
            self.fit, first_epoch=plan.first_epoch, first_batch=plan.first_batch, skipped=0
        )

    def caught_up(self, bookmark: Bookmark | None) -> FitCall | None:
        """The call, moved on to the very batch at which the run stopped, if it resumes the run.

        `bookmark` is that of a restored backup, or else of an optimizer that was interrupted.
        """
        fit, earlier, whole = self.fit, self.earlier, self.whole_fit
        if bookmark and not (bookmark.is_interrupted and bookmark.run_id == earlier.run_id):
            bookmark = None
        place = None
        if earlier.has_extra_steps or optimizers.may_skip_steps(self.model.optimizer):
            if bookmark is None:
                return None
            place = bookmark.epoch, bookmark.executions
        moved = whole.from_batch(fit.first_batch, place)
        if moved is None or moved.first_epoch < fit.first_epoch:
            return None
        if (whole.last_step or 0) < earlier.plan.snapshot_steps[-1]:
            return None  # The plan is spread over several calls.
        # In the first epoch `initial_epoch` says nothing, so it takes a run that was cut short.
        named_by_user = moved.first_epoch == fit.first_epoch and (
            fit.first_epoch > whole.first_epoch
            or not (earlier.is_finished or self.request.save_at_steps)
        )
        if not (self.restored or bookmark or named_by_user):
            return None
        return None if dataclasses.replace(self, fit=moved).why_not_a_resume else moved

    @functools.cached_property
    def why_not_a_resume(self) -> str | None:
        return self._mismatch or (None if self.is_own else _OTHER_WEIGHTS)

    @functools.cached_property
    def _mismatch(self) -> str | None:
        fit, earlier = self.fit, self.earlier
        if fit.first_batch <= earlier.plan.first_batch:
            return f"the optimizer is at step {fit.first_step}, not past that run's start"
        finished = earlier.is_finished
        end = earlier.snapshots[-1].step if finished else earlier.plan.snapshot_steps[-1]
        # A backup may be as new as the run's last step.
        if finished and fit.first_step >= end and not self.restored:
            return "that run has finished"
        if fit.first_step > end and not self.restored:
            return f"that run ends at step {end}, and the optimizer is at step {fit.first_step}"
        if self._change_of_plan:
            return self._change_of_plan
        if self._falls_short():
            return "the optimizer is behind the epoch that this fit begins with"
        if not self.restored and (finished or not self.request.save_at_steps) and self._overruns():
            done = (fit.first_batch - earlier.plan.first_batch) // (fit.steps_per_epoch or 1)
            return (
                f"it would go on to step {fit.last_step}, and that run ends at step {end} (if it "
                f"should resume, pass initial_epoch={earlier.plan.first_epoch + done} to fit)"
            )
        return self._change_of_model and f"this model is not that run's: {self._change_of_model}"

    def run_to_extend(self, custody: Custody) -> Manifest | None:
        """For a call that is no resume: the run that it extends, or `None` if it replaces it."""
        earlier = self.earlier
        if not earlier.is_finished:
            self._refuse_failed_resume(custody)
        newest_cycle = max((one.cycle for one in earlier.snapshots), default=0)
        if earlier.earlier_plans and newest_cycle <= earlier.cycles_before:  # It never began.
            *plans, plan = earlier.earlier_plans
            earlier = dataclasses.replace(earlier, plan=plan, earlier_plans=plans)
        if self.request.overwrite or not earlier.snapshots:
            return None
        advice = "Use a new directory, or pass overwrite=True to delete them."
        if earlier.is_finished and not self._change_of_model:
            newest = earlier.snapshots[-1]
            if not self._has_weights_of(earlier, custody):
                path = custody.directory.shown(newest.file)
                advice += f" To extend that run, load the weights of {path} first."
            elif self._adds_cycles(earlier):
                return earlier
            else:
                advice += f" To extend that run, ask for more than its {newest.cycle} snapshots."
        raise ValueError(
            f"'{custody.directory}' holds snapshots of another run, which this fit does not "
            f"resume: {self.why_not_a_resume}. {advice}"
        )

    def _refuse_failed_resume(self, custody: Custody) -> None:
        """Raise if the call sets out to resume. `overwrite` is no licence to delete that run."""
        fit, plan = self.fit, self.earlier.plan
        if self._change_of_model:
            return
        problem = f"This fit cannot resume the run in '{custody.directory}'"
        lost = fit.first_batch <= plan.first_batch or self._falls_short()
        if lost and fit.first_epoch > plan.first_epoch and not self._change_of_plan:
            due = dataclasses.replace(self.whole_fit, epochs=fit.first_epoch).last_step
            can_assign = due is not None and fit.batches_per_update == 1
            raise ValueError(
                f"{problem}: it has initial_epoch={fit.first_epoch}, but the optimizer is at step "
                f"{fit.first_step}, so it has lost its count. Restore the optimizer with the "
                "weights, through BackupAndRestore or load_model, and do not compile again"
                + (f"; or call model.optimizer.iterations.assign({due})" if can_assign else "")
                + f". {_START_AFRESH}."
            )
        by_hand = fit.first_epoch > plan.first_epoch and fit.first_step <= plan.snapshot_steps[-1]
        tries = self.restored or (by_hand and self.earlier.snapshots)
        if tries and fit.first_batch > plan.first_batch and self._change_of_plan:
            raise ValueError(
                f"{problem}: {self._change_of_plan}. Put the rate, the epochs, the batch size and "
                "the callback's arguments back as they were; a finished run can then be extended. "
                f"{_START_AFRESH}, and delete any backup."
            )
        if self.earlier.snapshots and self.is_own and fit.first_epoch > plan.first_epoch:
            raise ValueError(f"{problem}: {self._mismatch}. {_START_AFRESH}.")
        if self.earlier.snapshots and not self._mismatch:
            raise ValueError(
                f"{problem}: {_OTHER_WEIGHTS}. Restore one that Keras saved during that run, "
                f"through BackupAndRestore or load_model. {_START_AFRESH}."
            )

    @functools.cached_property
    def _change_of_plan(self) -> str | None:
        stored, differs = self.earlier.plan, "its schedule or its steps differ from this fit's"
        plan = self._plan(self.whole_fit, self.earlier.cycles_before)
        if plan is None or plan == stored:
            return None if plan else differs
        name = next(name for name in vars(plan) if vars(plan)[name] != vars(stored)[name])
        return f"{differs} ({name}: {vars(stored)[name]} then, and {vars(plan)[name]} now)"

    @functools.cached_property
    def _change_of_model(self) -> str | None:
        return architecture.difference(self.earlier.architecture or [], self.model, self.is_own)

    def _plan(self, fit: FitCall, cycles_before: int) -> Plan | None:
        try:
            return make_plan(self.request, self.model.optimizer, fit, cycles_before)[0]
        except ValueError:
            return None

    def _falls_short(self) -> bool:
        """Whether the call's epochs would have finished the plan, but not from this count."""
        if optimizers.may_skip_steps(self.model.optimizer) or self.fit.last_step is None:
            return False
        return self.fit.last_step < self.earlier.plan.snapshot_steps[-1] == self.whole_fit.last_step

    def _overruns(self) -> bool:
        """Whether the call brings a budget of its own, and not just what the run had left."""
        fit, plan = self.fit, self.earlier.plan
        has_moved = fit.first_epoch > plan.first_epoch or fit.skipped
        if fit.last_step is None or (self.earlier.has_extra_steps and has_moved):
            return False
        end = max(self.whole_fit.last_step or 0, plan.snapshot_steps[-1])
        # A model that was saved in mid-epoch may have to replay that epoch.
        replayed = (fit.steps_per_epoch or 0) * (fit.first_epoch > plan.first_epoch)
        return (fit.last_step - end) * fit.batches_per_update > replayed

    def _has_weights_of(self, finished: Manifest, custody: Custody) -> bool:
        newest, model = finished.snapshots[-1], self.model
        if self.restored and self.is_own and self.fit.first_step >= newest.step:
            return True  # A backup holds the weights from before any averaging.
        found = custody.processes.on_chief(lambda: weights.inspect(model)[0], model.weights)
        return found == newest.fingerprint

    def _adds_cycles(self, finished: Manifest) -> bool:
        if self.request.num_snapshots and self.request.num_snapshots > finished.num_cycles:
            return True  # If that cannot be planned, the run's start says why.
        return self._plan(self.fit, finished.num_cycles) is not None
