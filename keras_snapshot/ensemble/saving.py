"""Saving and exporting a model that holds members."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from typing import Any

import keras

from keras_snapshot.compat import files, layer_utils, trainer_utils
from keras_snapshot.compat.backend import HasDefaultSignature
from keras_snapshot.ensemble import ties
from keras_snapshot.ensemble.core import EnsembleCore
from keras_snapshot.ensemble.exporting import export_model
from keras_snapshot.ensemble.weight_sharing import PreparedMembers
from keras_snapshot.ensemble.wrappers import TakesText
from keras_snapshot.scoring.signature import Signature
from keras_snapshot.utils import (
    comparing,
    copying,
    lora,
    model_files,
    reloading,
    serialization,
    settings,
)
from keras_snapshot.utils.input_specs import guessed_inputs
from keras_snapshot.utils.reloading import ReloadError
from keras_snapshot.utils.settings import Settings


class SavesMembers(HasDefaultSignature, TakesText):
    """It leaves out the members' optimizers, and replaces a file only by one that reloads."""

    core: EnsembleCore

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """As for any model. If this fails, a file that was there stays as it was."""
        members, known = self.core.members, self.core.signature
        stock = super().save

        def write(path: Any) -> None:
            is_archive = _is_path(path) and path.endswith(".keras") and zipped is not False
            save = functools.partial(stock, zipped=zipped, **kwargs)
            model_files.write_archive(path, save, is_archive and model_files.is_large(self))
            if _is_path(path):
                inputs = known.inputs if known else guessed_inputs(members[-1])
                reloading.check_members(path, members, inputs)

        with trainer_utils.uncompiled(*members), self._keeping_factors():
            save_safely(filepath, overwrite, write)

    def save_weights(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        """As for any model. If this fails, a file that was there stays as it was."""
        with self._keeping_factors():
            save_safely(filepath, overwrite, functools.partial(super().save_weights, **kwargs))

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As for any model."""
        with lora.keeping_factors(self):
            super().load_weights(files.expanded(filepath), *args, **kwargs)

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: list[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """As for any model, but with the members' input and output names, for any batch size."""
        known = self._exported_signature(self.core.signature_to_export(input_signature))
        export_model(
            self, self.core.members, known, filepath, format, verbose, input_signature, kwargs
        )

    def serving_inputs(self) -> Any:
        return self.core.signature_to_export().inputs

    def _keeping_factors(self) -> contextlib.AbstractContextManager[None]:
        return lora.keeping_factors(self, but=ties.overlapping(self.core.members).values())

    def _exported_signature(self, known: Signature) -> Signature:
        return known


def save_member(member: keras.Model, inputs: Any, filepath: Any, overwrite: bool) -> None:
    """Write one model as a `.keras` file. `inputs` are those of its signature, if known."""
    if not str(filepath).endswith(".keras"):
        raise ValueError(f"`filepath` must end in `.keras`. Received: {filepath!r}.")

    def write(path: str) -> None:
        in_full = reloading.needs_full_form(
            member, inputs or guessed_inputs(member), for_keras=True
        )
        with trainer_utils.uncompiled(member):
            model_files.save(member, path, in_full)

    save_safely(filepath, overwrite, write)


def save_safely(filepath: Any, overwrite: bool, write: Callable[[Any], None]) -> None:
    """Have `write` fill a draft, which replaces `filepath` if all goes well."""
    try:
        if not _is_path(filepath):
            write(filepath)
        elif overwrite or files.may_overwrite(files.expanded(filepath)):
            with files.replacing(files.expanded(filepath)) as draft:
                write(draft)
    except ReloadError as error:
        raise ValueError(
            "The model was not saved, because it would not load as it is. Give each custom layer "
            "and model a `get_config` method that returns its constructor's arguments, or use "
            f"`export`. The trial failed with: {error}"
        ) from error


def _is_path(filepath: Any) -> bool:
    """Whether it is neither an open file nor on the Hugging Face Hub, which commits as a whole."""
    return isinstance(filepath, str | os.PathLike) and not str(filepath).startswith("hf://")


def members_to_config(members: list[keras.Model], inputs: Any) -> dict[str, Any]:
    """Describe `members`, uncompiled. `inputs` are those of their signature, if that is known."""
    own = [_settings_of(member) for member in members]
    forms: dict[str, bool] = {}  # One trial serves all members that are alike.

    def needs_full_form(member: keras.Model, its_settings: Settings) -> bool:
        if not reloading.needs_reload_check(member):
            return False
        key = json.dumps([comparing.describe(member), its_settings])
        if key not in forms:
            forms[key] = reloading.needs_full_form(member, inputs or guessed_inputs(member))
        return forms[key]

    config = serialization.to_config(members, list(map(needs_full_form, members, own)))
    shared = ties.ties_of(members)
    # A member that is an earlier one but for some weights is not built again.
    firsts: dict[str, int] = {}
    for index, member in enumerate(members if any(shared) else ()):
        text = serialization.as_text(serialization.part_of(config, index))
        types = [weight.dtype for weight in member.weights]  # A config may not show its adapters.
        key = json.dumps([text, comparing.describe(member), settings.of_lora(own[index]), types])
        first = firsts.setdefault(key, index)
        if first != index and shared[index] and ties.can_copy(member):
            config["models"][index] = first
    policy = copying.policy_of(members[-1])
    return {**config, "shared": shared, "settings": own, "dtype_policy": policy}


def _settings_of(member: keras.Model) -> Settings:
    """Keras's own layers have theirs in their configs."""
    needs_any = reloading.needs_reload_check(member) or lora.adapters(member)
    return settings.of_users_layers(settings.of(member), member) if needs_any else {}


def members_from_config(config: dict[str, Any], inputs: Any) -> list[keras.Model]:
    """The members, for which `build_members` is the next step."""
    with copying.under_policy(config.get("dtype_policy")):
        if not any(config.get("shared", ())):
            return PreparedMembers(serialization.from_config(config))
        members = PreparedMembers()
        for index, described in enumerate(config["models"]):
            if is_copy := isinstance(described, int):
                member = members[described]
            else:
                with files.building_at_once():
                    (member,) = serialization.from_config(serialization.part_of(config, index))
                build_members([member], [config["settings"][index]], inputs)
            members.append(ties.tied(member, members, config["shared"][index], is_copy))
        return members


def build_members(members: list[keras.Model], own: list[Settings] | None, inputs: Any) -> None:
    """Make the members of a config ready for Keras to load their weights, with their settings."""
    for member, wanted in zip(members, own or [{}] * len(members), strict=True):
        copying.build(member, inputs)
        settings.apply(member, wanted)
        if layer_utils.is_task(member):
            trainer_utils.uncompile(member)
