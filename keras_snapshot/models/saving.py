"""How a model that holds an ensemble's members is written to files."""

import functools
import os
from collections.abc import Callable
from typing import Any

import keras

from keras_snapshot.ground import files, internals, lora, model_files
from keras_snapshot.ground.signature import guessed_inputs
from keras_snapshot.models import export


class SavesMembers(keras.Model):
    """It leaves out the members' optimizers, and replaces a file only by one that reloads."""

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """As for any model. If this fails, a file that was there stays as it was."""
        members = list(self._holder().members)
        known = self._holder()._notes.signature
        stock = super().save

        def write(path: Any) -> None:
            stock(path, zipped=zipped, **kwargs)
            if _is_path(path):
                inputs = known.inputs if known else guessed_inputs(members[-1])
                model_files.check_members(path, members, inputs)

        with internals.uncompiled(*members), lora.keeping_factors(self):
            save_safely(filepath, overwrite, write)

    def save_weights(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        """As for any model. If this fails, a file that was there stays as it was."""
        with lora.keeping_factors(self):
            save_safely(filepath, overwrite, functools.partial(super().save_weights, **kwargs))

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As for any model."""
        with lora.keeping_factors(self):
            super().load_weights(files.expanded(filepath), *args, **kwargs)

    @property
    def _default_save_signature(self) -> Any:
        """`tf.saved_model.save` reads this."""
        if keras.backend.backend() != "tensorflow":
            return None
        return export.default_signature(self, self._holder()._signature_to_export(None).inputs)

    def _holder(self) -> Any:
        """The ensemble or the cascade that has the members."""
        raise NotImplementedError


def save_safely(filepath: Any, overwrite: bool, write: Callable[[Any], None]) -> None:
    """Have `write` fill a draft, which replaces `filepath` if all goes well."""
    try:
        if not _is_path(filepath):
            write(filepath)
        elif overwrite or files.may_overwrite(files.expanded(filepath)):
            with files.replacing(files.expanded(filepath)) as draft:
                write(draft)
    except model_files.ReloadError as error:
        raise ValueError(
            "The model was not saved, because it would not load as it is. Give each custom layer "
            "and model a `get_config` method that returns its constructor's arguments, or use "
            f"`export`. The trial failed with: {error}"
        ) from error


def _is_path(filepath: Any) -> bool:
    """Whether it is neither an open file nor on the Hugging Face Hub, which commits as a whole."""
    return isinstance(filepath, str | os.PathLike) and not str(filepath).startswith("hf://")
