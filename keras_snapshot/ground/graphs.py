"""The insides of functional models, and what Keras keeps behind a tensor, by private names."""

from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.common import AutocastScope, masking

from keras_snapshot.ground import internals, origins


def calls(model: keras.Model) -> Iterator[tuple[Any, tuple[Any, ...], dict[str, Any], list[Any]]]:
    """Each operation of a graph in running order, with its symbolic arguments and outputs."""
    by_depth = internals.graph_of(model)._nodes_by_depth
    for depth in sorted(by_depth, reverse=True):
        for node in by_depth[depth]:
            if node.operation and not node.is_input:
                yield node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


def is_transparent(layer: Any) -> bool:
    """Whether calling `layer` for inference does no more than make its `calls`."""
    return (
        isinstance(layer, keras.Model)
        and internals.graph_of(layer) is not None
        and origins.is_stock(type(layer).call)
        and origins.is_stock(type(layer).__call__)
        and layer.activity_regularizer is None
        # Releases of Keras differ on whether a recorded `training=True` holds at inference.
        and not any(options.get("training") for _, _, options, _ in calls(layer))
    )


def enter(model: keras.Model, inputs: Any, mask: Any) -> list[Any]:
    """Check and convert `inputs` as a call of a transparent model does, and flatten them."""
    masks = keras.tree.flatten(mask)
    if all(one is None for one in masks):
        masks = [mask_of(one) for one in keras.tree.flatten(inputs)]
    if model._convert_input_args:
        convert = model.dtype_policy.convert_input
        inputs = keras.tree.map_structure(
            lambda one: convert(one, model.autocast, model.input_dtype), inputs
        )
    model._assert_input_compatibility(inputs)
    flat: list[Any] = internals.graph_of(model)._standardize_inputs(inputs)
    for tensor, own in zip(flat, masks, strict=False):
        with_mask(tensor, own)
    return flat


def entry_settings(model: keras.Model) -> str:
    """The same text for two models whose `enter` does the same."""
    graph = internals.graph_of(model)
    inputs = keras.tree.map_structure(
        lambda one: repr(
            (
                one.shape,
                one.dtype,
                one.sparse,
                internals.is_optional(one),
                graph.inputs[1:] and one.name,
            )
        ),
        graph.input,
    )
    return repr((inputs, model._convert_input_args and (model.autocast, model.input_dtype)))


def takes_training(operation: Any) -> bool:
    return bool(getattr(operation, "_call_has_training_arg", False))


def without_autocast() -> Any:
    """A scope in which variables are not rounded as they are read, as under mixed precision."""
    return AutocastScope(None)


def uncast(variable: keras.Variable) -> Any:
    with without_autocast():
        return variable.value


def mask_of(tensor: Any) -> Any:
    return None if tensor is None else masking.get_keras_mask(tensor)


def with_mask(tensor: Any, mask: Any) -> Any:
    if mask is not None:
        masking.set_keras_mask(tensor, mask)
    return tensor
