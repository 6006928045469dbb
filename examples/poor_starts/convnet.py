"""Train the paper's convnet over a grid of momentum and rate, and draw its figures in OUT."""

import argparse
import itertools
import json
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_snapshot as ks
from examples.poor_starts import images, network

PAPER = {"side": 128, "widths": network.PAPER_WIDTHS}
NARROW = {"side": 64, "widths": (8, 16, 32, 32)}
RATES = {100: (0.005, 0.02, 0.08), 1: (0.0001, 0.0005, 0.0025)}
MOMENTA = {
    "no momentum": {"momentum": 0.0},
    "momentum 0.5": {"momentum": 0.5, "rolloff": False},
    "momentum 0.9": {"momentum": 0.9, "rolloff": False},
    "roll-off from 0.9": {},
}


def train(data, widths, optimizer, batch_size, epochs, seed, validation_freq=1):
    """The logs of each epoch, and those of each batch."""
    (x, y), judged_on = data
    keras.utils.set_random_seed(seed)
    model = network.build(x.shape[1:], int(y.max()) + 1, widths)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], steps_per_execution=100 // batch_size or 1)
    variation = ks.LossVariation(keep_history=True)

    def stop_if_diverged(epoch, logs):
        model.stop_training = not np.isfinite(logs["loss"])

    history = model.fit(
        x,
        y,
        batch_size,
        epochs,
        verbose=0,
        callbacks=[variation, keras.callbacks.LambdaCallback(on_epoch_end=stop_if_diverged)],
        validation_data=judged_on,
        validation_batch_size=100,
        validation_freq=validation_freq,
    )
    return history.history, variation.history


def draw_grid(runs, rates, title):
    figure = Figure((10, 5.4), layout="constrained")
    axes = figure.subplots(2, len(rates), sharex=True, sharey="row", squeeze=False)
    for (rate, name), (epochs, _) in runs.items():
        for row, key in zip(axes, ("val_accuracy", "val_loss"), strict=True):
            values = np.where(np.isfinite(epochs["val_loss"]), epochs[key], np.nan)
            steps, panel = np.arange(1, len(values) + 1), row[rates.index(rate)]
            (line,) = panel.plot(steps, values, label=name)
            if np.isnan(values[-1]):  # A cross on the axis marks the epoch at which it diverged.
                edge = {"transform": panel.get_xaxis_transform(), "clip_on": False}
                panel.plot(steps[-1], 0, "x", color=line.get_color(), **edge)
    for top, bottom, rate in zip(*axes, rates, strict=True):
        top.set_title(f"rate {rate}")
        bottom.set_xlabel("epoch")
    low, high = axes[1, 0].get_ylim()
    least = np.nanmin([loss for epochs, _ in runs.values() for loss in epochs["val_loss"]] + [high])
    axes[1, 0].set(ylabel="test loss", ylim=(max(low, 0.95 * least), min(high, 2 * least)))
    axes[0, 0].set_ylabel("test accuracy")
    axes[0, 0].legend()
    figure.suptitle(f"{title}; × marks divergence")
    return figure


def draw_variation(runs_by_size, title):
    """Every batch's CV, at the middle rate."""
    figure = Figure((10, 2.8 * len(runs_by_size)), layout="constrained")
    axes = figure.subplots(len(runs_by_size), len(MOMENTA), sharey="row", squeeze=False)
    for row, (size, runs) in zip(axes, runs_by_size.items(), strict=True):
        rate = RATES[size][len(RATES[size]) // 2]
        for number, (panel, name) in enumerate(zip(row, MOMENTA, strict=True)):
            batches = runs[rate, name][1]
            epochs = np.arange(len(batches["epoch"])) / batches["epoch"].count(0)
            panel.scatter(epochs, batches["loss_cv"], 1, f"C{number}", alpha=0.5, label="CV")
            panel.plot(epochs, batches["momentum"], "k", linewidth=1, label="momentum")
            panel.set(title=name, xlabel="epoch")
        row[0].set_ylabel(f"batch {size}, rate {rate}")
    axes[0, 0].legend(markerscale=4)
    figure.suptitle(title)
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m examples.poor_starts.convnet", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="an .npz, or a folder with train/ and val/")
    add("--out", type=Path, required=True)
    add("--narrow", action="store_true", help="fewer channels and smaller images, for a CPU")
    add("--epochs", type=int, nargs=2, default=[80, 80], help="at batch 100, and at batch 1")
    add("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    side, widths = (NARROW if options.narrow else PAPER).values()
    data = images.load(options.data, side)
    kind = "Narrowed network" if options.narrow else "The paper's network"
    title = f"{kind}: {side}×{side} images, {', '.join(map(str, widths))} channels"
    options.out.mkdir(parents=True, exist_ok=True)
    runs, last = {}, []
    for (size, rates), epochs in zip(RATES.items(), options.epochs, strict=True):
        if not epochs:
            continue
        runs[size] = {}
        for rate, name in itertools.product(rates, MOMENTA):
            optimizer = ks.RolloffSGD(rate, **MOMENTA[name])
            runs[size][rate, name] = run = train(
                data, widths, optimizer, size, epochs, options.seed
            )
            scores = {key: run[0][f"val_{key}"][-1] for key in ("loss", "accuracy")}
            scores = {
                k: round(v, 4) if np.isfinite(scores["loss"]) else None for k, v in scores.items()
            }
            last.append({"batch_size": size, "rate": rate, "method": name, **scores})
            print(last[-1], flush=True)
        grid = draw_grid(runs[size], rates, f"{title}; batch {size}")
        grid.savefig(options.out / f"convnet_batch_{size}.png", dpi=80)
        draw_variation(runs, title).savefig(options.out / "convnet_cv.png", dpi=80)
    (options.out / "convnet.json").write_text("[\n" + ",\n".join(map(json.dumps, last)) + "\n]\n")


if __name__ == "__main__":
    main()
