"""Saving and exporting a model that holds members."""

import contextlib
import functools
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_snapshot.compat import backend, files, trainer_utils
from keras_snapshot.compat.backend import HasDefaultSignature
from keras_snapshot.ensemble.core import EnsembleCore
from keras_snapshot.ensemble.weight_sharing import PreparedMembers
from keras_snapshot.ensemble.wrappers import WrapperModel
from keras_snapshot.scoring.signature import Signature
from keras_snapshot.utils import comparing, copying, lora, model_files, serialization, settings
from keras_snapshot.utils.input_specs import guessed_inputs, map_inputs
from keras_snapshot.utils.model_files import ReloadError
from keras_snapshot.utils.settings import Settings


class SavesMembers(HasDefaultSignature, WrapperModel):
    """It leaves out the members' optimizers, and replaces a file only by one that reloads."""

    core: EnsembleCore

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """As for any model. If this fails, a file that was there stays as it was."""
        members, known = self.core.members, self.core.signature
        stock = super().save

        def write(path: Any) -> None:
            stock(path, zipped=zipped, **kwargs)
            if _is_path(path):
                inputs = known.inputs if known else guessed_inputs(members[-1])
                model_files.check_members(path, members, inputs)

        with trainer_utils.uncompiled(*members), lora.keeping_factors(self):
            save_safely(filepath, overwrite, write)

    def save_weights(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        """As for any model. If this fails, a file that was there stays as it was."""
        with lora.keeping_factors(self):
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
        export_model(self, known, filepath, format, verbose, input_signature, kwargs)

    def serving_inputs(self) -> Any:
        return self.core.signature_to_export().inputs

    def _exported_signature(self, known: Signature) -> Signature:
        return known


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
        if not model_files.needs_reload_check(member):
            return False
        key = json.dumps([comparing.describe(member), its_settings])
        if key not in forms:
            forms[key] = model_files.needs_full_form(member, inputs or guessed_inputs(member))
        return forms[key]

    config = serialization.to_config(members, list(map(needs_full_form, members, own)))
    return {**config, "settings": own, "dtype_policy": copying.policy_of(members[-1])}


def _settings_of(member: keras.Model) -> Settings:
    """Keras's own layers have theirs in their configs."""
    needs_any = model_files.needs_reload_check(member) or lora.adapters(member)
    return settings.of_users_layers(settings.of(member), member) if needs_any else {}


def members_from_config(config: dict[str, Any]) -> list[keras.Model]:
    """The members, for which `build_members` is the next step."""
    with copying.under_policy(config.get("dtype_policy")):
        return PreparedMembers(serialization.from_config(config))


def build_members(members: list[keras.Model], own: list[Settings] | None, inputs: Any) -> None:
    """Make the members of a config ready for Keras to load their weights, with their settings."""
    for member, wanted in zip(members, own or [{}] * len(members), strict=True):
        copying.build(member, inputs)
        settings.apply(member, wanted)
        lora.keep_factors_once(member)


def export_model(
    model: keras.Model,
    known: Signature,
    filepath: str | os.PathLike[str],
    format: str,
    verbose: bool | None,
    input_signature: list[Any] | None,
    options: dict[str, Any],
) -> None:
    """Export `model` with the signature `known`. The later arguments are those of `export`.

    If the signature has no outputs, the model gives a flat dict, whose keys are their names.
    """
    input_signature = input_signature or _input_specs(known.inputs)
    output_names = [output.name for output in known.outputs] or None
    with _replacing(files.expanded(filepath)) as path, backend.for_any_device(model):
        if format == "tf_saved_model":
            _saved_model(model, path, input_signature, output_names, verbose is not False, options)
        else:
            keras.Model.export(model, path, format, verbose, input_signature, **options)


@contextlib.contextmanager
def _replacing(target: str) -> Iterator[str]:
    """As `files.replacing`, with the name of `target` in what Keras prints."""
    with files.replacing(target) as draft, contextlib.redirect_stdout(io.StringIO()) as printed:
        yield draft
    sys.stdout.write(printed.getvalue().replace(draft, target))


def _input_specs(inputs: Any) -> list[Any]:
    """The `input_signature` that Keras's exporters take."""

    def spec(input_: Any) -> keras.InputSpec:
        return keras.InputSpec(shape=input_.shape, dtype=input_.dtype, name=input_.name)

    return [map_inputs(spec, inputs)]


def _saved_model(
    model: keras.Model,
    filepath: str,
    input_signature: list[Any],
    output_names: list[str] | None,
    verbose: bool,
    options: dict[str, Any],
) -> None:
    """Write `serve`, which mirrors a call of `model`, and `serving_default`, which uses names."""
    options = backend.saved_model_options(options)
    tf = backend.tensorflow()
    archive = keras.export.ExportArchive()
    archive.track(model)

    def call(inputs: Any) -> Any:
        return model(inputs, training=False)

    serve = archive.add_endpoint("serve", call, input_signature, **options)

    def by_name(inputs: Any) -> dict[str, Any]:
        if output_names is None:
            return dict(serve(inputs))
        return dict(zip(output_names, keras.tree.flatten(serve(inputs)), strict=True))

    named = tf.function(by_name, input_signature=serve.input_signature, autograph=False)
    named.get_concrete_function()
    archive.add_endpoint("serving_default", named)
    archive.write_out(filepath, verbose=verbose)
