"""Five snapshots as a SnapshotEnsemble, against a hand-made `keras.layers.Average` model."""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import keras_snapshot as ks


def mlp():
    dense = keras.layers.Dense
    return keras.Sequential([keras.Input((64,)), dense(256, "relu"), dense(10, "softmax")])


def mobilenet():
    return keras.applications.MobileNet((32, 32, 3), weights=None, classes=10)


def by_hand(run):
    members = [keras.saving.load_model(path) for path in sorted(run.glob("*.keras"))]
    for number, member in enumerate(members):
        member.name = f"member_{number}"
    inputs = keras.Input(members[0].input_shape[1:])
    model = keras.Model(inputs, keras.layers.Average()([member(inputs) for member in members]))
    model.compile(None, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def compare(task, ours, theirs, seconds):
    """Alternate two functions, and print their median times."""
    ours(), theirs()
    slow = task in ("load", "save", "export")
    times, deadline = ([], []), time.perf_counter() + seconds
    while len(times[0]) < 3 or time.perf_counter() < deadline:
        for function, record in zip((ours, theirs), times, strict=True):
            if slow:  # Or the garbage of one would be collected in the other's time.
                gc.collect()
            start = time.perf_counter()
            function()
            record.append(time.perf_counter() - start)
    mine, other = (1000 * statistics.median(record) for record in times)
    print(f"  {task:22} {mine:9.2f} ms, by hand {other:9.2f} ms: {mine / other:.2f}", flush=True)


def measure(build, folder, seconds):
    model, run = build(), folder / "run"
    x = np.random.default_rng(0).normal(size=(1024, *model.input_shape[1:])).astype("float32")
    y = np.arange(len(x)) % 10
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x[:160], y[:160], verbose=0, callbacks=[ks.SnapshotCheckpoint(run, verbose=0)])
    models = ks.SnapshotEnsemble.from_directory(run), by_hand(run)

    def both(task, function, subjects=models):
        compare(task, lambda: function(subjects[0]), lambda: function(subjects[1]), seconds)

    compare("load", lambda: ks.SnapshotEnsemble.from_directory(run), lambda: by_hand(run), seconds)
    both("save", lambda one: one.save(folder / "model.keras"))
    for rows in (1, 1024):
        both(f"call, {rows}", lambda one, n=rows: keras.ops.convert_to_numpy(one(x[:n])))
        both(f"predict, {rows}", lambda one, n=rows: one.predict(x[:n], 256, verbose=0))
    both("evaluate, 1024", lambda one: one.evaluate(x, y, 256, verbose=0))
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        both("export", lambda one: one.export(folder / one.name, verbose=False))
        served = [tf.saved_model.load(str(folder / one.name)) for one in models]
        for rows in (1, 1024):
            both(f"SavedModel, {rows}", lambda one, n=rows: one.serve(x[:n]), served)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each comparison, at least")
    options = parser.parse_args()
    for network in (mlp, mobilenet):
        print(f"{keras.backend.backend()}, {network.__name__}")
        with tempfile.TemporaryDirectory() as directory:
            measure(network, Path(directory), options.seconds)
