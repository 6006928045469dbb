"""A random sample of one pass of data, in batches whose statistics are those of the whole."""

import collections
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground.arguments import ceil_divide
from keras_snapshot.ground.batches import Batch, rows_in
from keras_snapshot.ground.signature import map_inputs

MAX_ROWS, MAX_BYTES = 2**14, 2**29

_BATCH_ROWS, _BATCH_BYTES = 64, 2**26

Part = tuple[Any, Any]  # A random number for each row, and those rows' inputs.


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
        limit = min(MAX_ROWS, max(MAX_BYTES // row_bytes, size))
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
