"""What SnapshotCheckpoint adds to a plain `fit`, on the backend in KERAS_BACKEND.

The two fits run in one process and take turns, an epoch each, so that both meet the same machine.
The fit that goes first can be 2% faster for that alone, so a second round swaps them.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np

import keras_snapshot as ks

BATCH = 32
STEPS_PER_EPOCH = {"tiny": 500, "large": 2}


def build(size):
    if size == "large":
        return keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=10)
    dense = keras.layers.Dense
    return keras.Sequential([keras.Input((64,)), dense(64, "relu"), dense(10, "softmax")])


def training(size):
    """A function that fits a new model for some epochs, with some callbacks."""
    model = build(size)
    model.compile(keras.optimizers.SGD(1e-4, momentum=0.9), "sparse_categorical_crossentropy")
    generator, samples = np.random.default_rng(0), BATCH * STEPS_PER_EPOCH[size]
    x = generator.normal(size=(samples, *model.input_shape[1:])).astype("float32")
    y = generator.integers(0, 10, samples)
    return lambda epochs, *callbacks: model.fit(
        x, y, BATCH, epochs=epochs, verbose=0, callbacks=list(callbacks)
    )


class Turns(keras.callbacks.Callback):
    """Times each epoch of one fit, and lets the other fit run in between."""

    def __init__(self, mine, theirs):
        super().__init__()
        self.mine, self.theirs, self.seconds = mine, theirs, []

    def take(self):
        self.mine.acquire()
        self.started = time.perf_counter()

    def give(self):
        self.seconds.append(time.perf_counter() - self.started)
        self.theirs.release()

    def on_epoch_begin(self, epoch, logs=None):
        if epoch:
            self.give()
            self.take()

    def run(self, fit, epochs, *callbacks):
        self.take()
        try:
            fit(epochs, self, *callbacks)
        finally:
            self.give()
            self.theirs.release(epochs)  # Should this fit fail, the other must not wait for ever.
        return self.seconds


def side_by_side(size, epochs, callbacks):
    """The seconds of each epoch, compilation included, for two lists of `callbacks`."""
    turns = threading.Semaphore(1), threading.Semaphore(0)
    fits = training(size), training(size)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(Turns(*turns).run, fits[0], epochs, *callbacks[0])
        second = pool.submit(Turns(*turns[::-1]).run, fits[1], epochs, *callbacks[1])
    return first.result(), second.result()


def time_it(size, options, folder):
    alone = threading.Semaphore(1)
    trial = Turns(alone, alone).run(training(size), 4)  # This warms the libraries up, too.
    epochs = 5 * max(round((options.seconds - trial[0]) / min(trial[1:]) / 5), 2)
    steps, runs = [], []
    for order in (1, -1)[: options.rounds]:
        snapshots = ks.SnapshotCheckpoint(folder / "run", 5, overwrite=True, verbose=0)
        callbacks = [[], [] if options.control else [snapshots]]
        plain, other = side_by_side(size, epochs, callbacks[::order])[::order]
        steps.append(statistics.median(b / a for a, b in zip(plain[1:], other[1:], strict=True)))
        runs.append(sum(other) / sum(plain))
    milliseconds = 1000 * statistics.median(plain) / STEPS_PER_EPOCH[size]
    print(f"  step: {statistics.geometric_mean(steps):.3f} times {milliseconds:.2f} ms")
    print(f"  run:  {statistics.geometric_mean(runs):.3f} times {sum(plain):.0f} s")
    if not options.control:
        build(size).save(folder / "uncompiled.keras")
        largest = max(path.stat().st_size for path in (folder / "run").glob("*.keras"))
        reference = (folder / "uncompiled.keras").stat().st_size
        print(f"  file: {largest:,} bytes; Keras's save of the uncompiled model: {reference:,}")


def peak_memory(size, num_snapshots, folder):
    """Train in this process, and print its peak resident memory in MiB."""
    callbacks = [ks.SnapshotCheckpoint(folder, num_snapshots, verbose=0)] if num_snapshots else []
    training(size)(10, *callbacks)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--sizes", nargs="+", choices=STEPS_PER_EPOCH, default=["tiny", "large"])
    parser.add_argument("--seconds", type=float, default=60, help="of each timed fit")
    parser.add_argument("--rounds", type=int, choices=[1, 2], default=2)
    parser.add_argument("--control", action="store_true", help="two plain fits, to show the noise")
    parser.add_argument("--num-snapshots", type=int, help="measure memory for this one alone")
    options = parser.parse_args()
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            if options.num_snapshots is not None:
                peak_memory(size, options.num_snapshots, folder)
                continue
            print(f"{keras.backend.backend()}, {size}", flush=True)
            if options.what == "time":
                time_it(size, options, Path(folder))
                continue
            for count in (0, 2, 20):
                command = [sys.executable, __file__, "memory", "--sizes", size, "--num-snapshots"]
                found = subprocess.run([*command, str(count)], capture_output=True, check=True)
                print(f"  {count} snapshots: {int(found.stdout)} MiB at the peak", flush=True)


if __name__ == "__main__":
    main()
