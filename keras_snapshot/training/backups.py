"""Making Keras's `BackupAndRestore` hold up under a kill, and on several processes.

Keras writes a backup over the last one, so a kill in mid-write leaves none, and it writes from
every process at once.
"""

import copy
import functools
import os
from collections.abc import Callable
from typing import TypeAlias

import keras

from keras_snapshot.ground import internals
from keras_snapshot.ground.backend.distribution import Processes
from keras_snapshot.store.folder import Folder

Backup: TypeAlias = keras.callbacks.BackupAndRestore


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
        self._has_saved = False
        for place, callback in enumerate(callbacks):
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                backup = callbacks[place] = copy.copy(callback)
                backup.delete_checkpoint = backup.delete_checkpoint and processes.is_chief
                internals.set_backup_method(backup, functools.partial(self._when_due, backup))
                self._copies.append(backup)

    def note_epoch(self, epoch: int) -> None:
        for backup in self._copies:
            internals.set_backup_epoch(backup, epoch)

    def ensure_one(self) -> None:
        """Back up now if this fit has not yet, or a restart would take the run for another's."""
        if not self._has_saved:
            for backup in self._copies:
                self._save(backup)

    def _when_due(self, backup: Backup) -> None:
        self._before_each()
        self._save(backup)

    def _save(self, backup: Backup) -> None:
        model = backup.model
        state = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
        self._processes.on_chief(lambda: _write(backup), reads=state)
        self._has_saved = True


def _write(backup: Backup) -> None:
    weights, position = internals.backup_files(backup)
    if "://" in weights:  # An upload shows only when it is complete.
        internals.write_backup(backup, weights, position)
        return
    # The weights go in first: a resume that finds the older position goes by their step count.
    folder = Folder(os.path.abspath(backup.backup_dir))
    os.makedirs(backup.backup_dir, exist_ok=True)
    with (
        folder.publishing(os.path.basename(position)) as position_draft,
        folder.publishing(os.path.basename(weights)) as weights_draft,
    ):
        internals.write_backup(backup, str(weights_draft), str(position_draft))
