"""Every release must open `format_1/`. Never write that directory again.

It holds a two-class softmax without a bias, whose kernel was [[0, k]] in snapshot k.
"""

import shutil

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.helpers import ROOT, checkpoint, saved

DIRECTORY = ROOT / "tests/store/format_1"
X, Y = np.array([[1.0], [-2.0]], "float32"), np.array([1, 1])


def test_it_opens_whole():
    ensemble = ks.SnapshotEnsemble.from_directory(DIRECTORY)
    second = np.mean([1 / (1 + np.exp(-k * X[:, 0])) for k in (1, 2)], axis=0)
    np.testing.assert_allclose(ensemble.predict(X, verbose=0)[:, 1], second, rtol=1e-5)
    scores = ensemble.evaluate(X, Y, verbose=0, return_dict=True)
    assert scores == pytest.approx({"loss": -np.log(second).mean(), "accuracy": 0.5}, rel=1e-5)
    assert [(one["step"], one["epoch"]) for one in ensemble.run["snapshots"]] == [(2, 1), (4, 2)]


def test_it_can_be_extended(run):
    shutil.copytree(DIRECTORY, run)
    model = keras.saving.load_model(run / saved(run, "file")[-1])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(X, Y, verbose=0, callbacks=[checkpoint(run, 3)])
    assert len(ks.SnapshotEnsemble.from_directory(run).members) == 3
