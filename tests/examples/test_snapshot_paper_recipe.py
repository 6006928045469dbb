"""The search for the recipe, and its check."""

import numpy as np
import pytest

from benchmarks import recipe
from examples.snapshot_paper import options, results
from tests.examples.paper_runs import npz
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("stage", "task", "name"),
    [
        ("search", "cifar100", "variants"),
        ("search", "fashion_mnist", "variants"),
        ("check", "cifar100", "cifar100_small"),
        ("check", "fashion_mnist", "fashion_mnist"),
        ("check", "letters", "letters"),
    ],
)
def test_each_run_of_a_command_has_a_committed_result(tmp_path, stage, task, name):
    shared, runs = recipe.commands(stage, task, seeds=3)
    committed = [one["settings"] for one in results.read([ROOT / f"benchmarks/results/{name}.csv"])]
    paths = ["--data", npz(tmp_path / f"{task}.npz"), "--out", "unused"]
    for run in runs:
        settings = options.parse([*paths, *f"{shared} --method {run}".split()])[1]
        assert settings in committed
        assert bool(settings["validation"]) == (stage == "search")


def test_a_table_of_letters_is_learned(tmp_path, monkeypatch, capsys):
    noise = np.random.default_rng(0).integers(0, 4, (800, 2))
    rows = [f"{'AB'[i % 2]},{a + 12 * (i % 2)},{b}\n" for i, (a, b) in enumerate(noise)]
    (tmp_path / "letters.data").write_text("".join(rows))
    monkeypatch.setitem(recipe.TASKS, "letters", "--network mlp --epochs 6 --num-snapshots 2")
    monkeypatch.setattr(recipe, "RIVALS", ["redraw"])
    command = ["check", "letters", str(tmp_path / "letters.data"), "--out", str(tmp_path)]
    recipe.main([*command, "--seeds", "1"])
    printed = capsys.readouterr().out
    assert "judged on 160 test samples" in printed
    assert "| `redraw` | 1 | 0.00 |" in printed

    (tmp_path / "letters.data").write_text("A,B\n")
    with pytest.raises(SystemExit, match="a class and then numbers"):
        recipe.main(command)
