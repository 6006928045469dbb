"""One pass over data in any form that `evaluate` takes."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray

from keras_snapshot.compat import trainer_utils
from keras_snapshot.utils import arguments, progress

type Array = NDArray[Any]

_LONG_PASS_SECONDS = 2.0
_INFINITE_CARDINALITY = -1  # tf.data's.


class Batch(NamedTuple):
    """NumPy arrays, nested as the data nests them. What the data lacks is `None`."""

    inputs: Any
    labels: Any
    weights: Any


def read_batches(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: Any = 0,
    shuffle: bool = False,
) -> Iterator[Batch]:
    """Go through the data once, so that a dataset that reshuffles keeps its rows together.

    The arguments are those of `evaluate`. With `verbose="auto"`, a progress bar appears once the
    pass has proved long. `shuffle` applies to arrays alone.
    """
    progress.check_verbose(verbose)
    if batch_size is not None:
        batch_size = arguments.whole_number("batch_size", batch_size)
    if steps is not None:
        steps = arguments.whole_number("steps", steps)
    elif is_endless(x):
        raise ValueError("The data repeats without end. Pass `steps`: how many batches to read.")
    y, sample_weight, shuffle = as_array(y), as_array(sample_weight), shuffle and are_arrays(x)
    if y is None and sample_weight is not None:  # Keras would drop the weights.
        batches = read_batches(x, sample_weight, None, batch_size, steps, verbose, shuffle)
        return (Batch(batch.inputs, None, batch.labels) for batch in batches)
    adapter = trainer_utils.data_adapter(x, y, sample_weight, batch_size, steps, shuffle)
    total = min(filter(None, (steps, adapter.num_batches)), default=None)
    return _with_progress(_one_pass(adapter, total), total, verbose)


def are_arrays(x: Any) -> bool:
    """Whether `x` is the data itself, and not a source of batches."""
    return all(one is None or hasattr(one, "shape") for one in keras.tree.flatten(x))


def rows_in(inputs: Any) -> int:
    return int(next(leaf for leaf in keras.tree.flatten(inputs) if leaf is not None).shape[0])


def _one_pass(adapter: Any, total: int | None) -> Iterator[Batch]:
    is_empty = True
    adapter.on_epoch_begin()
    try:
        for data in itertools.islice(adapter.get_numpy_iterator(), total):
            inputs, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
            parts = inputs, as_array(labels), as_array(weights)
            is_empty, batch = False, Batch(*keras.tree.map_structure(_dense, parts))
            if any(getattr(one, "ndim", 1) == 0 for one in keras.tree.flatten(batch.labels)):
                raise ValueError("The data comes sample by sample. Batch it, as with `.batch(32)`.")
            yield batch
    finally:
        adapter.on_epoch_end()  # Which stops the workers of a PyDataset.
    if is_empty:
        raise ValueError("The data is empty. Pass at least one sample.")


def _with_progress(batches: Iterable[Batch], total: int | None, verbose: Any) -> Iterator[Batch]:
    bar = keras.utils.Progbar(total, verbose=1 if verbose == "auto" else verbose)
    due = time.monotonic() + (_LONG_PASS_SECONDS if verbose == "auto" else 0)
    count, shown = 0, False
    for count, batch in enumerate(batches, 1):
        yield batch
        shown = time.monotonic() >= due
        if shown and count != total:
            bar.update(count, finalize=False)
    if shown:
        bar.target = count
        bar.update(count, finalize=True)


def is_endless(x: Any) -> bool:
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches is None
    cardinality = getattr(type(x), "cardinality", None)
    return callable(cardinality) and int(cardinality(x)) == _INFINITE_CARDINALITY


def as_array(values: Any) -> Any:
    """Labels or weights, with arrays in place of what Keras cannot slice or would misread."""
    if isinstance(values, list | tuple) and all(map(np.isscalar, keras.tree.flatten(values))):
        values = np.asarray(values)  # Keras would take it for a list of outputs.

    def numbers(leaf: Any) -> Any:
        leaf = leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf  # It may be categorical.
        if isinstance(leaf, np.ndarray) and leaf.size and isinstance(leaf.flat[0], str | bytes):
            raise ValueError(
                f"Labels and sample weights must be numbers. Received: {leaf.item(0)!r}. Encode "
                "them as for training."
            )
        return leaf

    return keras.tree.map_structure(numbers, values)


def _dense(leaf: Any) -> Any:
    return leaf if leaf is None else np.asarray(leaf.todense() if hasattr(leaf, "nnz") else leaf)
