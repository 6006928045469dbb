"""Finding out that a model cannot be saved, without paying for a save."""

import contextlib
import io
import json
import tempfile
import warnings
from collections.abc import Iterator

import h5py
import keras

from keras_snapshot.ground import copying, internals, pipelines

_HOOKS = ("save_own_variables", "save_assets")


def check(model: keras.Model, weights_only: bool) -> None:
    """Run the user's own part of a save: the configs, and any layer that stores its own state."""
    pipelines.image_converter(model)  # It raises if no ensemble could hold the model.
    if not weights_only:
        try:
            with internals.uncompiled(model), without_lambda_warnings():
                json.dumps(keras.saving.serialize_keras_object(model))
        except Exception as error:
            raise ValueError(
                "SnapshotCheckpoint cannot save this model, because Keras cannot describe it. Give "
                "each custom layer and model a `get_config` method, or pass "
                f"save_weights_only=True. Keras said: {error}"
            ) from error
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


def own_state(model: keras.Model) -> list[keras.Variable]:
    """The variables that `check` reads."""
    return [variable for layer in _saving_themselves(model) for variable in layer.variables]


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
        if layer.built and not all(copying.is_stock(getattr(layer, hook, None)) for hook in _HOOKS)
    ]
