"""Running a network on each batch's own statistics, and setting its own to those of some data."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.ground import internals, signature
from keras_snapshot.ground.batches import rows_in
from keras_snapshot.models.beside import Beside
from keras_snapshot.models.stacking import isolated
from keras_snapshot.tuning import networks

_LEAST_VALUES = 8  # For each channel.


def learning_places(network: keras.Model, inputs: Any) -> list[int]:
    """Which `BatchNormalization` layers training updates. One may be frozen, or told not to."""
    if not (layers := _normalizers(network)):
        return []
    tensors = signature.map_inputs(ops.convert_to_tensor, inputs)
    with keras.StatelessScope() as scope:
        network(tensors, **internals.call_arguments(network, training=True))
    updates = (scope.get_current_value(layer.moving_mean) for layer in layers)
    return [place for place, update in enumerate(updates) if update is not None]


def least_rows(network: keras.Model, places: list[int]) -> int:
    """How many samples the layers at `places` need. Images and sequences give many values each."""
    if not places:
        return 1
    layers = _normalizers(network)
    takes_vectors = any(layers[place].input_spec.ndim == 2 for place in places)
    return 2 * _LEAST_VALUES if takes_vectors else _LEAST_VALUES


def run_by_batch(
    network: keras.Model, places: list[int], inputs: Any
) -> tuple[Any, dict[str, Any]]:
    """The outputs in inference, but with the layers at `places` normalizing as in training.

    Also by place, the mean and variance that each call of that layer saw. No variable changes.
    """
    layers, seen = _normalizers(network), {str(place): list[Any]() for place in places}
    with contextlib.ExitStack() as stack:
        for place in places:
            stack.enter_context(_measuring(layers[place], seen[str(place)]))
        with isolated([network], {}):
            outputs = network(inputs, **internals.call_arguments(network))
    return outputs, {place: ops.stack(own) for place, own in seen.items()}


def recompute(
    network: keras.Model, places: list[int], like: keras.Model, batches: Iterable[Any]
) -> None:
    """Give the layers at `places` the statistics of `batches`. This is compiled as `like` is."""
    model = Beside(like, lambda inputs: run_by_batch(network, places, inputs)[1], [network])
    totals: dict[str, Any] = {}
    rows = 0
    for inputs in batches if places else ():
        rows += (count := rows_in(inputs))
        for place, calls in model.predict_on_batch(inputs).items():
            means, variances = np.moveaxis(calls.astype(np.float64), 1, 0)
            powers = np.array([means, variances + means**2]).mean(axis=1)
            totals[place] = totals.get(place, 0) + count * powers
    layers = _normalizers(network)
    for place, total in totals.items():
        layer, (mean, square) = layers[int(place)], total / rows
        if not np.isfinite(total).all():
            raise networks.not_finite(
                "average_weights", f"the statistics of '{layer.name}' are not finite"
            )
        variance = np.maximum(square - mean**2, 0)
        for weight, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            weight.assign(value.astype(weight.dtype))


def held_on_small_batches(network: keras.Model) -> contextlib.ExitStack:
    """A scope in which a batch too small to have statistics is normalized as in inference."""

    def inferring(layer: keras.Layer) -> Any:
        call, channels = layer.call, layer.moving_mean.shape[0]

        @functools.wraps(call)
        def wrapper(inputs: Any, **options: Any) -> Any:
            usual = functools.partial(call, inputs, **options)
            held = functools.partial(usual, training=False)
            shape = ops.shape(inputs) if options.get("training") else [0]
            is_small = (shape[0] < 2) | (math.prod(shape) < _LEAST_VALUES * channels)
            if isinstance(is_small, bool):
                return held() if is_small else usual()
            return ops.cond(is_small, held, usual)

        return wrapper

    stack = contextlib.ExitStack()
    for layer in _normalizers(network):
        stack.enter_context(internals.shadowed(layer, call=inferring(layer)))
    return stack


def _normalizers(network: keras.Model) -> list[keras.Layer]:
    kind = keras.layers.BatchNormalization
    return [layer for layer in internals.all_layers(network) if isinstance(layer, kind)]


@contextlib.contextmanager
def _measuring(layer: keras.Layer, seen: list[Any]) -> Iterator[None]:
    """Have `layer` note its batch's statistics, which at a momentum of 0 it takes on."""
    call = layer.call

    @functools.wraps(call)
    def measuring(*args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **{**kwargs, "training": True})
        seen.append(ops.stack([layer.moving_mean.value, layer.moving_variance.value]))
        return outputs

    with internals.shadowed(layer, call=measuring, momentum=0.0):
        yield
