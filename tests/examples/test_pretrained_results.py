import csv
import itertools

from tests.helpers import ROOT


def test_the_manuals_table_is_that_of_the_committed_rows():
    with (ROOT / "benchmarks/results/pretrained.csv").open() as file:
        jobs = list(itertools.batched(csv.DictReader(file), 3))
    assert len(jobs) == 3
    for rows in jobs:
        cells = [f"{row['error']}%, {float(row['log_loss']):.3f}" for row in rows]
        assert " | ".join([rows[0]["members"], *cells]) in (ROOT / "docs/results.md").read_text()


def test_the_table_of_restarts_is_that_of_the_committed_rows():
    with (ROOT / "benchmarks/results/pretrained_restarts.csv").open() as file:
        rows = list(csv.DictReader(file))
    cells = [f"{float(row['error']):.1f}%, {float(row['log_loss']):.3f}" for row in rows]
    for pair in zip(cells[:5], cells[5:], strict=True):
        assert " | ".join(pair) in (ROOT / "docs/results.md").read_text()
