"""The time of `distill` on arrays, as a multiple of a plain `fit` that takes turns with it."""

import argparse
import itertools
import time

import keras
import numpy as np

import keras_snapshot as ks
from benchmarks.autotuner import without_autotuning
from benchmarks.functions import compiled, data


def seconds_by_epoch(train, epochs):
    """The first has all that comes before it: compiling, and the ensemble's pass over the data."""
    ends = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    train(epochs=epochs, batch_size=256, verbose=0, callbacks=[clock])
    return [end - start for start, end in itertools.pairwise(ends)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200_000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    without_autotuning()
    x, y = data(options.samples)
    ensemble = ks.SnapshotEnsemble([compiled() for _ in range(5)])
    ways = (
        lambda **more: compiled().fit(x, y, **more),
        lambda **more: ks.distill(ensemble, x, y, **more),
    )
    rounds = [
        [seconds_by_epoch(way, options.epochs) for way in ways] for _ in range(options.rounds)
    ]
    plain, ours = np.swapaxes(rounds, 0, 1)
    for name, part in ("The first epoch", slice(1)), ("A later one", slice(1, None)):
        usual, own = np.median(plain[:, part]), np.median(ours[:, part])
        print(f"{name}: {own:.2f} s against {usual:.2f}, or {own / usual:.2f} times")


if __name__ == "__main__":
    main()
