"""Raw text for a KerasHub task, whose tokenizer runs outside the model."""

import functools
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import layer_utils
from keras_snapshot.compat.evaluation import on_host

_ROWS = 1024  # That are tokenized at a time.


def tokenized(task: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """`x`, `y` and `sample_weight` as a call of `task` takes them. Tokens stay as they are."""
    if layer_utils.text_preprocessor(task) is None:
        return x, y, sample_weight
    if hasattr(x, "map") and not hasattr(x, "shape"):  # A dataset, and no column of pandas.
        return x.map(functools.partial(_batch, task)), y, sample_weight
    if isinstance(x, str | bytes):
        raise ValueError(f"Pass a list of texts, also for a single one: [{x[:20]!r}].")
    if isinstance(x, list | np.ndarray) and not len(x):
        raise ValueError("The data is empty. Pass at least one text.")
    if not has_text(x):
        return x, y, sample_weight
    data = _map_columns(_as_array, (x, y, sample_weight))
    lengths = {len(column) for column in keras.tree.flatten(data) if column is not None}
    if len(lengths) > 1:
        raise ValueError(f"The texts, labels and weights differ in number: {sorted(lengths)}.")
    parts = []
    for start in range(0, lengths.pop(), _ROWS):
        x, *rest = _map_columns(lambda one: one[start : start + _ROWS], data)  # noqa: B023
        prepared = task.preprocess_samples(_map_columns(_as_texts, x), *rest)
        parts.append(keras.tree.map_structure(on_host, prepared))
    joined = keras.tree.map_structure(lambda *each: np.concatenate(each), *parts)
    return keras.utils.unpack_x_y_sample_weight(joined)


def tokenized_validation(task: keras.Model, data: Any) -> Any:
    """As `tokenized`, for what `fit` takes as `validation_data`."""
    if data is None or layer_utils.text_preprocessor(task) is None:
        return data
    if isinstance(data, list) and all(isinstance(one, str) for one in data):  # It has no labels.
        data = (data,)
    x, y, weights = tokenized(task, *keras.utils.unpack_x_y_sample_weight(data))
    return x if y is None else (x, y, weights)


def has_text(x: Any) -> bool:
    def is_text(leaf: Any) -> bool:
        dtype = getattr(leaf, "dtype", None)
        is_array = getattr(dtype, "kind", "") in ("U", "S", "O", "T") or str(dtype) == "string"
        return isinstance(leaf, str | bytes) or is_array or getattr(dtype, "name", "") == "string"

    return any(map(is_text, keras.tree.flatten(x)))


def _batch(task: keras.Model, *parts: Any) -> Any:
    """TensorFlow's datasets give the parts of a batch one by one, and Grain's as a tuple."""
    batch = parts if parts[1:] else parts[0]
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    if not has_text(x):
        return batch
    if isinstance(keras.tree.flatten(x)[0], np.ndarray | str):
        return keras.utils.pack_x_y_sample_weight(*tokenized(task, x, y, weights))
    return task.preprocess_samples(x, y, weights)


def _map_columns(function: Any, nest: Any) -> Any:
    """As for a task, a list is one column, and a tuple or a dict has several."""
    if isinstance(nest, tuple):
        return tuple(_map_columns(function, one) for one in nest)
    if isinstance(nest, dict):
        return {key: _map_columns(function, one) for key, one in nest.items()}
    return None if nest is None else function(nest)


def _as_array(column: Any) -> Any:
    if isinstance(column, list) and has_text(column):
        return np.array(column, object)  # NumPy's own strings are all as long as the longest.
    return np.asarray(column.numpy() if hasattr(column, "numpy") else column)


def _as_texts(column: Any) -> Any:
    if not has_text(column):
        return column
    texts = [one.decode() if isinstance(one, bytes) else one for one in column.tolist()]
    if wrong := [one for one in texts if not isinstance(one, str)]:
        raise ValueError(f"Each sample must be a string. Received: {wrong[0]!r}.")
    return texts
