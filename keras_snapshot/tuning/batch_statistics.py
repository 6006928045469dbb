"""Setting a network's batch statistics to those of some data."""

import contextlib
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.ground import internals, signature
from keras_snapshot.ground.batches import rows_in
from keras_snapshot.models.beside import Beside


def recompute(network: keras.Model, like: keras.Model, batches: Iterable[Any]) -> None:
    """Measure the mean and variance that reach each `BatchNormalization` that learns them.

    Each normalizes by its batch meanwhile, as in training, and every other layer runs as in
    inference. The pass is compiled as the model `like` is.
    """
    batches = iter(batches)
    first = next(batches)
    layers = _normalizers(network) and _learning_layers(network, first)
    if not layers:
        return

    def moments(inputs: Any) -> dict[str, Any]:
        seen: dict[str, list[Any]] = {}
        with contextlib.ExitStack() as stack:
            for index, layer in enumerate(layers):
                call = _measuring(layer, seen.setdefault(str(index), []))
                stack.enter_context(internals.shadowed(layer, call=call, momentum=0.0))
            network(inputs, **internals.call_arguments(network))
        return {index: ops.stack(own) for index, own in seen.items() if own}

    model, rows = Beside(like, moments, [network]), 0
    totals: dict[str, Any] = {}
    for inputs in itertools.chain([first], batches):
        rows += (count := rows_in(inputs))
        for index, calls in model.predict_on_batch(inputs).items():
            means, variances = np.moveaxis(calls.astype(np.float64), 1, 0)
            powers = np.array([means, variances + means**2]).mean(axis=1)
            totals[index] = totals.get(index, 0) + count * powers
    for index, total in totals.items():
        layer, (mean, square) = layers[int(index)], total / rows
        layer.moving_mean.assign(mean.astype(layer.moving_mean.dtype))
        layer.moving_variance.assign(
            np.maximum(square - mean**2, 0).astype(layer.moving_mean.dtype)
        )


def _learning_layers(network: keras.Model, inputs: Any) -> list[keras.Layer]:
    """Those that training updates. One may be frozen, or be called with `training=False`."""
    tensors = signature.map_inputs(ops.convert_to_tensor, inputs)
    with keras.StatelessScope() as scope:
        network(tensors, **internals.call_arguments(network, training=True))
    return [
        layer
        for layer in _normalizers(network)
        if scope.get_current_value(layer.moving_mean) is not None
    ]


def _normalizers(network: keras.Model) -> list[keras.Layer]:
    kind = keras.layers.BatchNormalization
    return [layer for layer in internals.all_layers(network) if isinstance(layer, kind)]


def _measuring(layer: keras.Layer, seen: list[Any]) -> Any:
    """A `call` that notes its batch's statistics, which at a momentum of 0 the layer takes on."""
    call = layer.call

    @functools.wraps(call)
    def measuring(*args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **{**kwargs, "training": True})
        seen.append(ops.stack([layer.moving_mean.value, layer.moving_variance.value]))
        return outputs

    return measuring
