"""Making Keras's `BackupAndRestore` hold up under a kill, and on several processes.

Keras writes a backup over the last one, so a kill in mid-write leaves none. It writes from every
process at once, and restores whatever it finds, whichever run that is of.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_snapshot.compat import backup_files
from keras_snapshot.compat.backup_files import Backup
from keras_snapshot.compat.distribution import Processes
from keras_snapshot.compat.running_fit import RunningFit
from keras_snapshot.store.writer import SnapshotWriter
from keras_snapshot.utils import lora

type Notes = dict[str, Any]


class Backups:
    """Puts a safe copy in the place of each `BackupAndRestore` of a fit.

    Args:
        fit: The call. Its callbacks that `have_begun` have had their `on_train_begin`.
        processes: Of which the chief writes.
        before_each: What to do before a backup that Keras finds due. If it returns `False`, that
            backup waits for `save_postponed`.
        writing: The scope in which a backup is written. It gives plain data to keep with it.
    """

    def __init__(
        self,
        fit: RunningFit,
        have_begun: list[keras.callbacks.Callback],
        processes: Processes,
        before_each: Callable[[], bool | None],
        writing: Callable[[], contextlib.AbstractContextManager[Notes]],
    ) -> None:
        self._processes, self._before_each, self._writing = processes, before_each, writing
        self._copies: list[Backup] = []
        self._restored: tuple[str, Notes] | None = None
        self._postponed: list[Backup] = []
        self._has_saved = False
        for original in fit.callbacks:
            if isinstance(original, keras.callbacks.BackupAndRestore):
                fit.replace(original, backup := copy.copy(original))
                # A `CallbackList` keeps the copy, for another fit to copy in turn.
                vars(backup).setdefault("is_temporary", original.delete_checkpoint)
                backup.delete_checkpoint = False
                save, load = (functools.partial(f, backup) for f in (self._when_due, self._load))
                backup_files.take_over(backup, save, load)
                self._copies.append(backup)
                if original in have_begun:  # Keras has restored what it can.
                    load()

    def restored(self) -> tuple[str, Notes] | None:
        """The directory and the notes of the backup that has been restored, if there is one."""
        return self._processes.on_chief(lambda: self._restored)

    def check_writable(self) -> None:
        for backup in self._copies:
            self._processes.on_chief(functools.partial(backup_files.check_writable, backup))

    def note_epoch(self, epoch: int) -> None:
        for backup in self._copies:
            backup_files.set_epoch(backup, epoch)

    def ensure_one(self) -> None:
        """Back up now if this fit has not yet, or a restart would take the run for another's."""
        if not self._has_saved:
            for backup in self._copies:
                self._save(backup)

    def save_postponed(self) -> None:
        while self._postponed:
            self._when_due(self._postponed.pop(0))

    def bring_up_to_date(self) -> None:
        """At the end of training, have each backup that is kept hold the last step."""
        for backup in self._copies:
            if not backup.is_temporary and backup.save_freq != "epoch":
                self._save(backup)

    def delete_temporary(self) -> None:
        for backup in self._copies:
            if backup.is_temporary and self._processes.is_chief:
                backup_files.delete(backup)

    def _load(self, backup: Backup) -> None:
        try:
            with lora.keeping_factors(backup.model):
                notes = backup_files.read(backup)
        except OSError as error:
            error.add_note(
                f"The backup in '{backup.backup_dir}' cannot be read. Restore it from a copy, or "
                "resume by hand from the newest snapshot."
            )
            raise
        if notes is not None:
            self._restored = backup.backup_dir, notes

    def _when_due(self, backup: Backup) -> None:
        if self._before_each() is False:
            self._postponed.append(backup)
        else:
            self._save(backup)

    def _save(self, backup: Backup) -> None:
        model = backup.model
        state = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
        with self._writing() as notes, lora.keeping_factors(model):
            self._processes.on_chief(lambda: backup_files.write(backup, notes), reads=state)
        self._has_saved = True


def check_backup_is_of_run(
    writer: SnapshotWriter, folder: str, run_id: str, made_with: str
) -> None:
    """Refuse the backup restored from `folder` unless it is of the run that `writer` has found."""
    if writer.earlier is None or writer.earlier.run_id != run_id:
        raise ValueError(
            f"BackupAndRestore has restored '{folder}', which is a backup of another run than "
            f"that in '{writer.directory}': it was made with '{made_with}'. Give each run a backup "
            "directory of its own. To start afresh, delete that one and build the model again."
        )
