"""Four ways to spend three rounds of fine-tuning ResNet-18, after Sadrtdinov et al. (2023).

Run it from the repository's root, as `python -m benchmarks.pretrained_restarts`. It needs
KerasHub. A round is a cosine with a new optimizer, and the first is common to three of the ways.
"""

import argparse
import math
import tempfile
from pathlib import Path

import keras

import keras_snapshot as ks
from benchmarks.pretrained_quality import BATCH_SIZE, add_rows, build, read, scores, shuffled

ROUNDS = 3


def trial(options, data, folder):
    """Yield each way's name and its ensemble."""
    (x, y), held_out = data["train"], data["val"]

    def tuned(weights, epochs, *callbacks, **how):
        """Without `weights`, it starts from the pretrained ones and a new head."""
        model = build("resnet18", int(y.max()) + 1, options.side)
        if weights:
            model.set_weights(weights)
        steps = epochs * math.ceil(len(x) / BATCH_SIZE)
        schedule = keras.optimizers.schedules.CosineDecay(options.rate, steps)
        model.compile(keras.optimizers.Adam(schedule))
        model.fit(
            shuffled((x, y)),
            epochs=epochs,
            shuffle=False,
            verbose=2,
            callbacks=list(callbacks),
            **how,
        )
        return model

    keras.utils.set_random_seed(options.seed)
    by_epoch = []
    keep = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: by_epoch.append(keep.model.get_weights())
    )
    first = tuned(None, options.epochs, keep)
    yield "one round", ks.SnapshotEnsemble([first])
    starts = {
        "pretrained": lambda _: None,
        "early": lambda _: by_epoch[0],
        "cycles": lambda last: last.get_weights(),
    }
    for way, start in starts.items():
        members = [first]
        while len(members) < ROUNDS:
            members.append(tuned(start(members[-1]), options.epochs))
        yield way, ks.SnapshotEnsemble(members)
    best = ks.EnsembleCheckpoint(folder, max_members=ROUNDS)
    tuned(
        None,
        ROUNDS * options.epochs,
        best,
        validation_data=held_out,
        validation_batch_size=BATCH_SIZE,
    )
    yield "one long run", ks.SnapshotEnsemble.from_directory(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="an .npz with x_ and y_ for each split")
    parser.add_argument("--csv", type=Path, required=True, help="to add the rows to")
    parser.add_argument("--rate", type=float, default=2e-3, help="at the start of a round")
    parser.add_argument("--epochs", type=int, default=4, help="of a round")
    parser.add_argument("--side", type=int, default=64, help="of an image, in pixels")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    data = read(options.data)
    with tempfile.TemporaryDirectory() as folder:
        for way, ensemble in trial(options, data, folder):
            calibrated = ks.calibrate(ensemble, *data["val"], verbose=0)
            row = [way, options.seed, *scores(calibrated, *data["test"])]
            add_rows(options.csv, ["way", "seed", "error", "log_loss"], [row])


if __name__ == "__main__":
    main()
