"""The files of a `BackupAndRestore`, and how it writes and reads them, by private names."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_snapshot.compat import files, private
from keras_snapshot.compat.files import DRAFT_PREFIX, file_utils
from keras_snapshot.compat.private import patched

type Backup = keras.callbacks.BackupAndRestore

_NOTES = "keras_snapshot"
_PATHS = (
    "_weights_path",
    "_training_metadata_path",
    "_prev_weights_path",
    "_prev_training_metadata_path",
)


def take_over(backup: Backup, save: Callable[[], None], load: Callable[[], None]) -> None:
    """Have `backup` call these in place of its own methods, and read `~` as the user's home."""
    private.check("backups")
    backup._save_model, backup._load_model = save, load
    for name in ("backup_dir", *_PATHS):
        setattr(backup, name, files.expanded(getattr(backup, name)))


def write(backup: Backup, notes: dict[str, Any]) -> None:
    """Have Keras write a backup, with `notes` in the same file as the weights."""
    _delete_drafts(backup)
    if backup.double_checkpoint and file_utils().exists(backup._weights_path):
        with files.replacing(backup._prev_weights_path) as previous:
            file_utils().copy(backup._weights_path, previous)
    # The weights go in first, since a resume needs nothing else.
    with (
        files.replacing(backup._training_metadata_path) as position,
        files.replacing(backup._weights_path) as weights,
    ):
        paths = {"_weights_path": weights, "_training_metadata_path": position}
        with patched(backup, **paths):
            type(backup)._save_model(backup)
        with h5py.File(weights, "a") as file:
            file[_NOTES] = json.dumps(notes)


def read(backup: Backup) -> dict[str, Any] | None:
    """Have Keras restore a backup, and return its notes, or `None` if there is no backup."""
    if not file_utils().exists(backup._weights_path):
        type(backup)._load_model(backup)
        return None
    try:
        return _read(backup, backup._weights_path)
    except OSError:
        if not file_utils().exists(backup._prev_weights_path):
            raise
    return _read(backup, backup._prev_weights_path)


def check_writable(backup: Backup) -> None:
    """Fail now if a backup could not take the place of the last one."""
    probe = file_utils().join(backup.backup_dir, ".probe")
    parents = [] if files.is_url(probe) else Path(probe).parents
    new_folders = [folder for folder in parents if not folder.exists()]
    try:
        for _ in range(2):
            with files.replacing(probe) as draft:
                Path(draft).write_text("probe")
    except Exception as error:  # Each file system has errors of its own.
        raise OSError(
            f"Backups cannot be written to '{backup.backup_dir}', or not replaced there by a "
            f"rename: {error}. Give BackupAndRestore another directory."
        ) from error
    finally:
        with contextlib.suppress(Exception):
            file_utils().remove(probe)
            for folder in new_folders:
                folder.rmdir()


def _read(backup: Backup, path: str) -> dict[str, Any]:
    with files.readable(path, name=os.path.basename(backup._weights_path)) as weights:
        with h5py.File(weights) as file:
            notes: dict[str, Any] = json.loads(file[_NOTES][()]) if _NOTES in file else {}
        # With notes, the other file is not read: it may be older or newer than the weights.
        position = "" if notes else backup._training_metadata_path
        paths = {"_weights_path": weights, "_training_metadata_path": position}
        with patched(backup, **paths):
            type(backup)._load_model(backup)
    if position and file_utils().exists(position):  # Where release 0.1 wrote the position.
        with file_utils().File(position, "r") as file:
            return {"bookmark": json.loads(file.read()).get(_NOTES)}
    return notes


def delete(backup: Backup) -> None:
    """Delete a backup's files, and its directory unless that holds anything else."""
    _delete_drafts(backup)
    for path in filter(file_utils().exists, (getattr(backup, name) for name in _PATHS)):
        file_utils().remove(path)
    if file_utils().exists(backup.backup_dir) and not file_utils().listdir(backup.backup_dir):
        with contextlib.suppress(OSError):  # It may be a link or a mount.
            file_utils().rmtree(backup.backup_dir)


def set_epoch(backup: Backup, epoch: int) -> None:
    """Left alone, a backup by step says epoch 0 throughout the first epoch after a restore."""
    backup._current_epoch = epoch


def _delete_drafts(backup: Backup) -> None:
    """Those that a kill has left."""
    names = {os.path.basename(getattr(backup, name)) for name in _PATHS}
    for draft in Path(backup.backup_dir).glob(f"{DRAFT_PREFIX}*/"):
        if draft.is_dir() and set(os.listdir(draft)) <= names | {"probe"}:
            file_utils().rmtree(str(draft))
