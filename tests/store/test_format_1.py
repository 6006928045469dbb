"""Every release must open `format_1/` and `saved_1/`. Never write those directories again.

It holds a two-class softmax without a bias, whose kernel was [[0, k]] in snapshot k. The saved
ensemble has the weights 1 and 3 and a temperature of 2. The cascade runs the newer member first.
"""

import shutil

import keras
import numpy as np
import pytest
from scipy.special import expit, logit

import keras_snapshot as ks
from tests.helpers import ROOT, checkpoint, manifest, saved

DIRECTORY = ROOT / "tests/store/format_1"
X, Y = np.array([[1.0], [-2.0]], "float32"), np.array([1, 1])


def test_it_opens_whole():
    ensemble = ks.SnapshotEnsemble.from_directory(DIRECTORY)
    second = np.mean([1 / (1 + np.exp(-k * X[:, 0])) for k in (1, 2)], axis=0)
    np.testing.assert_allclose(ensemble.predict(X, verbose=0)[:, 1], second, rtol=1e-5)
    scores = ensemble.evaluate(X, Y, verbose=0, return_dict=True)
    assert scores == pytest.approx({"loss": -np.log(second).mean(), "accuracy": 0.5}, rel=1e-5)
    assert [(one["step"], one["epoch"]) for one in ensemble.run["snapshots"]] == [(2, 1), (4, 2)]


def test_saved_models_open_whole():
    def opened(name):
        return keras.saving.load_model(ROOT / f"tests/store/saved_1/{name}.keras")

    older, newer = (expit(k * X[:, 0]) for k in (1, 2))
    tuned = expit(logit((older + 3 * newer) / 4) / 2)
    assert opened("ensemble").evaluate(X, Y, verbose=0)[0] == pytest.approx(-np.log(tuned).mean())
    answers = opened("uncertainty").predict(X, verbose=0)
    np.testing.assert_allclose(answers["label"][:, 1], tuned, rtol=1e-5)
    cascaded = opened("cascade").predict(X, verbose=0)[:, 1]
    np.testing.assert_allclose(cascaded, [(older[0] + newer[0]) / 2, newer[1]], rtol=1e-5)


def test_views_a_schedule_and_an_optimizer_open_whole():
    viewed = keras.saving.load_model(ROOT / "tests/store/saved_1/views.keras")
    image = np.array([1.0, 0.0], "float32").reshape(1, 1, 2, 1)  # Each member weighs them 1 and 10.
    assert viewed.predict(image, verbose=0).item() == pytest.approx((10 + 1) / 2)
    optimizer = keras.saving.load_model(ROOT / "tests/store/saved_1/compiled.keras").optimizer
    assert (type(optimizer), optimizer.momentum) == (ks.RolloffSGD, 0.5)
    assert float(optimizer.learning_rate) == pytest.approx(0.05)  # One step into a cycle of two.


def test_it_can_be_extended(run):
    shutil.copytree(DIRECTORY, run)
    model = keras.saving.load_model(run / saved(run, "file")[-1])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(X, Y, verbose=0, callbacks=[checkpoint(run, 3)])
    assert len(ks.SnapshotEnsemble.from_directory(run).members) == 3
    assert (manifest(run)["format"], manifest(run)["status"]) == (2, "finished")
