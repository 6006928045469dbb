"""Models whose per-sample losses are known, and the formulas to check them by."""

import keras
import numpy as np

import keras_snapshot as ks
from tests.helpers import mean_output


def cv(losses):
    losses = np.asarray(losses, "float64")
    return losses.std() / abs(losses.mean())


def by_batch(losses, size):
    return [cv(losses[start : start + size]) for start in range(0, len(losses), size)]


def number(tensor):
    return float(keras.ops.convert_to_numpy(tensor))


def echo(optimizer=None, kind=keras.Sequential, **options):
    """A model whose loss for a sample is its label, for as long as its one weight stays at 1."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = kind([keras.Input((1,)), layer])
    model.compile(optimizer or keras.optimizers.SGD(0.0), mean_output, **options)
    return model


def measure(model, x, y, batch_size, *callbacks, **options):
    """Fit in order, and return the values of each batch."""
    variation = ks.LossVariation(keep_history=True)
    options = {"shuffle": False, "verbose": 0, **options}
    model.fit(x, y, batch_size, callbacks=[*callbacks, variation], **options)
    return variation.history


def replay(model, losses, batch_size, *callbacks, **options):
    """Measure an `echo` model on batches that have these losses."""
    y = np.asarray(losses, "float32")[:, None]
    return measure(model, np.ones_like(y), y, batch_size, *callbacks, **options)


def with_cv(value, count=100):
    """Losses with a mean of 1 and this coefficient of variation."""
    return (1 + value * np.resize([1, -1], count)).astype("float32")


def rolled_off(noise, momentum=0.9, noise_range=(0.03, 0.1)):
    """The documented momentum for a smoothed noise."""
    return 1 - (1 - momentum) ** np.interp(noise, noise_range, [1, 0])
