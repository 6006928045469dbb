"""What EnsembleCheckpoint adds to a validated `fit`, on the backend in KERAS_BACKEND.

Run it from the repository's root, as `python -m benchmarks.validated_overhead`. The two fits take
turns in one process, an epoch each. A fifth of the data is for validation.
"""

import argparse
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np

import keras_snapshot as ks
from benchmarks import tasks, training_overhead
from benchmarks.training_overhead import BATCH, Turns

SIZES = ("tiny", "convnet", "large")


def training(size, steps):
    """A function that fits a new model, on labels that it can learn."""
    keras.utils.set_random_seed(0)
    shape = (64,) if size == "tiny" else (32, 32, 3)
    x = np.random.default_rng(0).standard_normal((BATCH * steps * 5 // 4, *shape), "float32")
    y = x.reshape(len(x), -1)[:, :10].argmax(axis=1)
    if size == "convnet":
        model = tasks.build("cifar100", {"train": (x, y)}, 1e-3)
    else:
        model = training_overhead.build(size)
        model.compile(keras.optimizers.Adam(), "sparse_categorical_crossentropy")
    data = {"x": x, "y": y, "batch_size": BATCH, "validation_split": 0.2}
    if keras.backend.backend() == "tensorflow":
        train, held_out = (
            (x[rows], y[rows]) for rows in np.split(np.arange(len(x)), [BATCH * steps])
        )
        data = {"x": untuned(train), "validation_data": untuned(held_out), "shuffle": False}
    return lambda epochs, *callbacks: model.fit(
        **data, epochs=epochs, verbose=0, callbacks=list(callbacks)
    )


def untuned(arrays):
    """With its autotuner, tf.data pads many epochs to 1.3, 2.6 or 5.1 s, which hides any cost."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensor_slices(arrays).batch(BATCH).cache().with_options(options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=60, help="of each fit, roughly")
    options = parser.parse_args()
    for size in options.sizes:
        alone, trial_steps = threading.Semaphore(1), {"tiny": 400, "convnet": 40, "large": 4}[size]
        trial = Turns(alone, alone).run(training(size, trial_steps), 3)
        steps = 4 * max(round(trial_steps * options.seconds / options.epochs / min(trial) / 4), 1)
        turns = threading.Semaphore(1), threading.Semaphore(0)
        fits = training(size, steps), training(size, steps)
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
            ours = ks.EnsembleCheckpoint(folder, verbose=0)
            plain = pool.submit(Turns(*turns).run, fits[0], options.epochs)
            other = pool.submit(Turns(*turns[::-1]).run, fits[1], options.epochs, ours)
        plain, other = sum(plain.result()), sum(other.result())
        backend = keras.backend.backend()
        print(f"{backend}, {size}: {other / plain:.3f} times {plain:.0f} s, {steps} steps an epoch")


if __name__ == "__main__":
    main()
