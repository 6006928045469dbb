"""Members from files that Keras itself has written, as `ModelCheckpoint` does."""

import json
import os
import zipfile
from typing import Any

import fsspec
import keras

from keras_snapshot.ground import architecture, arguments, objectives, pipelines, signature
from keras_snapshot.models import rebuilding, tying
from keras_snapshot.models.rebuilding import ModelSource


def load(
    filepaths: Any, model: ModelSource | None, safe_mode: bool
) -> tuple[list[keras.Model], dict[str, Any]]:
    """The models, and as plain data the loss and metrics of `model`, or else of the last file."""
    paths = [os.fspath(path) for path in arguments.sequence("filepaths", filepaths)]
    for path in paths:
        if "://" not in path and not os.path.exists(path):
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
        if model is None:
            member = rebuilding.from_file(path, path, None, [], safe_mode)
        else:
            member = rebuilding.new_member(model, inputs, expected)
            rebuilding.load_weights(member, path, members[-1:])
            found = found or objectives.of_model(member)
        if not member.weights:
            raise ValueError(f"Keras did not build the model in {path}. Pass a built `model=`.")
        member = pipelines.self_contained(member)
        members.append(tying.tied_to(member, members[0]) if members else member)
    return members, objectives.to_json(found) or _objectives_in(paths[-1])


def _objectives_in(path: str) -> dict[str, Any]:
    if not path.endswith(".keras"):
        return {}
    files, place = fsspec.core.url_to_fs(path)
    with files.open(place) as file, zipfile.ZipFile(file) as archive:
        config = json.loads(archive.read("config.json"))
    return objectives.json_of_keras_config(config.get("compile_config") or {})
