"""Each job goes from training to a served model that has learned, in a few epochs."""

import importlib
import importlib.util
import re
import sys

import pytest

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
