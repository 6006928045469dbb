"""Running several validation batches in one call of a model, and parting the results again."""

import contextlib
import itertools
from typing import Any

import keras
import numpy as np

from keras_snapshot.utils import trials
from keras_snapshot.utils.batches import rows_in

_ROWS_OF_TABLE, _WEIGHTS_OF_TABLE = 512, 2**20


def passes_over(batches: list[Any], model: keras.Model, run: Any) -> list[tuple[Any, list[int]]]:
    """What to run, each with the rows of the batches in it.

    For a small model on a table most of the time goes on each call, so its batches run together,
    if that gives the same.
    """
    rows = [rows_in(x) for x, _, _ in batches]
    count = _ROWS_OF_TABLE // max(rows)

    def passes(count: int) -> list[tuple[Any, list[int]]]:
        parts = (slice(start, start + count) for start in range(0, len(rows), count))
        return [(joined([(x, y) for x, y, _ in batches[p]]), rows[p]) for p in parts]

    is_table = all(
        isinstance(one, np.ndarray)
        and one.dtype.kind == "f"
        and one.shape == (size, *first.shape[1:2])
        for (x, _, _), size in zip(batches, rows, strict=True)
        for one, first in zip(*map(keras.tree.flatten, (x, batches[0][0])), strict=True)
    )
    if is_table and 1 < count < len(rows) / 8 and model.count_params() <= _WEIGHTS_OF_TABLE:
        with contextlib.suppress(Exception):  # It may take only batches of one size.
            (first, sizes), *_ = together = passes(count)
            apart = trials.arrays(list(map(run, batches[:count])))
            if trials.are_close(apart, trials.arrays(split(run(first), sizes)), tolerance=1e-5):
                return together
    return [(batch, [size]) for batch, size in zip(batches, rows, strict=True)]


def split(result: Any, rows: list[int]) -> list[Any]:
    if not rows[1:]:
        return [result]
    *arrays, penalties = result
    parts = itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *rows])))
    return [
        (*([one if one is None else one[part] for one in own] for own in arrays), penalties)
        for part in parts
    ]


def joined(nests: list[Any]) -> Any:
    def join(*parts: Any) -> Any:
        return np.concatenate(parts) if parts[1:] and parts[0] is not None else parts[0]

    return keras.tree.map_structure(join, *nests)
