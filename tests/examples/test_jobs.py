"""Each job goes from training to a served model that has learned, in a few epochs."""

import importlib
import importlib.util
import re
import sys

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.helpers import assert_close, checkpoint

pytestmark = pytest.mark.backends("tensorflow")

needs_hub = pytest.mark.skipif(not importlib.util.find_spec("keras_hub"), reason="needs KerasHub")


@pytest.fixture
def output_of(tmp_path, monkeypatch, capsys):
    def run(name, epochs):
        monkeypatch.setattr(sys, "argv", [name, "--out", str(tmp_path), "--epochs", str(epochs)])
        importlib.import_module(f"examples.jobs.{name}").main()
        return capsys.readouterr().out

    return run


def scores(text):
    return [float(score) for score in re.findall(r"[Ss]erved \w+ ([\d.]+)", text)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "epochs", "least"),
    [
        ("tabular", 5, 0.88),
        ("text", 3, 0.88),
        ("regression", 20, 0.88),
        ("segmentation", 6, 0.95),
        ("checkpoints", 6, 0.85),
        ("k_fold", 3, 0.9),
    ],
)
def test_a_job(output_of, name, epochs, least):
    assert min(scores(output_of(name, epochs))) > least


@pytest.mark.slow
@needs_hub
def test_hub_fine_tuning_holds_a_frozen_backbone_once(output_of, tmp_path):
    text = output_of("fine_tune", 2)
    assert re.findall(r"weights of ([\d.]+)", text) == ["1.00", "2.00"]
    assert min(scores(text)) > 0.5
    head, whole = (
        next(tmp_path.glob(f"{s}/serving/1/variables/*.data*")) for s in ("head", "whole")
    )
    assert head.stat().st_size < 0.55 * whole.stat().st_size


@pytest.mark.slow
@needs_hub
def test_hub_intents_are_served_from_raw_text(output_of):
    text = output_of("intents", 3)
    assert float(re.search(r"with the weights of ([\d.]+)", text)[1]) < 1.05
    assert min(scores(text)) > 0.7


def hub_classifier():
    import keras_hub

    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 64, offset=-2)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    return keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor)


@pytest.mark.slow
@needs_hub
def test_hub_preprocessing_is_applied_by_every_interface(run, tmp_path):
    x, y = np.random.default_rng(0).integers(0, 255, (8, 12, 10, 3), "uint8"), np.arange(8) % 3
    model = hub_classifier()
    model.fit(x, y, epochs=2, verbose=0, shuffle=False, callbacks=[checkpoint(run, 1)])
    expected = keras.ops.convert_to_numpy(keras.ops.log_softmax(model.predict(x, verbose=0)))
    ks.SnapshotEnsemble.from_directory(run).save(tmp_path / "e.keras")
    for ensemble in (ks.SnapshotEnsemble([model]), keras.saving.load_model(tmp_path / "e.keras")):
        assert_close(ensemble.predict(x, verbose=0), expected)
        assert_close(ensemble(x), expected)
        assert_close(ensemble.evaluate(x, y, verbose=0), model.evaluate(x, y, verbose=0))
    averaged = ks.average_weights(ks.SnapshotEnsemble([model, model]), x)
    assert averaged.predict(x, verbose=0).shape == (8, 3)
