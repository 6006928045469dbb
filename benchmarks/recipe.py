"""Search for `--method redraw` on validation data, or check it on test data beside its rivals.

    python -m benchmarks.recipe search cifar100 cifar100.npz
    python -m benchmarks.recipe check letters letter-recognition.data

Each run has a directory under --out, so the same command goes on after an interruption.
"""

import argparse
import re
import sys
from pathlib import Path

import keras
import numpy as np

from examples.snapshot_paper import __main__ as runner
from examples.snapshot_paper import table

TASKS = {
    "cifar100": "--network small_resnet --train-size 2560 --epochs 100 --l2 2e-3",
    "fashion_mnist": "--network convnet --no-augment --epochs 20",
    "letters": "--network mlp --epochs 40",
}
RIVALS = ("single", "cosine", "snapshot", "redraw")
CHECKED_WITH = {"cifar100": "--learning-rate 0.2"}  # The better rate on validation data.

SEARCHED_WITH = {
    "cifar100": "--validation 10000",
    "fashion_mnist": "--validation 20000 --train-size 12000 --l2 5e-4",
}
CANDIDATES = [
    "cosine",
    "snapshot",
    "redraw",
    "redraw --rescale",
    "redraw --rescale --first-cycle 0.5",
    "redraw --rescale --num-snapshots 3",
    "redraw --rescale --restart-peak 2",
    "redraw --rescale --restart-warmup 0.2",
    "redraw --rescale --reinitialize 1",
    "redraw --reinitialize 0 --restart-peak 2",
    "redraw --reinitialize 0 --first-cycle 0.5 --triangular",
]
MORE_CANDIDATES = {
    "cifar100": [
        "redraw --rescale --reinitialize 3",
        "redraw --rescale --reinitialize 11",
        *(f"{one} --learning-rate 0.2" for one in CANDIDATES[:4]),
    ],
    "fashion_mnist": ["redraw --seed 1", "redraw --rescale --seed 1"],
}


def commands(stage, task, seeds):
    """The options that all the runs share, and for each run its method and other options."""
    if stage == "search":
        more, runs = SEARCHED_WITH[task], CANDIDATES + MORE_CANDIDATES[task]
    else:
        more = CHECKED_WITH.get(task, "")
        runs = [f"{method} --seed {seed}" for seed in range(seeds) for method in RIVALS]
    return f"{TASKS[task]} --batch-size 128 {more}", runs


def letters_as_npz(source, directory):
    """Letter Recognition has a letter and 16 numbers in each row. The last fifth is for testing."""
    try:
        rows = np.loadtxt(source, str, delimiter=",", ndmin=2)
        x, y, cut = rows[:, 1:].astype("float32"), rows[:, 0], len(rows) * 4 // 5
    except (OSError, ValueError) as error:
        sys.exit(f"{source} must have a class and then numbers in each row, with commas: {error}")
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / "letters.npz"
    np.savez(path, x_train=x[:cut], y_train=y[:cut], x_test=x[cut:], y_test=y[cut:])
    return path


def main(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.recipe",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stage", choices=("search", "check"))
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data", help="the task's .npz file, or letter-recognition.data")
    parser.add_argument("--out", type=Path, default=Path("runs/recipe"))
    parser.add_argument("--seeds", type=int, choices=range(1, 11), default=3, help="of a check")
    options = parser.parse_args(arguments)
    if options.stage == "search" and options.task not in SEARCHED_WITH:
        parser.error(f"the search is on {' or '.join(SEARCHED_WITH)}")

    out, data = options.out / f"{options.stage}-{options.task}", options.data
    if options.task == "letters":
        data = letters_as_npz(data, out)
    shared, runs = commands(options.stage, options.task, options.seeds)
    results = []
    for number, run in enumerate(runs, 1):
        print(f"Run {number} of {len(runs)}: {run}", flush=True)
        keras.backend.clear_session()
        paths = ["--data", str(data), "--out", str(out / re.sub(r"[- ]+", "-", run))]
        results.append(runner.main([*paths, *f"{shared} --verbose 0 --method {run}".split()]))
    print(f"\n{table.details(results)}")


if __name__ == "__main__":
    main()
