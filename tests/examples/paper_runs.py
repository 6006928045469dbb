"""A small data set and a short command, for the tests of the paper's experiments."""

import numpy as np

from examples.snapshot_paper.__main__ import main


def shades(count, side=8, channels=3):
    """Dark and light images, and their labels."""
    labels = np.arange(count) % 2
    noise = np.random.default_rng(count).integers(0, 100, (count, side, side, channels))
    return (noise + 150 * labels[:, None, None, None]).astype("uint8"), labels


def npz(path, **changes):
    (x, y), (x_test, y_test) = shades(82), shades(20)
    arrays = {"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test, **changes}
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    return str(path)


def command(data, out, options):
    """Four epochs of five steps on `npz`, unless `options` say otherwise."""
    usual = "--network convnet --epochs 4 --batch-size 16 --num-snapshots 2 --learning-rate 0.02"
    return ["--data", str(data), "--out", str(out), *usual.split(), *options.split()]


def train(data, out, options):
    return main(command(data, out, options))
