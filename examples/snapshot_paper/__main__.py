"""Train one method on one data set, and write OUT/result.json."""

import argparse
import importlib
import json
import os
import platform
import time
from importlib.metadata import version
from pathlib import Path

import keras
import numpy as np

import keras_snapshot as ks
from examples.snapshot_paper import data, methods, networks

SINGLE_MODEL_VIEWS = 5


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m examples.snapshot_paper",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--network", choices=networks.NETWORKS, required=True)
    add("--data", type=Path, required=True, help=".npz with x_train, y_train, x_test and y_test")
    add("--method", choices=methods.METHODS, required=True)
    add("--epochs", type=int, required=True)
    add("--out", type=Path, required=True)
    add("--seed", type=int, default=0, help="of the weights, the order and the augmentation")
    add("--batch-size", type=int, default=64, help="images in a step")
    add("--learning-rate", type=float, default=0.1, help="the first or peak rate")
    add("--l2", type=float, default=1e-4, help="share of each weight added to its gradient")
    add("--num-snapshots", type=int, default=5, help="for the methods that take several")
    add("--precision", default="float32", help="a Keras dtype policy, such as mixed_bfloat16")
    add("--augment", action=argparse.BooleanOptionalAction, default=True, help="crop and flip")
    add("--validation", type=int, default=0, help="judge on this many training images, not on test")
    add("--verbose", type=int, default=2, help="as for fit")
    add = parser.add_argument_group("the recipe under trial, for --method best").add_argument
    add("--first-cycle", type=float, default=0.5, help="its share of the run")
    add("--reinitialize", type=int, default=6, help="last layers to redraw at each restart")
    add("--restart-peak", type=float, default=1, help="later peaks, as a multiple of the first")
    add("--restart-warmup", type=float, default=0, help="share of a later cycle spent rising")
    add("--triangular", action="store_true", help="lines in place of cosines")
    return parser.parse_args()


def scores(probabilities, labels):
    truth = probabilities[np.arange(len(labels)), labels].astype("float64")
    return {
        "error": round(100 * float((probabilities.argmax(axis=1) != labels).mean()), 4),
        "log_loss": round(float(-np.log(np.maximum(truth, 1e-30)).mean()), 5),
    }


def judge(ensemble, x, y):
    """The figures of the ensemble, of its members, and of both with views."""
    options = {"batch_size": 500, "verbose": 0}
    members = list(ensemble.members)
    viewers = members if len(members) > 1 else members * SINGLE_MODEL_VIEWS
    viewed = ks.SnapshotEnsemble(viewers, views=ks.ImageView.spread(len(viewers)))
    return {
        **scores(ensemble.predict(x, **options), y),
        "with_views": scores(viewed.predict(x, **options), y),
        "members": [scores(one, y) for one in ensemble.predict_members(x, **options)],
    }


def hardware():
    backend = keras.backend.backend()
    library = importlib.import_module(backend)
    if backend == "jax" and library.default_backend() != "cpu":
        return library.devices()[0].device_kind
    if backend == "torch" and library.cuda.is_available():
        return library.cuda.get_device_name()
    if backend == "tensorflow" and (gpus := library.config.list_physical_devices("GPU")):
        return library.config.experimental.get_device_details(gpus[0])["device_name"]
    return f"{os.cpu_count()} {platform.machine()} CPU cores"


def main():
    options = parse_options()
    keras.utils.set_random_seed(options.seed)
    keras.config.set_dtype_policy(options.precision)
    (x, y), judged_on = data.load(options.data, options.validation)
    batches = data.WholeBatches(x, y, options.batch_size, options.seed)
    dropout = 0.2 * (options.method == "dropout")
    model = networks.build(
        options.network,
        x,
        int(y.max()) + 1,
        augment=options.augment,
        dropout=dropout,
        l2=options.l2,
    )
    rate, arguments = methods.rate_and_arguments(options, options.epochs * len(batches))
    optimizer = keras.optimizers.SGD(rate, momentum=0.9, nesterov=True)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

    times = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: times.append(time.perf_counter())
    )
    snapshots = ks.SnapshotCheckpoint(options.out / "run", **arguments)
    model.fit(
        batches,
        epochs=options.epochs,
        shuffle=False,
        verbose=options.verbose,
        callbacks=[snapshots, clock],
    )

    settings = {**vars(options), "data": options.data.stem}
    del settings["out"], settings["verbose"]
    backend = keras.backend.backend()
    result = {
        **judge(ks.SnapshotEnsemble.from_directory(options.out / "run"), *judged_on),
        "seconds": round(times[-1] - times[0], 1),
        "first_epoch_seconds": round(times[1] - times[0], 1),  # This one includes compilation.
        "settings": settings,
        "versions": {
            "keras": keras.__version__,
            backend: version(backend),
            "keras_snapshot": ks.__version__,
        },
        "hardware": hardware(),
    }
    (options.out / "result.json").write_text(json.dumps(result, indent=1) + "\n")
    print(f"Error {result['error']:.2f}%, log loss {result['log_loss']:.4f}")


if __name__ == "__main__":
    main()
