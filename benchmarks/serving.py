"""The cost of serving five members, against the faster of two hand-made ensembles.

Each line gives that baseline's time for a batch, and how many times faster each model is.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers
from serving_times import ON_TENSORFLOW, averaged_by_hand, compare, median_seconds

import keras_snapshot as ks
from keras_snapshot.ensemble.execution import EXECUTIONS


def mlp():
    hidden = [layers.Dense(256, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, "softmax")])


def resnet20():
    def convolved(x, filters, strides=1):
        x = layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    inputs = keras.Input((32, 32, 3))
    x = layers.ReLU()(convolved(inputs, 16))
    for filters in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        strides = filters // x.shape[-1]
        shortcut = x if strides == 1 else layers.Conv2D(filters, 1, strides)(x)
        branch = convolved(layers.ReLU()(convolved(x, filters, strides)), filters)
        x = layers.ReLU()(layers.Add()([branch, shortcut]))
    return keras.Model(inputs, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))


def transformer():
    tokens = keras.Input((32,), dtype="int32")
    x = layers.Embedding(1000, 64)(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))


def frozen_backbone():
    backbone = keras.applications.MobileNet((64, 64, 3), include_top=False, weights=None)
    backbone.trainable = False
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax")]
    return keras.Sequential([keras.Input((64, 64, 3)), backbone, *head])


def rows_for(model, count):
    (spec,) = model.inputs
    return np.random.default_rng(0).uniform(0, 9, (count, *spec.shape[1:])).astype(spec.dtype)


def short_run(build, folder, count=5):
    """A run of one step for each snapshot, since times do not depend on the weights."""
    model, run = build(), Path(tempfile.mkdtemp(dir=folder))
    model.compile(keras.optimizers.SGD(1e-3), "sparse_categorical_crossentropy")
    callback = ks.SnapshotCheckpoint(run, count, verbose=0, member_weights="equal")
    model.fit(rows_for(model, count), np.zeros(count), 1, verbose=0, callbacks=[callback])
    return run


def opened(run):
    return [keras.saving.load_model(path) for path in sorted(run.glob("*.keras"))]


def exact(build, folder, options):
    run = short_run(build, folder)
    members, ensemble = opened(run), ks.SnapshotEnsemble.from_directory(run)
    if build is frozen_backbone:
        print(
            f"Weights held, in members: {ensemble.count_params() / members[0].count_params():.2f}"
        )
    compare(
        build.__name__,
        {how: ks.SnapshotEnsemble.from_directory(run, execution=how) for how in options.executions},
        members,
        lambda size: rows_for(members[0], size),
        options.batch_sizes,
        folder,
        options.seconds,
    )


def files(folder, options):
    """Loading, saving and exporting, in milliseconds for each member."""
    for count in (5, 50):
        run = short_run(mlp, folder, count)
        tasks = {
            "ours": lambda run=run: ks.SnapshotEnsemble.from_directory(run),
            "by hand": lambda run=run: averaged_by_hand(opened(run)),
        }
        for name, seconds in median_seconds(tasks, options.seconds, rounds=3).items():
            model, times = tasks[name](), {"load": seconds}
            save = {"save": lambda model=model: model.save(folder / "saved.keras")}
            times.update(median_seconds(save, 0, rounds=3))
            if ON_TENSORFLOW:
                gc.collect()
                start = time.perf_counter()
                model.export(folder / f"{name}-{count}", verbose=False)
                times["export"] = time.perf_counter() - start
            each = ", ".join(f"{task} {1000 * own / count:.1f}" for task, own in times.items())
            print(f"{count} members, {name}: {each}", flush=True)


NETWORKS = {build.__name__: build for build in (mlp, resnet20, transformer, frozen_backbone)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*NETWORKS, "files", "cifar"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--executions", nargs="+", choices=EXECUTIONS, default=["auto"])
    parser.add_argument("--seconds", type=float, default=2, help="for each comparison, at least")
    parser.add_argument("--data", type=Path, help="CIFAR-100 as an .npz file, for the part 'cifar'")
    parser.add_argument("--out", type=Path, default=Path("runs/serving"), help="keeps its models")
    options = parser.parse_args()
    if "cifar" in options.parts and not options.data:
        parser.error("the part 'cifar' needs --data")
    with tempfile.TemporaryDirectory() as directory:
        for part in options.parts:
            if part == "cifar":
                import serving_cifar

                serving_cifar.measure(options.data, options.out, Path(directory), options.seconds)
            elif part == "files":
                files(Path(directory), options)
            else:
                exact(NETWORKS[part], Path(directory), options)
