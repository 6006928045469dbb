"""`python -m keras_snapshot DIRECTORY` prints a run's state and its snapshots."""

import argparse
import sys

from keras_snapshot.analysis.formatting import format_table
from keras_snapshot.store.directory import RunDirectory
from keras_snapshot.store.locks import is_locked
from keras_snapshot.store.manifest import short_name
from keras_snapshot.store.shares import default_shares


def describe_run(directory: RunDirectory) -> str:
    """The run's state, and a table of its snapshots. No model is loaded."""
    try:
        run = directory.read_run()
    except FileNotFoundError:
        if not is_locked(directory):
            raise
        return f"The run in '{directory}' is running, with no snapshot yet."
    snapshots = run.members
    shares = default_shares(run, [one.file for one in snapshots])
    sizes = [directory.size(one.file) for one in snapshots]
    state = {"finished": "is finished", "stopped": "has stopped early"}.get(run.status)
    state = state or ("is running" if is_locked(directory) else "was interrupted")
    saved = sum(one.ends_cycle for one in snapshots)
    count = f"{saved} of {run.num_cycles}" if run.plan else str(saved)
    plural = "" if (run.num_cycles if run.plan else saved) == 1 else "s"
    shared = {name: directory.size(name) for one in snapshots if (name := one.shared_file)}
    total = _in_units(sum(filter(None, [*sizes, *shared.values()])))
    lines = [f"The run in '{directory}' {state}, with {count} snapshot{plural} ({total})."]
    metrics = list(dict.fromkeys(name for one in snapshots for name in one.metrics))
    rows = [["Snapshot", "Epoch", "Step", "Weight", "Size", *metrics]]
    for one, share, size in zip(snapshots, shares, sizes, strict=True):
        values = [one.metrics.get(name) for name in metrics]
        rows.append(
            [
                short_name(one.file) + ("" if one.ends_cycle else "*"),
                "-" if one.epoch is None else str(one.epoch),
                str(one.step),
                f"{share / sum(shares):.3g}",
                "missing" if size is None else _in_units(size),
                *("-" if value is None else f"{value:#.4g}" for value in values),
            ]
        )
    if snapshots:
        lines += ["", format_table(rows)]
    for name, size in shared.items():
        state = "missing" if size is None else _in_units(size)
        lines += ["", f"They share the frozen weights in {name} ({state})."]
    if saved < len(snapshots):
        lines += ["", "* The weights that training ended with, in mid-cycle."]
    return "\n".join(lines)


def _in_units(size: int) -> str:
    power = min(max((len(str(size)) - 1) // 3, 1), 4)
    return f"{size / 1000**power:.1f} {'kMGT'[power - 1]}B"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m keras_snapshot", description="Print a run's state and its snapshots."
    )
    parser.add_argument("directory", help="a run's directory: a path, or a URL")
    try:
        print(describe_run(RunDirectory(parser.parse_args().directory)))
    except (OSError, ValueError, ImportError) as error:  # The last is for a URL's missing driver.
        sys.exit(str(error))


if __name__ == "__main__":
    main()
