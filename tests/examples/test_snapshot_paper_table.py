"""The command that turns result files into the table and the figure."""

import json
import re

import numpy as np
import pytest

from examples.snapshot_paper import figure, options, results, table
from tests.examples.paper_runs import npz, train
from tests.helpers import ROOT, cosines

pytestmark = pytest.mark.backends("jax")  # Nothing here depends on the backend.

RESULTS = ROOT / "benchmarks/results"


@pytest.fixture
def printed(tmp_path, capsys):
    """The output for made-up runs of ResNet-110 on CIFAR-100, each with its error."""

    def tabulate(runs):
        for i, (text, error) in enumerate(runs.items()):
            command = f"--network resnet110 --data cifar100 --out unused --method {text}"
            settings = options.parse(command.split())[1]
            scores = {"error": error, "log_loss": 1}
            sizes = {"train_images": 50_000 - settings["validation"], "judged_images": 10_000}
            result = {**scores, **sizes, "members": [scores], "settings": settings, "hardware": "X"}
            (tmp_path / f"{i}.json").write_text(json.dumps(result))
        table.main([str(tmp_path), str(tmp_path / "0.json")])  # A file counts once.
        return capsys.readouterr().out

    return tabulate


def test_a_run_stands_beside_the_papers_figure(printed):
    text = printed(
        {"snapshot --learning-rate 0.2": 24, "snapshot --learning-rate 0.2 --seed 1": 25}
    )
    assert "| `resnet110` | snapshot 0.2 | 5.32 / not run | 24.19 / 24.50 ± 0.71 | 1.66 /" in text
    assert "| `densenet100` | single | 3.74 / not run | 19.25 / not run | - / not run |" in text
    assert text.count("not run") == 4 * (23 + 4) - 1
    assert "| `snapshot` | 2 | 24.50 ± 0.71 |" in text


def test_departures_stand_beside_the_figure(printed):
    text = printed(
        {
            "snapshot --learning-rate 0.4 --batch-size 256": 23,
            "single --no-augment": 29,
            "single --epochs 60": 27,
            "cosine": 26,
        }
    )
    assert "| 24.19 / 23.00 (batch 256, rate 0.4) |" in text
    assert "29.00 (no augmentation)" in text
    assert "27.00 (60 epochs, stronger than the paper's, which leaves less to gain)" in text
    assert "| `resnet110` | cosine | - / not run | - / 26.00 |" in text


def test_a_validation_figure_stays_out_of_the_papers_table(printed):
    text = printed({"single --validation 10000": 12.34})
    theirs, ours = text.split("###")
    assert "12.34" not in theirs
    assert all(part in ours for part in ("12.34", "validation samples", "40,000 training"))


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot be read"), ("{", "cannot be read"), ("[]", "no result")]
)
def test_a_file_that_is_no_result_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "a.json").write_text(content)
    with pytest.raises(SystemExit, match=message):
        table.main([str(tmp_path / "a.json")])


def test_a_table_gives_back_the_results_that_it_was_written_from(tmp_path):
    data = npz(tmp_path / "2024.npz")  # A name that must not come back as a number.
    runs = [
        train(data, tmp_path / "runs" / name, f"--method {name}")
        for name in ("best", "cosine", "redraw")
    ]
    path = tmp_path / "new/runs.csv"
    table.main([str(tmp_path / "runs"), "--csv", str(path)])
    (tmp_path / "new/other.csv").write_bytes(b"epoch,error\n1,\xff\n")
    assert results.read([tmp_path / "new"]) == runs
    assert table.details(results.read([path])) == table.details(runs)

    path.write_text(f"{path.read_text()}convnet,cut short\n")
    with pytest.raises(SystemExit, match="cannot be read"):
        results.read([path])


def test_the_manuals_tables_are_those_of_the_committed_results():
    found = [one for one in results.read([RESULTS]) if not one["settings"]["validation"]]
    tables = re.findall(r"(?:^\|.*\n?)+", table.details(found), re.MULTILINE)
    assert len(tables) == 5
    for rows in tables:
        assert rows.strip() in (ROOT / "docs/results.md").read_text()


def test_the_figure_shows_each_runs_schedule_and_matrix(tmp_path):
    data = npz(tmp_path / "$shades$.npz")
    runs = [
        train(data, tmp_path / "runs" / method, f"--method {method} --no-augment")
        for method in ("nocycle", "snapshot")
    ]
    axes = figure.draw(results.read([tmp_path / "runs"])).axes
    rates = [0.02] * 10 + [0.002] * 5 + [0.0002] * 5, cosines(0.02, [10, 10])
    for run, expected, above, below in zip(runs, rates, axes[:2], axes[2:4], strict=True):
        np.testing.assert_allclose(above.lines[0].get_ydata(), expected, rtol=1e-4)
        assert list(above.lines[1].get_xdata()) == [2, 4]
        np.testing.assert_array_equal(below.images[0].get_array(), run["correlation"])
    assert axes[2].images[0].get_clim() == axes[3].images[0].get_clim()
    table.main([str(tmp_path / "runs"), "--figure", str(tmp_path / "new/figure.png")])
    assert (tmp_path / "new/figure.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="hold 0"):
        figure.draw([])
