"""Exporting a model with its members' input and output names."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_snapshot.compat import backend, files, layer_utils
from keras_snapshot.scoring.signature import Signature
from keras_snapshot.utils import image_tasks, progress, text
from keras_snapshot.utils.input_specs import map_inputs


def export_model(
    model: keras.Model,
    members: Sequence[keras.Model],
    known: Signature,
    filepath: str | os.PathLike[str],
    format: str,
    verbose: bool | None,
    input_signature: list[Any] | None,
    options: dict[str, Any],
) -> None:
    """Export `model` with the signature `known`. The later arguments are those of `export`.

    If the signature has no outputs, the model gives a flat dict, whose keys are their names. If
    the `members` tokenize, so does a SavedModel.
    """
    task, texts = members[-1], None
    if layer_utils.text_preprocessor(task) and format == "tf_saved_model":
        given = input_signature or [keras.InputSpec("string", (None,), name="text")]
        texts, input_signature = (given, None) if text.has_text(given) else (None, given)
    input_signature = input_signature or _input_specs(known.inputs)
    if resizing := _untraceable_resizing(members, input_signature):
        images, (spec,) = input_signature, keras.tree.flatten(input_signature)
        shape = resizing.compute_output_shape(tuple(spec.shape))
        input_signature = [keras.InputSpec(task.inputs[0].dtype, shape, name=spec.name)]
    with (
        progress.stages(0 if verbose is False else "auto") as announce,
        _replacing(files.expanded(filepath)) as path,
        backend.for_any_device(model),
    ):
        announce(f"Exporting to '{filepath}': tracing the model")
        if format != "tf_saved_model":
            keras.Model.export(model, path, format, verbose, input_signature, **options)
            return
        options = backend.saved_model_options(options)
        archive = _archive_of(model)

        def call(inputs: Any) -> Any:
            return model(inputs, training=False)

        name, prepare = "serve", None
        if resizing:
            name, cast = "serve_resized", backend.tensorflow().cast
            prepare = _tf_function(lambda one: resizing(cast(one, task.inputs[0].dtype)), images)
        elif prepare := texts and _tokenizer(task, texts, archive):
            # JAX cannot export KerasHub's layers for sequences of any length.
            name, tokens = "serve_tokens", prepare.get_concrete_function().structured_outputs
            input_signature = [
                {
                    key: keras.InputSpec(one.dtype.name, (None, *one.shape[1:]), name=key)
                    for key, one in tokens.items()
                }
            ]
        serve = archive.add_endpoint(name, call, input_signature, **options)
        if prepare:
            on_prepared = serve
            serve = _add(archive, "serve", lambda inputs: on_prepared(prepare(inputs)), prepare)
        _add(archive, "serving_default", _by_name(serve, known), serve)
        announce(f"Exporting to '{filepath}': writing {model.count_params():,} weights")
        archive.write_out(path, verbose=verbose is not False)


def _untraceable_resizing(members: Sequence[keras.Model], specs: list[Any]) -> keras.Layer | None:
    """The members' `Resizing`, if it is to take images of any size, which JAX cannot export."""
    is_open = any(None in tuple(getattr(one, "shape", ()))[1:] for one in keras.tree.flatten(specs))
    return image_tasks.first_resizing(members) if is_open and backend.HAS_STATIC_SHAPES else None


def _tf_function(function: Callable[[Any], Any], specs: list[Any]) -> Any:
    tf = backend.tensorflow()
    specs = keras.tree.map_structure(
        lambda one: tf.TensorSpec(one.shape, one.dtype, one.name), specs
    )
    return tf.function(lambda inputs: function(inputs), input_signature=specs)


def _archive_of(model: keras.Model) -> Any:
    """If Keras tracked the model itself, it would trace each member again, to find its tables."""
    backend.tensorflow()
    archive, holder = keras.export.ExportArchive(), keras.Layer()
    holder.held, holder.built = list(model.variables), True
    archive.track(holder)
    backend.track_resources(archive, layer_utils.all_layers(model))
    return archive


def _add(archive: Any, name: str, function: Callable[[Any], Any], like: Any) -> Any:
    """Add an endpoint that takes what the TensorFlow function `like` does."""
    tf = backend.tensorflow()
    traced = tf.function(function, input_signature=like.input_signature, autograph=False)
    traced.get_concrete_function()
    return archive.add_endpoint(name, traced)


def _by_name(serve: Any, known: Signature) -> Callable[[Any], dict[str, Any]]:
    names = [output.name for output in known.outputs]

    def by_name(inputs: Any) -> dict[str, Any]:
        outputs = serve(inputs)
        return dict(zip(names, keras.tree.flatten(outputs), strict=True) if names else outputs)

    return by_name


def _tokenizer(task: keras.Model, texts: list[Any], archive: Any) -> Any:
    """The task's preprocessing as a TensorFlow function, or `None` if it cannot be one."""
    tf = backend.tensorflow()

    def tokenize(inputs: Any) -> Any:
        tokens = keras.utils.unpack_x_y_sample_weight(task.preprocess_samples(inputs))[0]
        return {name: tf.cast(tokens[name], one.dtype) for name, one in task.input.items()}

    function = _tf_function(tokenize, texts)
    try:
        graph = function.get_concrete_function().graph.as_graph_def()
        nodes = [*graph.node, *(node for one in graph.library.function for node in one.node_def)]
        if any("PyFunc" in node.op for node in nodes):
            raise ValueError("it runs Python code.")
    except Exception as error:
        warnings.warn(
            "TensorFlow cannot hold this tokenizer, so the export takes tokens. Apply the task's "
            f"preprocessor before you call it. The cause: {error}",
            stacklevel=4,
        )
        return None
    backend.track_resources(archive, layer_utils.all_layers(task.preprocessor))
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
