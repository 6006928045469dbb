"""Turning one snapshot's file back into a model."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_snapshot.ground import architecture, arguments, copying, internals, model_files, settings
from keras_snapshot.ground.architecture import Description
from keras_snapshot.ground.settings import Settings
from keras_snapshot.ground.signature import is_graph

_CANNOT_COPY = (
    "Keras cannot copy `model`, and each member needs a copy. Pass a function that builds the "
    "model instead, as in `model=build_model`."
)

ModelSource: TypeAlias = keras.Model | Callable[[], keras.Model]


def from_file(path: str, shown: str, inputs: Any, safe_mode: bool, own: Settings) -> keras.Model:
    """The model in the file at `path`, which the user knows as `shown`."""
    try:
        return model_files.load(path, inputs, safe_mode, own)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Keras cannot rebuild the model in {shown}. Pass `model=` with a model of the same "
            "architecture; or `custom_objects=` for custom layers; or safe_mode=False for Lambda "
            f"layers in a run that you trust. Keras said: {error}"
        ) from error


def check_rebuilt(member: keras.Model, shown: str, expected: Description) -> None:
    """Refuse a model that its file has not rebuilt as it was trained."""
    # Keras's own classes are trusted, so that a new release of it cannot make a run unreadable.
    models = [layer for layer in internals.all_layers(member) if isinstance(layer, keras.Model)]
    if not all(map(is_graph, models)) and (found := architecture.difference(expected, member)):
        raise ValueError(
            f"Keras rebuilt the model in {shown} wrongly: {found}. Pass `model=`, built as it was "
            "for training. A subclassed model with arguments needs `get_config` to load without it."
        )


def new_member(source: ModelSource, inputs: Any) -> keras.Model:
    """A model like `source`, to load weights into."""
    arguments.refuse_keras_2("model", source)
    member: Any = None
    if isinstance(source, keras.Model):
        try:
            member = copying.copy_architecture(source)
        except Exception as error:
            raise ValueError(f"{_CANNOT_COPY} Keras said: {error}") from error
    elif callable(source):
        member = source()
        arguments.refuse_keras_2("model", member)
    if not isinstance(member, keras.Model):
        raise ValueError(
            f"`model` must be a Keras model, or a function that returns one. Received: {source!r}."
        )
    copying.build(member, inputs)
    if isinstance(source, keras.Model):
        settings.apply(member, settings.of_lora(settings.of(source)))
    return member


def check_is_model_of_run(member: keras.Model, source: ModelSource, expected: Description) -> None:
    """Refuse a `new_member` of another architecture."""
    if found := architecture.difference(expected, member):
        if isinstance(source, keras.Model) and not architecture.difference(expected, source):
            raise ValueError(_CANNOT_COPY)
        raise ValueError(
            f"`model` is not the model of this run: {found}. Build it, and adapt its preprocessing "
            "layers, exactly as for training."
        )


def load_weights(member: keras.Model, path: str, others: list[keras.Model]) -> None:
    """Load `member`, unless that changes a weight that it shares with `others`."""
    theirs = {id(weight) for other in others for weight in other.weights}
    shared = [(one, np.array(one.numpy())) for one in member.weights if id(one) in theirs]
    model_files.load_weights(member, path)
    for weight, before in shared:
        if not np.array_equal(weight.numpy(), before):
            raise ValueError(
                f"The function passed as `model` gives models that share '{weight.path}', so each "
                "snapshot would overwrite the last. Create the layers inside the function."
            )
