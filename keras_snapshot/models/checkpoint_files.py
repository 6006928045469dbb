"""Members from files that Keras itself has written, as `ModelCheckpoint` does."""

import contextlib
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_snapshot.ground import architecture, arguments, files, objectives, pipelines, signature
from keras_snapshot.models import rebuilding, tying
from keras_snapshot.models.rebuilding import ModelSource


def load(
    filepaths: Any, model: ModelSource | None, safe_mode: bool
) -> tuple[list[keras.Model], dict[str, Any]]:
    """The models, and as plain data the loss and metrics of `model`, or else of the last file."""
    paths = [files.expanded(path) for path in arguments.sequence("filepaths", filepaths)]
    for path in paths:
        if not files.is_url(path) and not os.path.exists(path):
            raise FileNotFoundError(f"There is no file {path}.")
        if model is None and path.endswith((".weights.h5", ".weights.json")):
            raise ValueError(
                f"{path} holds weights alone. Pass `model=`: a model of the same architecture, or "
                "a function that builds one."
            )
    inputs, expected, found = None, [], {}
    if isinstance(model, keras.Model):
        inputs, expected = signature.guessed_inputs(model), architecture.describe(model)
        found = objectives.of_model(model)
    members: list[keras.Model] = []
    for path in paths:
        with files.readable(path) if _is_file(path) else contextlib.nullcontext(path) as local:
            if model is None:
                member = rebuilding.from_file(local, path, None, safe_mode, {})
            else:
                member = rebuilding.new_member(model, inputs)
                rebuilding.check_is_model_of_run(member, model, expected)
                rebuilding.load_weights(member, local, members[-1:])
                found = found or objectives.of_model(member)
            in_file = _objectives_in(local)
        if not member.weights:
            raise ValueError(f"Keras did not build the model in {path}. Pass a built `model=`.")
        member = pipelines.self_contained(member)
        members.append(tying.tied_to(member, members[0]) if members else member)
    return members, objectives.to_json(found) or in_file


def _is_file(path: str) -> bool:
    """Whether it is the whole model, and not a directory or the index of several shards."""
    return path.endswith((".keras", ".h5", ".hdf5"))


def _objectives_in(path: str) -> dict[str, Any]:
    if os.path.isdir(path):
        config = json.loads(Path(path, "config.json").read_bytes()).get("compile_config")
    elif path.endswith(".keras"):
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json")).get("compile_config")
    elif _is_file(path):
        with h5py.File(path) as file:
            config = json.loads(file.attrs.get("training_config", "null"))
    else:
        config = None
    return objectives.json_of_keras_config(config or {})
