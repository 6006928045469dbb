"""One run of `EnsembleCheckpoint` on each of the ten tasks, for benchmarks that begin from one.

The script is the one of `benchmarks.one_line` that has a constant rate, at the rate tuned there.
"""

import argparse
import csv
from pathlib import Path

import keras

import keras_snapshot as ks
from benchmarks import tasks
from benchmarks.one_line import BestEpoch

RESULTS = Path(__file__).parent / "results"


def parser(description):
    found = argparse.ArgumentParser(description=description)
    found.add_argument("folder", type=Path, help="with a file TASK.npz for each task")
    found.add_argument("--tasks", nargs="+", choices=tasks.TASKS, default=tasks.TASKS)
    found.add_argument("--out", type=Path, default=Path("runs/kept"), help="where runs are kept")
    found.add_argument("--csv", type=Path, help="where to write the rows")
    return found


def trained(options, task, seed=0, max_members=5):
    """The script's own best epoch, and its ensemble. A run that is kept is not trained again."""
    data, folder = tasks.load(options.folder, task), options.out / f"{task}-{seed}-{max_members}"
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    model = tasks.build(task, data, _tuned_rate(task))
    if not (weights := folder / "best.weights.h5").exists():
        keeper = ks.EnsembleCheckpoint(folder / "run", max_members=max_members, overwrite=True)
        how = {"validation_data": data["val"], "callbacks": [best := BestEpoch(), keeper]}
        model.fit(*data["train"], tasks.BATCH_SIZE, tasks.epochs_of(task), verbose=0, **how)
        model.set_weights(best.weights)
        model.save_weights(weights)
    model.optimizer.build(model.trainable_variables)
    model.load_weights(weights)
    return model, ks.SnapshotEnsemble.from_directory(folder / "run")


def write(rows, path):
    """Print each row as it comes, and write them all to `path`, if there is one."""
    kept = []
    for row in rows:
        kept.append({k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in row.items()})
        print(kept[-1], flush=True)
    if path:
        with path.open("w", newline="") as file:
            names = list({name: None for row in kept for name in row})
            writer = csv.DictWriter(file, names, lineterminator="\n")
            writer.writeheader()
            writer.writerows(kept)


def _tuned_rate(task):
    with (RESULTS / "one_line.csv").open() as file:
        rows = (row for row in csv.DictReader(file) if row["script"] == "constant")
        return next(float(row["rate"]) for row in rows if row["task"] == task)
