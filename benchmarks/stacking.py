"""How many times faster five stacked MLPs run than a loop over them, on KERAS_BACKEND.

A star marks where `execution="auto"` stacks. It should be only where the figure is above 1.
"""

import argparse
import statistics
import time

import keras
import numpy as np

import keras_snapshot as ks

SHAPES = [(32, 2), (64, 3), (48, 6), (256, 2), (256, 4), (512, 3)]  # Width and depth.


def mlp(width, depth):
    hidden = [keras.layers.Dense(width, "relu") for _ in range(depth)]
    return keras.Sequential([keras.Input((32,)), *hidden, keras.layers.Dense(10, "softmax")])


def speedup(models, x, eager):
    """The median ratio of the two models' times, as they take turns for a second."""

    def seconds(model):
        start = time.perf_counter()
        keras.ops.convert_to_numpy(model(x)) if eager else model.predict_on_batch(x)
        return time.perf_counter() - start

    list(map(seconds, models * 2))
    ratios, end = [], time.monotonic() + 1
    while time.monotonic() < end or len(ratios) < 5:
        ratios.append(seconds(models[0]) / seconds(models[1]))
    return statistics.median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true", help="a call, not `predict_on_batch`")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 32, 96, 256, 1024])
    options = parser.parse_args()
    is_traced = not options.eager and keras.backend.backend() != "torch"
    for width, depth in SHAPES:
        members = [mlp(width, depth) for _ in range(5)]
        models = [ks.SnapshotEnsemble(members, execution=how) for how in ("sequential", "stacked")]
        cells = []
        for rows in options.batch_sizes:
            ratio = speedup(models, np.ones((rows, 32), "float32"), options.eager)
            is_auto = models[0].core.runner().stack_for("auto", rows, is_traced) is not None
            cells.append(f"{rows}: {ratio:.2f}{'*' * is_auto}")
        print(f"{models[0].count_params():,} weights, by batch size;", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
