"""Telling a resumed run from a new one."""

import dataclasses

import keras

from keras_snapshot.ground import architecture
from keras_snapshot.store.manifest import Manifest
from keras_snapshot.store.run_directory import RunDirectory
from keras_snapshot.training.fit_call import FitCall
from keras_snapshot.training.planning import make_plan
from keras_snapshot.training.request import Request


def resumed_run(
    store: RunDirectory,
    earlier: Manifest,
    request: Request,
    model: keras.Model,
    fit: FitCall,
    restored: bool,
) -> Manifest | None:
    """The part of the run `earlier` that `fit` continues, or `None` if it may replace that run.

    `restored` says that a callback has set the optimizer's count since `fit` was called.
    """
    reason = _why_not_a_resume(earlier, request, model, fit, restored)
    if reason is None:
        kept = [snapshot for snapshot in earlier.snapshots if snapshot.step <= fit.first_step]
        return dataclasses.replace(earlier, snapshots=kept)
    if earlier.snapshots and not request.overwrite:
        raise ValueError(
            f"'{store}' holds snapshots of another run, which this fit does not resume: {reason}. "
            "Use a new directory, or pass overwrite=True to delete them."
        )
    return None


def as_first_called(fit: FitCall, earlier: Manifest) -> FitCall:
    """`fit`, wound back to where the earlier run began."""
    plan = earlier.plan
    return dataclasses.replace(fit, first_epoch=plan.first_epoch, first_batch=plan.first_batch)


def _why_not_a_resume(
    earlier: Manifest, request: Request, model: keras.Model, fit: FitCall, restored: bool
) -> str | None:
    plan, snapshots = earlier.plan, earlier.snapshots
    if fit.first_batch <= plan.first_batch:
        return f"the optimizer is at step {fit.first_step}, not past that run's start"
    finished = bool(snapshots) and snapshots[-1].cycle == len(plan.snapshot_steps)
    end = snapshots[-1].step if finished else plan.snapshot_steps[-1]
    # A backup made by step replays its epoch, even if that step was the run's last.
    if finished and fit.first_step >= end and not restored:
        return "that run has finished"
    if fit.first_step > end and not restored:
        return f"that run ends at step {end}, and the optimizer is at step {fit.first_step}"
    try:
        same_plan = make_plan(request, model.optimizer, as_first_called(fit, earlier))[0] == plan
    except ValueError:
        same_plan = False
    if not same_plan:
        return "its schedule or its steps differ from those of this fit"
    if not restored and (finished or request.save_at_steps is None) and _overruns(fit, earlier):
        epoch = plan.first_epoch + (fit.first_batch - plan.first_batch) // (
            fit.steps_per_epoch or 1
        )
        return (
            f"it would go on to step {fit.last_step}, and that run ends at step "
            f"{plan.snapshot_steps[-1]} (if it should resume, pass initial_epoch={epoch} to fit)"
        )
    if earlier.architecture and (found := architecture.difference(earlier.architecture, model)):
        return f"this model is not that run's: {found}"
    return None


def _overruns(fit: FitCall, earlier: Manifest) -> bool:
    """Whether `fit` brings a budget of its own, and not just what the earlier run had left."""
    if fit.last_step is None:
        return False
    end = max(as_first_called(fit, earlier).last_step or 0, earlier.plan.snapshot_steps[-1])
    # A model that was saved in mid-epoch replays that epoch.
    replayed = (fit.steps_per_epoch or 0) * (fit.first_epoch > earlier.plan.first_epoch)
    return (fit.last_step - end) * fit.batches_per_update > replayed
