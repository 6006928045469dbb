"""Fit a cascade to part of some stored predictions, and judge it on the rest, many times over."""

import argparse
import itertools

import numpy as np

from keras_snapshot.scoring.predictions import Predictions
from keras_snapshot.scoring.signature import Output
from keras_snapshot.scoring.thresholds import fit_stages


def trial(values, labels, size, labelled, per_class, generator):
    """On the unseen rows: the members run, the points lost, the % of answers changed, and each
    class's rows, with those that it lost."""
    seen, unseen = np.split(generator.permutation(len(labels)), [size])
    count, _, classes = values.shape
    targets = np.eye(classes)[labels[seen], None] if labelled else None
    part = Predictions(Output("", "softmax"), values[:, seen, None], targets, np.ones((size, 1)))
    stages = fit_stages([part], [1 / count] * count, 0.002, per_class)
    sums = np.cumsum(values[stages.order][:, unseen], axis=0)
    leads = np.diff(np.sort(sums)[..., -2:])[..., 0] / np.arange(1, count + 1)[:, None]
    exits = (leads >= np.array([*stages.thresholds, -1])[:, None]).argmax(axis=0)
    answers, full = sums[exits, np.arange(len(unseen))].argmax(axis=1), sums[-1].argmax(axis=1)
    lost = (full == labels[unseen]).mean() - (answers == labels[unseen]).mean()
    truth = labels[unseen] if labelled else full
    by_class = [
        np.bincount(truth, w, classes) for w in (None, 1.0 * (full == truth) - (answers == truth))
    ]
    return (exits.mean() + 1, 100 * lost, 100 * (answers != full).mean()), by_class


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help=".npz of probabilities (members, rows, classes) and labels")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 5000])
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    with np.load(options.file) as file:
        data = file["probabilities"].astype("float32"), file["labels"].reshape(-1)
    for size in options.sizes:
        for per_class, labelled in itertools.product((True, False), repeat=2):
            generator = np.random.default_rng(0)
            trials = [
                trial(*data, size, labelled, per_class, generator) for _ in range(options.trials)
            ]
            rows, by_class = map(np.array, zip(*trials, strict=True))
            (members, lost, changed), (_, most_lost, most_changed) = rows.mean(0), rows.max(0)
            counts, losses = by_class.sum(axis=0)
            print(
                f"{size} rows, {per_class=}, {labelled=}: {members:.2f} members; {lost:.2f} points "
                f"lost (at most {most_lost:.2f}); {changed:.2f}% changed (at most "
                f"{most_changed:.2f}); the worst class loses {100 * (losses / counts).max():.2f}"
            )
