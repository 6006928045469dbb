"""Turn result files into a Markdown table. Runs that differ only by seed share a row."""

import argparse
import json
import statistics
from pathlib import Path


def summary(values, digits):
    """The mean, and the standard deviation where there are several values."""
    mean = f"{statistics.mean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if values[1:] else mean


def table(paths):
    groups = {}
    for path in paths:
        result = json.loads(path.read_text())
        settings = {key: value for key, value in result["settings"].items() if key != "seed"}
        groups.setdefault(tuple(settings.items()), []).append(result)
    common = set.intersection(*map(set, groups))
    lines = [
        "| Settings | Runs | Error, % | Log loss | Last snapshot | Its log loss | With views |",
        "|---|---|---|---|---|---|---|",
    ]
    for settings, results in groups.items():
        own = [f"{key}={value}" for key, value in settings if (key, value) not in common]
        cells = [" ".join(own), str(len(results))]
        for scores in results, [result["members"][-1] for result in results]:
            cells.append(summary([one["error"] for one in scores], 2))
            cells.append(summary([one["log_loss"] for one in scores], 3))
        cells.append(summary([result["with_views"]["error"] for result in results], 2))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m examples.snapshot_paper.table", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="result.json files")
    print(table(parser.parse_args().results))
