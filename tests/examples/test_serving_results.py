"""The manual's tables of cheaper models and of intervals are those of the committed rows."""

import collections
import csv

from tests.helpers import ROOT


def rows_of(name):
    with (ROOT / f"benchmarks/results/{name}.csv").open() as file:
        return list(csv.DictReader(file))


def by_task():
    found = collections.defaultdict(dict)
    for row in rows_of("cheaper_models"):
        found[row["task"]][row["model"]] = {k: float(row[k]) for k in ("members", "loss", "error")}
    return found.items()


def shares_of_the_gain():
    for task, models in by_task():
        own = models["own"]["loss"]
        gain = own - models["ensemble"]["loss"]
        kept = (own - models[name]["loss"] for name in ("max_members=1", "distilled", "control"))
        yield [f"`{task}`", f"{gain / own:.1%}", *(f"{one / gain:.0%}" for one in kept)]


def cascades():
    for task, models in (pair for pair in by_task() if "cascade" in pair[1]):
        full = models["ensemble"]
        each = (models[name] for name in ("cascade", "cascade, total", "cascade, single"))
        cells = [f"{o['members']:.2f}, {100 * (o['error'] - full['error']):+.2f}" for o in each]
        yield [f"`{task}`", f"{full['members']:.0f}", *cells]


def intervals_and_sets():
    for row in rows_of("conformal"):
        name = f"`{row['task']}`" + (", by time" if row["split"] == "by time" else "")
        ours, theirs = (
            f"{float(row[f'{who}coverage']):.1%}, {float(row[f'{who}size']):.3f}"
            for who in ("", "mapie_")
        )
        yield [name, ours, theirs]


def test_the_tables():
    text = (ROOT / "docs/results.md").read_text()
    for table, count in (shares_of_the_gain, 10), (cascades, 7), (intervals_and_sets, 11):
        lines = [f"| {' | '.join(cells)} |" for cells in table()]
        assert len(lines) == count
        assert "\n".join(lines) in text
