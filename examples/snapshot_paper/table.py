"""Turn result files into Markdown: the paper's table beside ours, then the details of each run."""

import argparse
import itertools
import statistics
from pathlib import Path

from examples.snapshot_paper import paper
from examples.snapshot_paper.results import by_seed, departures, grouped, read, write_csv

ALWAYS = (
    "Every run also drops each epoch's short last batch, and Keras's SGD keeps the rate inside the "
    "velocity."
)


def summary(values, digits):
    """The mean, and the standard deviation where there are several values."""
    mean = f"{statistics.mean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if values[1:] else mean


def markdown(header, rows):
    lines = [[str(cell).replace("|", r"\|") for cell in row] for row in (header, *rows)]
    lines = [f"| {' | '.join(cells)} |" for cells in lines]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def row_of(settings):
    """The row of the paper's table. A snapshot run goes beside the nearer of its two rates."""
    if settings["method"] != "snapshot":
        return settings["method"]
    return f"snapshot {min(paper.SNAPSHOT_RATES, key=lambda r: abs(r - settings['learning_rate']))}"


def paper_table(results):
    """Each cell is the paper's test error, then ours with its departures from the paper."""

    def cell_of(runs):
        settings = runs[0]["settings"]
        return settings["network"], row_of(settings), settings["data"]

    cells = grouped(by_seed(one for one in results if not one["settings"]["validation"]), cell_of)
    rows = []
    for network, published in paper.ERRORS.items():
        measured = [row for name, row, data in cells if name == network and data in paper.DATA_SETS]
        for row in dict.fromkeys([*published, *measured, "best"]):
            keys = [(network, row, data) for data in paper.DATA_SETS]
            rows.append([f"`{network}`", row, *(_cell(key, cells.get(key, ())) for key in keys)])
    header = ["Network", "Method", *paper.DATA_SETS.values()]
    return f"Test error, %: the paper's / ours.\n\n{markdown(header, rows)}"


def _cell(key, variants):
    theirs, ours = paper.error(*key), []
    for runs in variants:
        errors = [run["error"] for run in runs]
        notes = [one for one in departures(runs[0]) if one != key[1].replace("snapshot", "rate")]
        if key[1] == "single" and theirs and statistics.mean(errors) < theirs:
            notes.append("stronger than the paper's, which leaves less to gain")
        ours.append(summary(errors, 2) + f" ({', '.join(notes)})" * bool(notes))
    return f"{f'{theirs:.2f}' if theirs else '-'} / {'; '.join(ours) or 'not run'}"


def details(results):
    """A table for each network, data set, size and split. Seeds of a run share a row."""

    def subject(result):
        settings = result["settings"]
        split = "validation" if settings["validation"] else "test"
        return (
            f"`{settings['network']}` on {result['train_images']:,} samples of {settings['data']}, "
            f"judged on {result['judged_images']:,} {split} samples"
        )

    parts = []
    for title, same in grouped(results, subject).items():
        shared = [one for one in departures(same[0]) if all(one in departures(r) for r in same)]
        machines = ", ".join(dict.fromkeys(result["hardware"] for result in same))
        header = ["Method", "Runs", "Error, %", "Log loss", "Last member's error", "With views"]
        rows = [_detail_row(runs, shared) for runs in by_seed(same)]
        filled = [any(column) for column in zip(*rows, strict=True)]
        header, *rows = (list(itertools.compress(row, filled)) for row in (header, *rows))
        parts += [
            f"### {title}",
            f"Departures from the paper: {', '.join(shared) or 'none'}. Run on: {machines}.",
            markdown(header, rows),
        ]
    return "\n\n".join(parts)


def _detail_row(runs, shared):
    own = [phrase for phrase in departures(runs[0]) if phrase not in shared]
    several, viewed = len(runs[0]["members"]) > 1, all("with_views" in run for run in runs)
    return [
        ", ".join([f"`{runs[0]['settings']['method']}`", *own]),
        len(runs),
        summary([run["error"] for run in runs], 2),
        summary([run["log_loss"] for run in runs], 3),
        summary([run["members"][-1]["error"] for run in runs], 2) if several else "",
        summary([run["with_views"]["error"] for run in runs], 2) if viewed else "",
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m examples.snapshot_paper.table", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="result files, or their directories")
    parser.add_argument("--figure", type=Path, help="draw schedules and correlations to this file")
    parser.add_argument("--csv", type=Path, help="write a row for each run to this file")
    options = parser.parse_args(arguments)
    results = read(options.results)
    print(paper_table(results), details(results), ALWAYS, sep="\n\n")
    if options.csv:
        write_csv(results, options.csv)
    if options.figure:
        from examples.snapshot_paper import figure  # Only this needs matplotlib.

        figure.save(results, options.figure)


if __name__ == "__main__":
    main()
