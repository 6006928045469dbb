"""Looking over a model's weights, and matching them with another's."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import internals, lora

_SAMPLE = 1024


def inspect(model: keras.Model) -> tuple[int, str | None]:
    """A number that tells these values from a later step's, and the first weight not finite.

    The number is the same for `model` and for what Keras loads from its file.
    """
    fingerprint, broken = 0, None
    for weight, value in _as_saved(model):
        if not keras.backend.is_float_dtype(value.dtype):
            continue
        values = np.asarray(keras.ops.convert_to_numpy(value))
        sample = values.ravel()[:: max(values.size // _SAMPLE, 1)].astype("<f4")
        fingerprint += zlib.crc32(sample.tobytes())  # A sum, so that the order does not count.
        # An attention mask may be kept as a constant with minus infinity in it.
        if not (np.isfinite(values).all() or (not weight.trainable and (values < np.inf).all())):
            broken = broken or weight.path
    return fingerprint % 2**32, broken


def side_by_side(models: Sequence[keras.Layer]) -> list[tuple[keras.Variable, ...]]:
    """For each weight of models of one architecture, every model's."""

    def in_order(model: keras.Layer) -> list[keras.Variable]:
        places: dict[int, keras.Variable] = {}
        for layer in internals.all_layers(model):
            places.update(
                zip(map(id, internals.own_weights(layer)), own_in_order(layer), strict=True)
            )
        return [places.get(id(weight), weight) for weight in model.weights]

    return list(zip(*map(in_order, models), strict=True))


def differ_in_integers(layers: Sequence[keras.Layer]) -> bool:
    """Whether these layers of several models are quantized, and to other values."""
    columns = zip(*map(own_in_order, layers), strict=False) if layers[0].quantization_mode else ()
    codes = (column for column in columns if "int" in column[0].dtype)
    return any(not np.array_equal(one.numpy(), own[0].numpy()) for own in codes for one in own[1:])


def own_in_order(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's own weights. `quantize` leaves another order than building it quantized does."""
    own = internals.own_weights(layer)
    return sorted(own, key=lambda weight: weight.name) if layer.quantization_mode else own


def _as_saved(model: keras.Model) -> Iterator[tuple[keras.Variable, Any]]:
    """The values that a file would hold, each with a weight that it comes from."""
    merged: set[int] = set()
    for adapter in lora.adapters(model):
        merged.update(map(id, (adapter.a, adapter.b)))
        if not lora.is_merged(adapter):
            merged.update(map(id, internals.own_weights(adapter.layer)))
            store: dict[str, Any] = {}
            adapter.layer.save_own_variables(store)
            yield from ((adapter.b, value) for value in store.values())
    yield from ((weight, weight) for weight in model.weights if id(weight) not in merged)
