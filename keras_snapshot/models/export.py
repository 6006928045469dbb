"""Exporting a model. A SavedModel gets the model's own input and output names."""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_snapshot.ground import backend, files
from keras_snapshot.ground.backend import portability
from keras_snapshot.ground.signature import Signature, map_inputs


def write(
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
    with _replacing(files.expanded(filepath)) as path, portability.for_any_device(model):
        if format == "tf_saved_model":
            _saved_model(model, path, input_signature, output_names, verbose is not False, options)
        else:
            keras.Model.export(model, path, format, verbose, input_signature, **options)


def default_signature(model: keras.Model, inputs: Any) -> Callable[[Any], Any]:
    """What `tf.saved_model.save` serves, in the form that it has for a functional model."""
    tf = backend.tensorflow()

    @tf.function(
        input_signature=[map_inputs(lambda one: tf.TensorSpec(one.shape, one.dtype), inputs)]
    )
    def serving_default(inputs: Any) -> Any:
        with portability.for_any_device(model):
            return model(inputs, training=False)

    function: Callable[[Any], Any] = serving_default
    return function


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
