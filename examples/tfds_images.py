"""Train a snapshot ensemble on an image classification data set of tensorflow-datasets.

python examples/tfds_images.py cifar10 --epochs 30
"""

import argparse
import sys
from pathlib import Path

import keras
import tensorflow as tf
import tensorflow_datasets as tfds
from keras import layers

import keras_snapshot as ks


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", help="such as mnist, cifar100 or tf_flowers")
    parser.add_argument("--data-dir", help="where tensorflow-datasets keeps its files")
    parser.add_argument("--out", type=Path, help="defaults to runs/NAME")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--num-snapshots", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=0.1)
    parser.add_argument("--size", type=int, default=64, help="larger images are scaled to this")
    return parser.parse_args()


def image_and_label_keys(info):
    """The names of the image and of its class, which differ between data sets."""
    preferred = [key for key in info.supervised_keys or () if isinstance(key, str)]
    names = [*preferred, "image", "label", *info.features.keys()]

    def first(kind):
        found = (name for name in names if name in info.features)
        return next((name for name in found if isinstance(info.features[name], kind)), None)

    keys = first(tfds.features.Image), first(tfds.features.ClassLabel)
    if None in keys:
        sys.exit(f"{info.name} does not give an image and one class for it: {info.features}")
    return keys


def choose_splits(builder, label):
    """A split to train on and one to judge on. Some test splits have -1 for every label."""
    splits = builder.info.splits
    train = "train" if "train" in splits else next(iter(splits))
    for name in ("test", "validation"):
        if name in splits and name != train:
            example = next(iter(builder.as_dataset(split=name)))
            if example[label] >= 0:
                return train, name
    return f"{train}[10%:]", f"{train}[:10%]"


def build_model(shape, num_classes):
    model = keras.Sequential([keras.Input(shape, name="image"), layers.Rescaling(1 / 255)])
    for filters in (32, 64, 128):
        model.add(layers.Conv2D(filters, 3, padding="same", use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
        model.add(layers.MaxPooling2D(padding="same"))
    model.add(layers.Flatten())
    model.add(layers.Dropout(0.3))
    model.add(layers.Dense(num_classes, activation="softmax", name="probabilities"))
    return model


def main():
    options = parse_options()
    out = options.out or Path("runs", options.name)
    builder = tfds.builder(options.name, data_dir=options.data_dir)
    image, label = image_and_label_keys(builder.info)
    builder.download_and_prepare()
    *sides, channels = builder.info.features[image].shape
    size = [min(side or options.size, options.size) for side in sides]

    def batches(split, shuffle):
        data = builder.as_dataset(split=split)
        data = data.map(lambda one: (tf.image.resize(one[image], size), one[label]))
        data = data.shuffle(10_000) if shuffle else data
        return data.batch(options.batch_size).prefetch(tf.data.AUTOTUNE)

    train_split, test_split = choose_splits(builder, label)
    train, test = batches(train_split, shuffle=True), batches(test_split, shuffle=False)

    model = build_model((*size, channels), builder.info.features[label].num_classes)
    optimizer = keras.optimizers.SGD(options.learning_rate, momentum=0.9, global_clipnorm=1.0)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    snapshots = ks.SnapshotCheckpoint(
        out / "run", options.num_snapshots, overwrite=options.overwrite
    )
    model.fit(train, epochs=options.epochs, shuffle=False, callbacks=[snapshots], verbose=2)

    ensemble = ks.SnapshotEnsemble.from_directory(out / "run", member_weights="equal")
    print(f"Last snapshot accuracy on {test_split}: {model.evaluate(test, verbose=0)[1]:.4f}")
    print(f"Ensemble accuracy on {test_split}: {ensemble.evaluate(test, verbose=0)[1]:.4f}")
    ensemble.export(out / "serving", verbose=False)
    print(f"SavedModel: {out / 'serving'}")


if __name__ == "__main__":
    main()
