"""The files of a `BackupAndRestore`, and how it writes them, by private names."""

import json
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
from keras.src.utils import file_utils

from keras_snapshot.ground import internals

Backup: TypeAlias = keras.callbacks.BackupAndRestore


def paths(backup: Backup) -> tuple[str, str]:
    """The paths of a backup's weights, and of the file that holds its epoch."""
    return backup._weights_path, backup._training_metadata_path


def write(backup: Backup, weights: str, position: str, notes: dict[str, Any]) -> None:
    """Have Keras write a backup to these paths in place of its own, with `notes` by its epoch."""
    with internals.shadowed(backup, _weights_path=weights, _training_metadata_path=position):
        type(backup)._save_model(backup)
    text = json.dumps({**_read(position), **notes})
    with file_utils.File(position, "w") as file:
        file.write(text)


def notes(backup: Backup) -> dict[str, Any]:
    """What was written beside the weights, if there is a backup."""
    return _read(paths(backup)[1]) if all(map(file_utils.exists, paths(backup))) else {}


def set_save_method(backup: Backup, save: Callable[[], None]) -> None:
    backup._save_model = save


def set_epoch(backup: Backup, epoch: int) -> None:
    """Left alone, a backup by step says epoch 0 throughout the first epoch after a restore."""
    backup._current_epoch = epoch


def _read(path: str) -> dict[str, Any]:
    with file_utils.File(path, "r") as file:
        return dict(json.loads(file.read()))
