"""Where rolling momentum off helps or hurts: RolloffSGD against no and constant momentum.

Run it from the repository's root, as `python -m benchmarks.rolloff_quality`. It prints a line of
JSON for each run, and then the mean and standard deviation over the seeds of each method.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_snapshot as ks
from examples.poor_starts import appendix, convnet, images
from examples.snapshot_paper import machine

METHODS = {**appendix.METHODS, "uncycled": {"cyclic": False}}


def steps_to(mark, losses):
    reached = np.flatnonzero(losses <= mark)
    return int(reached[0]) + 1 if len(reached) else None


def on_appendix(options, settings, seed):
    """The mark is an expected loss of 10. The final loss is the mean over the last 500 steps."""
    optimizer = ks.RolloffSGD(appendix.RATE, **settings)
    losses = appendix.descend(optimizer, 3000, seed, options.batch_size)[0] ** 2 + 1
    highest_from_here = np.maximum.accumulate(losses[::-1])[::-1]  # Momentum overshoots.
    return {
        "steps_to_mark": steps_to(10, losses),
        "steps_to_stay": steps_to(10, highest_from_here),
        "excess_loss": losses[-500:].mean() - 1,
    }


def on_convnet(options, settings, seed):
    """The mark is a training loss of 2.1, as the mean of the last ten batches."""
    data = images.load(options.data, convnet.NARROW["side"], options.validation)
    optimizer = ks.RolloffSGD(0.02, **settings)
    epochs, batches = convnet.train(data, convnet.NARROW["widths"], optimizer, 100, 60, seed, 60)
    recent = np.convolve(batches["mean_loss"], np.ones(10) / 10, "valid")
    return {
        "steps_to_mark": steps_to(2.1, np.concatenate([np.full(9, np.inf), recent])),
        "loss": epochs.get("val_loss", [np.nan])[-1],
        "accuracy": 100 * epochs.get("val_accuracy", [np.nan])[-1],
        "last_momentum": batches["momentum"][-1],
    }


def small_convnet(shape, num_classes):
    def activated(layer):
        return [layer, layers.BatchNormalization(momentum=0.9), layers.ReLU()]

    return keras.Sequential(
        [
            keras.Input(shape),
            *activated(layers.Conv2D(16, 4, 2, use_bias=False)),
            *activated(layers.Conv2D(32, 3, 2, use_bias=False)),
            layers.Flatten(),
            *activated(layers.Dense(64, use_bias=False)),
            layers.Dense(num_classes, "softmax"),
        ]
    )


def on_cycles(options, settings, seed):
    """Five cosine cycles in 15 epochs. The figures are of the ensemble and its last member."""
    train, (x, y) = images.read_arrays(options.data)
    if options.validation:
        train, (x, y) = images.hold_out(train, options.validation)
    keras.utils.set_random_seed(seed)
    model = small_convnet(x.shape[1:], int(y.max()) + 1)
    optimizer = ks.RolloffSGD(0.1, nesterov=True, l2=1e-4, **settings)
    model.compile(optimizer, "sparse_categorical_crossentropy", steps_per_execution=20)
    with tempfile.TemporaryDirectory() as run:
        callbacks = [ks.SnapshotCheckpoint(run, 5, verbose=0), ks.LossVariation()]
        model.fit(*train, batch_size=128, epochs=15, verbose=0, callbacks=callbacks)
        members = ks.SnapshotEnsemble.from_directory(run).predict_members(
            x, batch_size=500, verbose=0
        )
    mean = members.mean(axis=0)
    return {
        "error": 100 * np.mean(mean.argmax(axis=1) != y),
        "log_loss": -np.log(mean[np.arange(len(y)), y]).mean(),
        "last_member_error": 100 * np.mean(members[-1].argmax(axis=1) != y),
    }


PROBLEMS = {"appendix": on_appendix, "convnet": on_convnet, "cycles": on_cycles}


def append_row(path, row):
    with path.open("a", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("problem", choices=PROBLEMS)
    add("--data", type=Path, help="ten ImageNet classes for convnet; any images for cycles")
    add("--methods", nargs="+", choices=METHODS, default=list(appendix.METHODS))
    add("--batch-size", type=int, default=appendix.BATCH_SIZE, help="for appendix")
    add("--seeds", type=int, nargs="+", default=range(5))
    add("--validation", type=int, default=0, help="judge on this many training images, not on test")
    add("--settings", type=json.loads, default={}, help="further arguments of RolloffSGD, as JSON")
    add("--out", type=Path, help="a CSV file of this problem, to add a row for each run to")
    options = parser.parse_args(arguments)
    if options.problem != "appendix" and not options.data:
        parser.error(f"{options.problem} needs --data")
    if options.problem == "appendix":
        subject = {"batch_size": options.batch_size}
    else:
        subject = {"data": options.data.stem, "validation": options.validation}
    for method in options.methods:
        settings, results = {**METHODS[method], **options.settings}, []
        for seed in options.seeds:
            results.append(PROBLEMS[options.problem](options, settings, seed))
            figures = {
                name: float(f"{value:.5g}") if value is not None and np.isfinite(value) else None
                for name, value in results[-1].items()
            }
            run = {**subject, "method": method, "settings": settings, "seed": seed, **figures}
            run["hardware"] = machine.hardware(distributed=False)
            print(json.dumps(run), flush=True)
            if options.out:
                append_row(options.out, {**run, "settings": json.dumps(settings)})
        for name in results[0] if results[1:] else ():
            values = np.array([result[name] for result in results], "float64")
            print(f"  {method}, {name}: {values.mean():.5g} ± {values.std(ddof=1):.2g}", flush=True)


if __name__ == "__main__":
    main()
