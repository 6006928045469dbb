"""Models, data and independent formulas that the tests share."""

import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np

import keras_snapshot as ks
from benchmarks.autotuner import without_autotuning

ROOT = Path(__file__).parent.parent
HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None
CAN_EXPORT = HAS_TENSORFLOW and keras.backend.backend() != "torch"

without_autotuning()


def equation_2(peak, total, cycles):
    """The paper's rates, in Python's own arithmetic."""
    length = math.ceil(total / cycles)
    return cosines(peak, [length] * cycles)[:total]


def cosines(peak, lengths):
    return [peak / 2 * (math.cos(math.pi * t / n) + 1) for n in lengths for t in range(n)]


@keras.saving.register_keras_serializable("tests")
def mean_output(y_true, y_pred):
    return keras.ops.mean(y_pred * y_true, axis=-1)


def odometer(optimizer=0.1, **compile_options):
    """A model with one weight, whose gradient is always 1.

    Under plain SGD the weight is minus the sum of the rates so far, so one number checks both the
    schedule and the step at which a snapshot was saved.
    """
    if not isinstance(optimizer, keras.Optimizer):
        optimizer = keras.optimizers.SGD(optimizer)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(optimizer, mean_output, **compile_options)
    return model


def ones(batches):
    return np.ones((batches, 1), "float32")


def drive(model, batches, epochs, *callbacks, **options):
    """Fit an odometer."""
    options = {"y": ones(batches), "shuffle": False, "verbose": 0, **options}
    return model.fit(
        ones(batches), batch_size=1, epochs=epochs, callbacks=list(callbacks), **options
    )


def distance(model):
    return -model.get_weights()[0].item()


def manifest(run):
    return json.loads((Path(run) / "manifest.json").read_text())


def saved(run, field):
    return [snapshot[field] for snapshot in manifest(run)["snapshots"]]


def opened(run):
    """The snapshots of a run, opened by Keras alone."""
    return [keras.saving.load_model(Path(run) / name) for name in saved(run, "file")]


def assert_snapshots(run, rates, steps, first_step=0):
    """Assert that an odometer was saved after exactly `steps`, having moved at `rates`."""
    assert saved(run, "step") == list(steps)
    expected = [sum(rates[: step - first_step]) for step in steps]
    np.testing.assert_allclose([distance(model) for model in opened(run)], expected, rtol=1e-5)


def checkpoint(run, *args, **options):
    """With the plain mean, in which every snapshot shows."""
    return ks.SnapshotCheckpoint(run, *args, **{"verbose": 0, "member_weights": "equal", **options})


class CrashError(Exception):
    pass


def crash_after(batches):
    """A callback that raises once `batches` batches have ended."""
    seen = []

    def count(batch, logs):
        seen.append(batch)
        if len(seen) == batches:
            raise CrashError

    return keras.callbacks.LambdaCallback(on_train_batch_end=count)


def blobs(samples=24, features=4, classes=3):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(samples, features)).astype("float32")
    return x, x[:, :classes].argmax(axis=1)


def classifier(activation="softmax", units=3, hidden="relu"):
    return keras.Sequential(
        [
            keras.Input((4,), name="features"),
            keras.layers.Dense(8, hidden),
            keras.layers.Dense(units, activation, name="label"),
        ]
    )


def train(model, run, x, y, loss="sparse_categorical_crossentropy", metrics=None, **options):
    """Take two snapshots of `model`, and return the weights that it had at each."""
    weights = []
    keep = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: weights.append(keep.model.get_weights())
    )
    model.compile(keras.optimizers.Adam(0.05), loss, metrics=metrics)
    callbacks = [checkpoint(run, 2, **options), keep]
    model.fit(x, y, batch_size=8, epochs=2, verbose=0, callbacks=callbacks)
    return weights


def predictions(model, weights, x):
    """What `model` predicts with each set of weights, stacked."""
    results = []
    for values in weights:
        model.set_weights(values)
        results.append(model.predict(x, verbose=0))
    return keras.tree.map_structure(lambda *arrays: np.stack(arrays), *results)


def assert_close(actual, expected, atol=1e-5):
    keras.tree.assert_same_structure(*map(keras.tree.lists_to_tuples, (actual, expected)))
    for one, other in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        one = keras.ops.convert_to_numpy(one)
        assert one.shape == np.shape(other)
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=atol)


def python(*arguments, cwd=None, **environment):
    """Run Python in a new process, and return what it printed."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def logs(logits):
    return keras.ops.convert_to_numpy(keras.ops.log_softmax(logits))


def keeper(run, **options):
    return ks.EnsembleCheckpoint(run, **{"verbose": 0, **options})


def noisy(samples, seed=0):
    """Three classes that overlap, so that a model can overfit them."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(samples, 4)).astype("float32")
    return x, (x[:, :3] + generator.normal(0, 0.7, (samples, 3))).argmax(axis=1).astype("int32")


def noisy_model(optimizer=None, stateful=False, **compile_options):
    more = [keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.1)] * stateful
    hidden, head = keras.layers.Dense(16, "relu"), keras.layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((4,)), hidden, *more, head])
    optimizer = optimizer or keras.optimizers.Adam(0.05)
    model.compile(optimizer, "sparse_categorical_crossentropy", **compile_options)
    return model


def fit_noisy(model, epochs, *callbacks, rows=100, **options):
    validation = {"validation_data": noisy(1000, seed=1), "validation_batch_size": 500}
    options = {**validation, "shuffle": False, "verbose": 0, **options}
    return model.fit(*noisy(rows), 20, epochs, callbacks=list(callbacks), **options)
