"""Deciding whether a `fit` under `EnsembleCheckpoint` goes on with the run in its directory.

It does if it has that run's model: by a backup's word, as the very object that was interrupted, or
by weights that the run has saved.
"""

import dataclasses
import warnings
import weakref

import keras

from keras_snapshot.callbacks import reinitialize
from keras_snapshot.callbacks.backups import Backups, check_backup_is_of_run
from keras_snapshot.callbacks.progress import Progress
from keras_snapshot.compat.distribution import Processes
from keras_snapshot.compat.running_fit import RunningFit
from keras_snapshot.store.manifest import Budget, Manifest, Selection
from keras_snapshot.store.writer import SnapshotWriter
from keras_snapshot.utils import comparing, objectives

BACKUP_KEY = "progress"

# The models whose `fit` has not returned, each with the optimizer that it had.
unfinished = weakref.WeakKeyDictionary[keras.Model, tuple[Progress, weakref.ref[keras.Optimizer]]]()


def open_run(
    fit: RunningFit,
    writer: SnapshotWriter,
    processes: Processes,
    backups: Backups,
    overwrite: bool,
    rates: list[float],
) -> tuple[Manifest, Progress | None]:
    """The run to write, and where it stood if `fit` takes up an unfinished one."""
    folder, notes = backups.restored() or ("", {})
    saved = Progress(**notes[BACKUP_KEY]) if notes.get(BACKUP_KEY) else None
    copy = (notes["manifest"], saved.directory) if saved and notes.get("manifest") else None
    writer.open(processes, fit.is_running, copy)
    if saved:
        check_backup_is_of_run(writer, folder, saved.run_id, saved.directory)
        _go_to(saved, fit)
    model, progress = fit.model, saved or _interrupted(fit.model, rates)
    if earlier := writer.earlier:
        progress = progress if progress and progress.run_id == earlier.run_id else None
        cause = None if earlier.selection else "EnsembleCheckpoint did not save them"
        if found := comparing.difference(earlier.architecture or [], model, may_vary=True):
            cause = cause or f"this model is not that run's: {found}"
        sets_out_to = cause is None and fit.first_epoch > 0
        if not (cause or progress or earlier.has_had(writer.inspect(model).fingerprint)):
            cause = "this model has weights that the run never saved"
        is_open = earlier.status == "running"
        if not cause and (progress or sets_out_to or is_open or not overwrite):
            if not (progress or sets_out_to):  # Its rounds begin from other weights.
                kept = [one for one in earlier.snapshots if one.kind != "start"]
                earlier = dataclasses.replace(earlier, snapshots=kept)
            return _taken_up(earlier, writer, model), progress
        if earlier.members and sets_out_to and is_open:
            raise ValueError(
                f"This fit cannot resume the run in '{writer.directory}': {cause}. Restore a model "
                "that Keras saved during that run. To start afresh, use a new directory."
            )
        if earlier.members and not overwrite:
            raise writer.occupied(str(cause))
    manifest = writer.new_manifest(model, None, reinitialize.new_seed())
    return dataclasses.replace(manifest, selection=Selection()), None


def new_progress(run: Manifest, directory: str, own: Budget) -> Progress:
    """For a `fit` that no backup has placed. A resume from a checkpoint keeps the budget."""
    earlier = run.budget if run.status == "running" and own.first_epoch else None
    budget = earlier if earlier and len(earlier.rates) == len(own.rates) else own
    last_round = max((one.round for one in run.snapshots), default=0)
    return Progress(run.run_id, directory, budget.rates, last_round + 1, budget.first_epoch)


def _interrupted(model: keras.Model, rates: list[float]) -> Progress | None:
    """If it has been compiled again since, the rates and the count are the new optimizer's."""
    if model not in unfinished:
        return None
    progress, optimizer = unfinished[model]
    is_same = optimizer() is model.optimizer
    return progress if is_same else dataclasses.replace(progress, rates=rates, steps_before=0)


def _taken_up(run: Manifest, writer: SnapshotWriter, model: keras.Model) -> Manifest:
    lost = writer.processes.on_chief(lambda: writer.directory.lost_files(run.snapshots))
    kept = [one for one in run.snapshots if set(lost).isdisjoint(one.files)]
    if lost:
        message = f"The run in '{writer.directory}' has lost {lost}, and goes on without them."
        warnings.warn(message, stacklevel=2)
    compiled = objectives.to_json(objectives.of_model(model))
    selection = Selection() if lost else run.selection
    return dataclasses.replace(run, snapshots=kept, objectives=compiled, selection=selection)


def _go_to(saved: Progress, fit: RunningFit) -> None:
    """Begin at the batch of the backup. Keras would go through that epoch's batches again."""
    steps = fit.steps_per_epoch
    if (
        steps and saved.executions * fit.model.steps_per_execution >= steps
    ):  # Its epochs were longer.
        saved.end_epoch()
    if saved.executions and steps and fit.data_batches in (None, steps):
        fit.begin_at(saved.epoch, saved.executions)
    else:
        saved.executions = 0
        fit.begin_with(saved.epoch)
