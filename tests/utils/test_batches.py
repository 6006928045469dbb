"""Data in any form comes out as one pass of aligned batches."""

import importlib.util
import itertools

import keras
import numpy as np
import pytest
import scipy.sparse

from keras_snapshot.utils import batches
from keras_snapshot.utils.batches import read_batches

Y = np.arange(10)
X, W = np.stack([Y, -Y], axis=1).astype("float32"), (Y * 2).astype("float32")


class Shuffling(keras.utils.PyDataset):
    def __init__(self, count=3, **options):
        super().__init__(**options)
        self.count, self.order = count, Y

    @property
    def num_batches(self):
        return self.count

    def on_epoch_begin(self):
        self.order = np.random.permutation(10)

    def __getitem__(self, index):
        rows = self.order[index % 3 * 4 :][:4]
        return X[rows], Y[rows], W[rows]


def tf_data():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y, W)).shuffle(10).batch(4)


def data_loader():
    import torch

    rows = torch.utils.data.TensorDataset(*map(torch.tensor, (X, Y, W)))
    return (torch.utils.data.DataLoader(rows, 4, shuffle=True),)


def frames():
    import pandas as pd

    index = Y[::-1]
    return (
        pd.DataFrame(X.astype(float), index),
        pd.Series(Y, index, "category"),
        pd.Series(W, index),
    )


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(lambda: (X, Y, W, 4), id="arrays"),
        pytest.param(lambda: (X, Y.tolist(), W.tolist()), id="lists"),
        pytest.param(lambda: ({"x": X}, {"y": Y}, W), id="dicts"),
        pytest.param(lambda: tuple(map(keras.ops.convert_to_tensor, (X, Y, W))), id="tensors"),
        pytest.param(lambda: (scipy.sparse.csr_matrix(X), Y, W), id="sparse"),
        pytest.param(lambda: (Shuffling(),), id="PyDataset"),
        pytest.param(lambda: (Shuffling(workers=2),), id="workers"),
        pytest.param(lambda: ((Shuffling()[i] for i in range(3)),), id="generator"),
        pytest.param(lambda: (tf_data(),), id="tf.data", marks=needs("tensorflow")),
        pytest.param(data_loader, marks=pytest.mark.backends("torch")),
        pytest.param(frames, marks=needs("pandas")),
    ],
)
def test_each_row_comes_once_with_its_label_and_weight(data):
    found = [keras.tree.flatten(batch) for batch in read_batches(*data())]
    assert all(type(array) is np.ndarray for batch in found for array in batch)
    x, y, w = (np.concatenate(arrays) for arrays in zip(*found, strict=True))
    order = np.argsort(y.ravel())
    for actual, expected in ((x, X), (y.ravel(), Y), (w.ravel(), W)):
        np.testing.assert_array_equal(actual[order], expected)


def test_what_the_data_lacks_is_none():
    ((inputs, labels, weights),) = read_batches([X, -X])
    assert (len(inputs), labels, weights) == (2, None, None)


def test_steps_end_data_that_has_no_end():
    assert len(list(read_batches(((X, Y) for _ in itertools.count()), steps=5))) == 5
    assert len(list(read_batches(Shuffling(None), steps=5))) == 5
    with pytest.raises(ValueError, match="Pass `steps`"):
        read_batches(Shuffling(None))


@needs("tensorflow")
def test_a_repeating_dataset_needs_steps():
    with pytest.raises(ValueError, match="Pass `steps`"):
        read_batches(tf_data().repeat())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": X[:0]}, "empty"),
        ({"x": X, "y": Y[:5]}, "cardinality"),
        ({"x": X, "y": ["cat"] * 10}, "must be numbers. Received: 'cat'"),
        ({"x": X, "batch_size": 0}, "`batch_size`"),
        ({"x": X, "steps": -1}, "`steps`"),
        ({"x": X, "verbose": "yes"}, "`verbose`"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        list(read_batches(**options))


@pytest.mark.parametrize(
    ("verbose", "long_pass", "shown"),
    [("auto", 1e9, False), ("auto", 0, True), (1, 1e9, True), (2, 1e9, True), (0, 0, False)],
)
def test_a_long_pass_shows_progress(verbose, long_pass, shown, capsys, monkeypatch):
    monkeypatch.setattr(batches, "_LONG_PASS_SECONDS", long_pass)
    list(read_batches((Shuffling()[i] for i in range(3)), verbose=verbose))
    assert ("3/3" in capsys.readouterr().out) == shown
