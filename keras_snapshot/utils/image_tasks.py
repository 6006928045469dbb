"""KerasHub's image tasks as plain models, which preprocess in every call."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import layer_utils, origins
from keras_snapshot.compat.layer_utils import is_task
from keras_snapshot.utils import comparing, objectives


def image_converter(model: keras.Model) -> keras.Layer | None:
    """The layer that preprocesses a task's images, if any. Only that or a tokenizer is allowed."""
    if not is_task(model) or layer_utils.text_preprocessor(model):
        return None
    preprocessor = getattr(model, "preprocessor", None)
    converter = getattr(preprocessor, "image_converter", preprocessor)
    takes_images = hasattr(converter, "image_size") and len(model.inputs) == 1
    if preprocessor is not None and not takes_images and _does_something(preprocessor):
        raise ValueError(
            f"An ensemble cannot hold the {type(preprocessor).__name__} of '{model.name}', which "
            "runs outside the model. Build the model with preprocessor=None, and apply the "
            "preprocessor to the data yourself."
        )
    return converter


def _does_something(preprocessor: keras.Layer) -> bool:
    parts = ("image_converter", "tokenizer", "audio_converter")
    held = [getattr(preprocessor, name) for name in parts if hasattr(preprocessor, name)]
    return not held or any(part is not None for part in held)


def self_contained(model: keras.Model) -> keras.Model:
    """`model`, or for an image task, a plain model of its layers that preprocesses too."""
    if (converter := image_converter(model)) is None:
        return model
    images, converted = _converter_call(converter, model.inputs[0].shape[1:])
    # An output is named after its last layer.
    plain = keras.Model(model.input, model.output, name=model.output_names[0])
    plain = keras.Model(images, plain(converted), name=model.name)
    if found := objectives.of_model(model):
        plain.compile(keras.optimizers.SGD(), **objectives.with_fresh_metrics(found))
    return plain


def _converter_call(converter: keras.Layer, image_shape: tuple[Any, ...]) -> tuple[Any, Any]:
    """A symbolic input of images of any size, and what `converter` makes of it."""
    is_last = converter.data_format == "channels_last"
    shape = (None, None, image_shape[-1]) if is_last else (image_shape[0], None, None)
    images = keras.Input(shape, name="images")
    if not origins.is_library(type(converter)):
        try:
            return images, converter(images)
        except TypeError as error:
            raise ValueError(
                f"This backend cannot trace your {type(converter).__name__} on images of any size. "
                "Make the ensemble with KERAS_BACKEND=tensorflow or torch, or build the task with "
                "preprocessor=None and preprocess the data yourself."
            ) from error
    # Keras's own layers do the same, and JAX can neither trace nor export KerasHub's.
    resizing = keras.layers.Resizing.from_config(converter.resizing.get_config())
    scale, offset = (
        np.reshape(usual if own is None else own, (1, 1, -1) if is_last else (-1, 1, 1)).tolist()
        for own, usual in ((converter.scale, 1), (converter.offset, 0))
    )
    rescaling = keras.layers.Rescaling(
        scale, offset, dtype=converter.dtype_policy, name=converter.name
    )
    return images, rescaling(resizing(images) if converter.image_size else images)


def first_resizing(members: Sequence[keras.Model]) -> keras.Layer | None:
    """The `Resizing` that all the members begin with, if there is one."""
    graphs = list(map(layer_utils.graph_of, members))
    if not all(graph is not None and len(graph.inputs) == 1 for graph in graphs):
        return None
    readers = [
        operation
        for member, graph in zip(members, graphs, strict=True)
        for operation, *arguments, _ in layer_utils.graph_calls(member)
        if any(one is graph.inputs[0] for one in keras.tree.flatten(arguments))
    ]
    are_resizing = all(type(one) is keras.layers.Resizing for one in readers)
    is_one = are_resizing and len(set(map(comparing.identity, readers))) == 1
    return readers[0] if is_one else None
