"""Seconds for every public function, on a small input and on one ten times the usual size.

The usual size is CIFAR-100's: 10,000 samples of 100 classes to judge on, 50,000 to train on, and
five members. These are MLPs of 43,000 weights, so that the package's own work shows.
"""

import argparse
import functools
import gc
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import keras
import numpy as np

import keras_snapshot as ks
from benchmarks.autotuner import without_autotuning

IMPORT = (
    "import time, keras; start = time.perf_counter(); import keras_snapshot;"
    "print(time.perf_counter() - start)"
)


def compiled(optimizer="adam"):
    hidden = keras.layers.Dense(256, "relu")
    model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(100, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@keras.saving.register_keras_serializable()
class Custom(keras.Model):
    """The same network as a subclass that gives logits, and that Keras alone would not reload."""

    def __init__(self, width=8):
        super().__init__()
        self.hidden, self.head = keras.layers.Dense(width, "relu"), keras.layers.Dense(100)

    def call(self, inputs):
        return self.head(self.hidden(inputs))


def own_loss(y_true, y_pred):
    return keras.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)


def write_five(directory, models):
    with ks.SnapshotWriter(directory) as writer:
        for step, model in enumerate(models):
            writer.save(model, step)


def data(count):
    generator = np.random.default_rng(0)
    y = generator.integers(0, 100, count)
    return (generator.normal(size=(100, 64))[y] / 2 + generator.normal(size=(count, 64))).astype(
        "float32"
    ), y


def metrics_and_intervals(ensemble, x, y, folder, quiet):
    f1, newest = keras.metrics.F1Score("macro"), ensemble.members[-1]
    data = {"x": x, "y": y, **quiet}
    yield (
        "`report`, with `model` and F1",
        lambda: ks.report(ensemble, **data, model=newest, metrics=[f1]),
    )
    yield "`select_members`, by F1", lambda: ks.select_members(ensemble, **data, metric=f1)
    values = ks.SnapshotEnsemble(
        [keras.Model(m.inputs[0], m.outputs[0][:, :1]) for m in ensemble.members],
        output_kinds="values",
    )
    amounts = np.exp(x[:, 0]) * x[:, 1]
    for name, own, labels in ("sets", ensemble, y), ("intervals", values, amounts):
        make = functools.partial(ks.conformalize, own, x, labels, **quiet)
        yield f"`conformalize`, for {name}", make
        model, path = make(), folder / f"{name}.keras"
        yield f"`predict` with {name}", lambda m=model: m.predict(x, **quiet)
        yield f"`save` with {name}", lambda m=model, p=path: m.save(p)
        yield f"loading with {name}", lambda p=path: keras.saving.load_model(p)
        if keras.backend.backend() == "tensorflow":
            yield (
                f"`export` with {name}",
                lambda m=model, n=name: m.export(folder / n, verbose=False),
            )


def tasks(count, folder):
    """Yield each task's name and function. Later ones use what earlier ones have made."""
    (x, y), training = data(count), data(5 * count)
    quiet = {"batch_size": 256, "verbose": 0}

    def fit(optimizer, *callbacks):
        compiled(optimizer).fit(*training, callbacks=list(callbacks), **quiet)

    yield "plain `fit`", lambda: fit("adam")
    snapshots = ks.SnapshotCheckpoint(folder / "run", verbose=0, member_weights="equal")
    yield "with `SnapshotCheckpoint`", lambda: fit("adam", snapshots)
    yield "with `LossVariation`", lambda: fit("adam", ks.LossVariation())
    yield "with `RolloffSGD`", lambda: fit(ks.RolloffSGD(0.01), ks.LossVariation())
    for kind in (ks.CosineCycles, ks.TriangularCycles):
        schedule = kind(1e-3, 5 * count // 256, 5)
        yield f"with `{kind.__name__}`", lambda own=schedule: fit(keras.optimizers.Adam(own))
    yield "`from_directory`", lambda: ks.SnapshotEnsemble.from_directory(folder / "run")
    files = sorted(folder.glob("run/*.keras"))
    yield "`from_files`", lambda: ks.SnapshotEnsemble.from_files(files)
    ensemble = ks.SnapshotEnsemble.from_directory(folder / "run")
    yield "`SnapshotWriter`, five saves", lambda: write_five(folder / "own", ensemble.members)
    yield "`predict`", lambda: ensemble.predict(x, **quiet)
    yield "`evaluate`", lambda: ensemble.evaluate(x, y, **quiet)
    yield "`predict_members`", lambda: ensemble.predict_members(x, **quiet)
    yield "`with_uncertainty().predict`", lambda: ensemble.with_uncertainty().predict(x, **quiet)
    yield "`ImageView`", lambda: ks.ImageView(True, (1, 1))(x.reshape(-1, 8, 8, 1))
    yield "`save`", lambda: ensemble.save(folder / "ensemble.keras")
    if keras.backend.backend() == "tensorflow":
        yield "`export`", lambda: ensemble.export(folder / "served", verbose=False)
    for function in (ks.report, ks.select_members, ks.calibrate, ks.build_cascade):
        yield f"`{function.__name__}`", lambda own=function: own(ensemble, x, y, **quiet)
    yield from metrics_and_intervals(ensemble, x, y, folder, quiet)
    cascade = ks.build_cascade(ensemble, *data(2000), **quiet)
    yield "a cascade's `predict`", lambda: cascade.predict(x, **quiet)
    yield "`count_members`", lambda: cascade.count_members(x, **quiet)
    yield "`distill`, one epoch", lambda: ks.distill(ensemble, *training, epochs=1, **quiet)
    newest = ks.SnapshotEnsemble(ensemble.members[-2:])
    yield "`average_weights`", lambda: ks.average_weights(newest, training[0], **quiet)

    def fit_custom(*callbacks):
        (model := Custom(256)).compile("adam", own_loss)
        model.fit(*training, callbacks=list(callbacks), **quiet)

    def load_custom():
        return ks.SnapshotEnsemble.from_directory(
            folder / "custom", custom_objects={"own_loss": own_loss}
        )

    yield "A subclass with its own loss: plain `fit`", fit_custom
    snapshots = ks.SnapshotCheckpoint(folder / "custom", verbose=0, member_weights="equal")
    yield "with `SnapshotCheckpoint`, which tries both", lambda: fit_custom(snapshots)
    yield "its `from_directory`", load_custom
    custom = load_custom()
    yield "its `save`, which is reloaded", lambda: custom.save(folder / "custom.keras")
    yield "its `report`, which tries the loss", lambda: ks.report(custom, x, y, **quiet)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 100_000])
    sizes, rows = parser.parse_args().sizes, {}
    warnings.simplefilter("ignore")
    without_autotuning()
    compiled().fit(*data(10), verbose=0)  # So that the first task does not pay for a cold start.
    for size in sizes:
        with tempfile.TemporaryDirectory() as directory:
            for name, task in tasks(size, Path(directory)):
                gc.collect()  # Freeing an earlier task's TensorFlow graphs can take seconds.
                start = time.perf_counter()
                task()
                rows.setdefault(name, []).append(f"{time.perf_counter() - start:.2f}")
                print(f"{size:,}: {name}, {rows[name][-1]} s", file=sys.stderr)
    print("| | " + " | ".join(f"{size:,} samples" for size in sizes) + " |")
    print("|---" * (len(sizes) + 1) + "|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3)]
    print(f"Importing the package after Keras: {1000 * np.median(imports):.0f} ms")
