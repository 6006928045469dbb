import csv

import keras
import numpy as np
import pytest

from benchmarks import one_line, one_line_tables, tasks
from tests.helpers import ROOT, noisy


def test_the_manuals_tables_are_those_of_the_committed_rows():
    with (ROOT / "benchmarks/results/one_line.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["task"] for row in rows} == set(tasks.TASKS)
    for table in one_line_tables.as_text(rows).split("\n\n"):
        assert table in (ROOT / "docs/results.md").read_text()


@pytest.mark.backends("torch")
def test_a_runs_figures_are_those_of_its_best_epoch_on_the_test_rows(tmp_path, monkeypatch):
    parts = {name: noisy(64, seed) for seed, name in enumerate(("train", "val", "test"))}
    arrays = {
        f"{xy}_{name}": own for name in parts for xy, own in zip("xy", parts[name], strict=True)
    }
    np.savez(tmp_path / "letter.npz", **arrays)
    monkeypatch.setattr(tasks, "epochs_of", lambda _: 3)
    found = one_line.Task("letter", tmp_path, tmp_path).run("cosine", 0.01, 0, watched=True)
    (path,), (x, y) = tmp_path.rglob("best.keras"), parts["test"]
    probabilities = keras.saving.load_model(path, compile=False).predict(x, verbose=0)
    expected = (
        -np.log(probabilities[np.arange(64), y]).mean(),
        (probabilities.argmax(1) != y).mean(),
    )
    assert found["single"] == pytest.approx(expected, abs=1e-5)
