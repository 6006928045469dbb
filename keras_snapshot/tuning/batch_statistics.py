"""Running a network on each batch's own statistics, and setting its own to those of some data."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.compat import layer_utils
from keras_snapshot.compat.layer_utils import stateless_scope
from keras_snapshot.compat.private import patched
from keras_snapshot.ensemble.wrappers import FunctionModel
from keras_snapshot.tuning import networks
from keras_snapshot.utils import input_specs
from keras_snapshot.utils.arguments import ceil_divide
from keras_snapshot.utils.batches import Batch, rows_in
from keras_snapshot.utils.input_specs import map_inputs

_LEAST_VALUES = 8  # For each channel.

MAX_ROWS, _MAX_BYTES = 2**14, 2**29

_BATCH_ROWS, _BATCH_BYTES = 64, 2**26

Part = tuple[Any, Any]  # A random number for each row, and those rows' inputs.


def learning_places(network: keras.Model, inputs: Any) -> list[int]:
    """Which `BatchNormalization` layers training updates. One may be frozen, or told not to."""
    if not (layers := _normalizers(network)):
        return []
    tensors = input_specs.map_inputs(ops.convert_to_tensor, inputs)
    with keras.StatelessScope() as scope:
        network(tensors, **layer_utils.call_arguments(network, training=True))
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
        with stateless_scope([network], {}):
            outputs = network(inputs, **layer_utils.call_arguments(network))
    return outputs, {place: ops.stack(own) for place, own in seen.items()}


def recompute(
    network: keras.Model, places: list[int], like: keras.Model, batches: Iterable[Any]
) -> None:
    """Give the layers at `places` the statistics of `batches`. This is compiled as `like` is."""
    model = FunctionModel(like, lambda inputs: run_by_batch(network, places, inputs)[1], [network])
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
        stack.enter_context(patched(layer, call=inferring(layer)))
    return stack


def _normalizers(network: keras.Model) -> list[keras.Layer]:
    kind = keras.layers.BatchNormalization
    return [layer for layer in layer_utils.all_layers(network) if isinstance(layer, kind)]


@contextlib.contextmanager
def _measuring(layer: keras.Layer, seen: list[Any]) -> Iterator[None]:
    """Have `layer` note its batch's statistics, which at a momentum of 0 it takes on."""
    call = layer.call

    @functools.wraps(call)
    def measuring(*args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **{**kwargs, "training": True})
        seen.append(ops.stack([layer.moving_mean.value, layer.moving_variance.value]))
        return outputs

    with patched(layer, call=measuring, momentum=0.0):
        yield


def mixed_batches(batches: Iterable[Batch]) -> list[Any]:
    """The inputs, shuffled and batched anew. Samples of weight 0 are left out.

    Small batches, and those of sorted data, would each be normalized by statistics of their own.
    """
    generator, parts = np.random.default_rng(0), list[Part]()
    cutoff, held, size = 1.0, 0, 0
    for batch in batches:
        rows = rows_in(batch.inputs)
        row_bytes = max(sum(one.nbytes for one in _leaves(batch.inputs)) // max(rows, 1), 1)
        size = max(size, rows, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))
        limit = min(MAX_ROWS, max(_MAX_BYTES // row_bytes, size))
        parts += _below(
            [(np.where(_counts(batch), generator.random(rows), 1), batch.inputs)], cutoff
        )
        held += rows
        if held > 1.5 * limit:
            keys = np.sort(np.concatenate([[cutoff], *(own for own, _ in parts)]))
            cutoff, held = keys[: limit + 1][-1], min(limit, len(keys))
            parts = _below(parts, cutoff)
    by_shape = collections.defaultdict(list)  # Sequences may have another length in each batch.
    for part in parts:
        by_shape[tuple(one.shape[1:] for one in _leaves(part[1]))].append(part)
    return [inputs for own in by_shape.values() for inputs in _batched(own, size)]


def _counts(batch: Batch) -> Any:
    rows = rows_in(batch.inputs)
    weights = [one.reshape(rows, -1).any(axis=1) for one in _leaves(batch.weights)]
    return np.any(weights, axis=0) if weights else np.ones(rows, bool)


def _below(parts: list[Part], cutoff: float) -> list[Part]:
    chosen = ((keys < cutoff, keys, inputs) for keys, inputs in parts)
    return [(keys[rows], _take(inputs, rows)) for rows, keys, inputs in chosen if rows.any()]


def _batched(parts: list[Part], size: int) -> list[Any]:
    keys, inputs = keras.tree.map_structure(
        lambda *own: None if own[0] is None else np.concatenate(own), *parts
    )
    return [
        _take(inputs, own) for own in np.array_split(keys.argsort(), ceil_divide(len(keys), size))
    ]


def _take(inputs: Any, rows: Any) -> Any:
    return map_inputs(lambda one: one[rows], inputs)


def _leaves(nest: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(nest) if leaf is not None]
