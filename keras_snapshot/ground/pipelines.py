"""KerasHub's task models, which apply their preprocessor in `predict` but not when called."""

import keras

from keras_snapshot.ground import copying, internals, objectives


def image_converter(model: keras.Model) -> keras.Layer | None:
    """The layer that preprocesses a task's images, if any. Any other preprocessor is refused."""
    if not hasattr(model, "preprocess_samples"):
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
    """A text preprocessor has an `image_converter` too, which is `None`."""
    parts = ("image_converter", "tokenizer", "audio_converter")
    held = [getattr(preprocessor, name) for name in parts if hasattr(preprocessor, name)]
    return not held or any(part is not None for part in held)


def self_contained(model: keras.Model) -> keras.Model:
    """`model`, or for a task, a plain model of its layers that does what its `predict` does."""
    if not hasattr(model, "preprocess_samples"):
        return model
    converter = image_converter(model)
    with internals.uncompiled(model):
        plain = copying.clone_graph(model, lambda layer: layer)
    if converter is not None:
        is_last = converter.data_format == "channels_last"
        channels = model.inputs[0].shape[-1 if is_last else 1]
        images = keras.Input(
            (None, None, channels) if is_last else (channels, None, None), name="images"
        )
        plain.name = model.output_names[0]  # An output is named after its last layer.
        plain = keras.Model(images, plain(converter(images)), name=model.name)
    if found := objectives.of_model(model):
        plain.compile(keras.optimizers.SGD(), **objectives.with_fresh_metrics(found))
    return plain
