"""Making Keras's `BackupAndRestore` hold up under a kill, and on several processes.

Keras writes a backup over the last one, so a kill in mid-write leaves none. It writes from every
process at once, and restores whatever it finds, whichever run that is of.
"""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import keras

from keras_snapshot.ground import backup_files
from keras_snapshot.ground.backend.distribution import Processes
from keras_snapshot.ground.backup_files import Backup
from keras_snapshot.store.folder import Folder
from keras_snapshot.training import bookmark
from keras_snapshot.training.bookmark import Bookmark

_KEY = "keras_snapshot"


class Backups:
    """Puts a safe copy in the place of each `BackupAndRestore` in a fit's list of callbacks."""

    def __init__(
        self,
        callbacks: list[keras.callbacks.Callback],
        processes: Processes,
        before_each: Callable[[], None],
    ) -> None:
        self._processes, self._before_each = processes, before_each
        self._copies: list[Backup] = []
        self._kept: list[Backup] = []  # Those by step that outlast the fit.
        self._has_saved = False
        for place, callback in enumerate(callbacks):
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                backup = callbacks[place] = copy.copy(callback)
                if not backup.delete_checkpoint and backup.save_freq != "epoch":
                    self._kept.append(backup)
                backup.delete_checkpoint = backup.delete_checkpoint and processes.is_chief
                backup_files.set_save_method(backup, functools.partial(self._when_due, backup))
                self._copies.append(backup)

    def restored_from(self) -> tuple[str, Bookmark] | None:
        """The directory of the backup that has been restored, and its bookmark, if it has one."""
        for backup in reversed(self._copies):
            if found := self._processes.on_chief(functools.partial(_read_bookmark, backup)):
                return os.fspath(backup.backup_dir), Bookmark(**found)
        return None

    def note_epoch(self, epoch: int) -> None:
        for backup in self._copies:
            backup_files.set_epoch(backup, epoch)

    def ensure_one(self) -> None:
        """Back up now if this fit has not yet, or a restart would take the run for another's."""
        if not self._has_saved:
            for backup in self._copies:
                self._save(backup)

    def bring_up_to_date(self) -> None:
        """At the end of training, have each backup that is kept hold the last step."""
        for backup in self._kept:
            self._save(backup)

    def _when_due(self, backup: Backup) -> None:
        self._before_each()
        self._save(backup)

    def _save(self, backup: Backup) -> None:
        model = backup.model
        state = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
        place = bookmark.of_optimizer(model.optimizer)
        notes = {_KEY: place and vars(place)}
        self._processes.on_chief(lambda: _write(backup, notes), reads=state)
        self._has_saved = True


def _read_bookmark(backup: Backup) -> Any:
    return backup_files.notes(backup).get(_KEY)


def _write(backup: Backup, notes: dict[str, Any]) -> None:
    weights, position = backup_files.paths(backup)
    if "://" in weights:  # An upload shows only when it is complete.
        backup_files.write(backup, weights, position, notes)
        return
    # The weights go in first: a resume that finds the older position goes by their step count.
    folder = Folder(os.path.abspath(backup.backup_dir))
    os.makedirs(backup.backup_dir, exist_ok=True)
    with (
        folder.publishing(os.path.basename(position)) as position_draft,
        folder.publishing(os.path.basename(weights)) as weights_draft,
    ):
        backup_files.write(backup, str(weights_draft), str(position_draft), notes)
