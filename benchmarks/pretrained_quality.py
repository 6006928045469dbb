"""Fine-tune a pretrained model, and judge it beside its ensemble and one averaged network.

Run it from the repository's root, as `python -m benchmarks.pretrained_quality`. It needs KerasHub.
Each run adds rows to OUT/results.csv, and leaves its directory for `pretrained_serving`.
"""

import argparse
import csv
from pathlib import Path

import keras
import keras_hub
import numpy as np

import keras_snapshot as ks

JOBS = ("minilm_lora", "minilm_full", "resnet18")
BATCH_SIZE = 32


def read(path):
    """The data by split. Where the file has none for validation, a fifth is held out."""
    with np.load(path) as file:
        data = {
            split: (file[f"x_{split}"], file[f"y_{split}"].reshape(-1))
            for split in ("train", "val", "test")
            if f"x_{split}" in file
        }
    if "val" not in data:
        x, y = data["train"]
        held, kept = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) // 5])
        data |= {"train": (x[kept], y[kept]), "val": (x[held], y[held])}
    return data


def build(job, num_classes, side):
    if job == "resnet18":
        model = keras_hub.models.ImageClassifier.from_preset(
            "hf://timm/resnet18.a1_in1k", num_classes=num_classes
        )
        model.preprocessor.image_size = side, side
        return model
    model = keras_hub.models.TextClassifier.from_preset(
        "hf://sentence-transformers/all-MiniLM-L6-v2", num_classes=num_classes
    )
    model.preprocessor.sequence_length = 32
    if job == "minilm_lora":
        model.backbone.enable_lora(4)
    return model


def shuffled(rows):
    """A KerasHub task does not shuffle arrays."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False  # Its thread can keep the end of each epoch waiting.
    dataset = tf.data.Dataset.from_tensor_slices(rows).shuffle(len(rows[0]))
    return dataset.batch(BATCH_SIZE).with_options(options)


def train(options, data, run):
    keras.utils.set_random_seed(options.seed)
    model = build(options.job, int(data["train"][1].max()) + 1, options.side)
    model.compile(keras.optimizers.Adam(options.rate))
    batches = shuffled(data["train"])
    how = {
        "validation_data": data["val"],
        "validation_batch_size": BATCH_SIZE,
        "shuffle": False,
        "verbose": 2,
    }
    best = ks.EnsembleCheckpoint(run, restart=options.restart)
    model.fit(batches, epochs=options.epochs, callbacks=[best], **how)
    return model


def scores(model, x, y):
    logits = model.predict(x, batch_size=BATCH_SIZE, verbose=0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, logits)
    return f"{100 * np.mean(logits.argmax(axis=1) != y):.2f}", f"{float(loss):.4f}"


def add_rows(path, header, rows):
    with open(path, "a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows if file.tell() else [header, *rows])
    print(*rows, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data", required=True, help="an .npz with x_ and y_ for each split")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--side", type=int, help="of an image, in pixels")
    parser.add_argument("--restart", type=int, help="layers to redraw; give it its own --out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", choices=("val", "test"), default="test", help="to judge on")
    options = parser.parse_args()
    names = "job", "side", "rate", "epochs", "seed", "split"
    settings = [getattr(options, name) for name in names]
    run, data = options.out / "-".join(map(str, settings)), read(options.data)

    models = {"own": train(options, data, run), "ensemble": ks.SnapshotEnsemble.from_directory(run)}
    if not options.restart:  # The weights of separate rounds have no useful mean.
        models["averaged"] = ks.average_weights(models["ensemble"], data["train"][0])
    members = len(models["ensemble"].members)
    rows = [
        [*settings, members, name, *scores(model, *data[options.split])]
        for name, model in models.items()
    ]
    add_rows(options.out / "results.csv", [*names, "members", "model", "error", "log_loss"], rows)


if __name__ == "__main__":
    main()
