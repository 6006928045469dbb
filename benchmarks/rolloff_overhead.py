"""A step of RolloffSGD with LossVariation, as a multiple of a step of Keras's SGD with momentum.

Run it from the repository's root, as `python -m benchmarks.rolloff_overhead`. The two fits take
turns in one process, an epoch each, and a second round swaps them. Times are CPU times, of all
threads, unless `--wall-clock` is given, as it must be on a GPU.
"""

import argparse
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np

import keras_snapshot as ks
from benchmarks import rolloff_quality, training_overhead
from examples.poor_starts import convnet, network

# How to build each model, its batch size, and the steps in a turn.
MODELS = {
    "tygert": (lambda: network.build((64, 64, 3), 10, convnet.NARROW["widths"]), 100, 3),
    "small": (lambda: rolloff_quality.small_convnet((28, 28, 1), 10), 128, 20),
    "mlp": (lambda: training_overhead.build("tiny"), 32, 100),
}


class Steps(keras.callbacks.Callback):
    """Times the steps of each epoch after its first, which waits for the data to start."""

    async_safe = True

    def __init__(self, clock):
        super().__init__()
        self.clock, self.seconds = clock, []

    def on_train_batch_begin(self, batch, logs=None):
        if batch == 1:
            _ = self.model.optimizer.iterations.numpy()  # Waits for the device.
            self.started = self.clock()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds.append(self.clock() - self.started)


def timed_fit(name, rolloff, clock):
    build, batch_size, steps = MODELS[name]
    model, timer = build(), Steps(clock)
    optimizer = ks.RolloffSGD(1e-4) if rolloff else keras.optimizers.SGD(1e-4, momentum=0.9)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=name == "tygert")
    model.compile(optimizer, loss, metrics=["accuracy"])
    generator, samples = np.random.default_rng(0), batch_size * (steps + 1)
    x = generator.random((samples, *model.input_shape[1:]), "float32")
    y = generator.integers(0, 10, samples)

    def fit(epochs, turns):
        callbacks = [turns, timer, *([ks.LossVariation()] if rolloff else [])]
        model.fit(x, y, batch_size, epochs, verbose=0, callbacks=callbacks)

    return fit, timer.seconds


def compare(name, options):
    clock = time.perf_counter if options.wall_clock else time.process_time
    ratios = []
    for order in (1, -1):
        sides = [timed_fit(name, rolloff, clock) for rolloff in (False, not options.control)]
        turns = threading.Semaphore(1), threading.Semaphore(0)
        with ThreadPoolExecutor(2) as pool:
            jobs = [
                pool.submit(training_overhead.Turns(*pair).run, fit, options.turns + 1)
                for pair, (fit, _) in zip((turns, turns[::-1]), sides[::order], strict=True)
            ]
        for job in jobs:
            job.result()
        plain, other = (seconds[1:] for _, seconds in sides)
        ratios.append(statistics.median(b / a for a, b in zip(plain, other, strict=True)))
    milliseconds = 1000 * statistics.median(plain) / MODELS[name][2]
    ratio = statistics.geometric_mean(ratios)
    print(f"{keras.backend.backend()}, {name}: {ratio:.3f} times {milliseconds:.2f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--turns", type=int, default=20, help="of each fit, in each round")
    parser.add_argument("--wall-clock", action="store_true")
    parser.add_argument(
        "--control", action="store_true", help="Keras's SGD twice, to show the noise"
    )
    options = parser.parse_args()
    for name in options.models:
        compare(name, options)


if __name__ == "__main__":
    main()
