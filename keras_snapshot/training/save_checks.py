"""Finding out before training whether a model can be saved, and how."""

import contextlib
import io
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import h5py
import keras

from keras_snapshot.ground import internals, model_files, origins, pipelines

_HOOKS = ("save_own_variables", "save_assets")


def check(model: keras.Model, weights_only: bool, inputs: Any) -> bool:
    """Run the user's own part of a save, and return whether `model` must be saved in full.

    `inputs` are those of its signature. With them, a model that has parts of the user's is
    saved, reloaded and compared.
    """
    pipelines.image_converter(model)  # It raises if no ensemble could hold the model.
    for layer in _saving_themselves(model):
        try:
            state: dict[str, object] = {}
            layer.save_own_variables(state)
            with h5py.File(io.BytesIO(), "w") as file:
                for key, value in state.items():
                    file[key] = keras.ops.convert_to_numpy(value)
            if hasattr(layer, "save_assets") and not weights_only:
                with tempfile.TemporaryDirectory() as folder:
                    layer.save_assets(folder)
        except Exception as error:
            raise ValueError(
                f"SnapshotCheckpoint cannot save the state of '{layer.name}'. Mend its "
                f"`save_own_variables` or `save_assets` method, which failed with: {error!r}"
            ) from error
    try:
        return not weights_only and model_files.needs_full_form(model, inputs)
    except model_files.ReloadError as error:
        raise ValueError(
            "SnapshotCheckpoint cannot save this model so that it loads as it is. Give each custom "
            "layer and model a `get_config` method that returns its constructor's arguments, or "
            f"pass save_weights_only=True and load with `model=`. The trial failed with: {error}"
        ) from error


@contextlib.contextmanager
def without_lambda_warnings() -> Iterator[None]:
    """Keras would repeat at every snapshot what loading says once, with the fix."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="The object being serialized includes a `lambda`")
        yield


def _saving_themselves(model: keras.Model) -> list[keras.Layer]:
    return [
        layer
        for layer in internals.all_layers(model)
        if layer.built
        and not all(origins.is_stock(getattr(type(layer), hook, None)) for hook in _HOOKS)
    ]
