"""Finding and reading a data set: an `.npz` file, Tiny ImageNet's folder, or a name."""

import re
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np

from examples.snapshot_paper import paper
from examples.snapshot_paper.arrays import Arrays

NAMES = ("cifar10", "cifar100", "svhn", "imagenet")  # These come from tensorflow-datasets.
NPZ_KEYS = ("x_train", "y_train", "x_test", "y_test")


def name_of(source):
    """The name under which results are filed. `CIFAR-100.npz` is taken for `cifar100`."""
    path = Path(source)
    if source not in NAMES and (path / "wnids.txt").is_file():
        return "tiny_imagenet"
    if source not in NAMES and not path.is_file():
        sys.exit(
            f"--data is one of {', '.join(NAMES)}, an .npz file, or the folder of Tiny ImageNet "
            f"that holds wnids.txt. '{source}' is none of these."
        )
    known = {name.replace("_", ""): name for name in (*NAMES, *paper.DATA_SETS)}
    return known.get(re.sub(r"[-_ ]", "", path.stem.lower()), path.stem)


def load(source, data_dir=None, validation=0, train_size=None):
    """Data to train on, data to judge on, and the number of classes.

    With `validation`, so many training images are held out and take the test set's place.
    """
    if source in NAMES:
        from examples.snapshot_paper import named_data  # Only this needs TensorFlow.

        train, test, num_classes = named_data.load(source, data_dir)
    else:
        train, test, num_classes = (_tiny_imagenet if Path(source).is_dir() else _npz)(Path(source))
    kept = train_size or len(train) - validation
    if not 0 < kept <= len(train) - validation:
        sys.exit(
            f"{source} has {len(train)} training images, too few to hold out {validation} and "
            f"train on {train_size or 'the rest'}. Lower --validation or --train-size."
        )
    train, held_out = train.divided(validation, kept)
    return train, held_out if validation else test, num_classes


def _npz(path):
    if not zipfile.is_zipfile(path):
        sys.exit(f"{path} is no .npz file. Write it with numpy.savez.")
    with np.load(path) as file:
        if missing := [key for key in NPZ_KEYS if key not in file]:
            sys.exit(f"{path} lacks {', '.join(missing)}. It has {', '.join(file)}.")
        x, y, x_test, y_test = (file[key] for key in NPZ_KEYS)
    images = [_images(one, path) for one in (x, x_test)]
    labels = [_labels(one, path) for one in (y, y_test)]
    if images[0].shape[1:] != images[1].shape[1:] or [*map(len, images)] != [*map(len, labels)]:
        shapes = [one.shape for one in (x, y, x_test, y_test)]
        sys.exit(f"{path} needs images of one shape and a label for each. It has {shapes}.")
    if images[0].dtype != images[1].dtype:
        sys.exit(
            f"{path} has x_train as {x.dtype} and x_test as {x_test.dtype}. Give them the same "
            "scale and type."
        )
    classes = np.unique(labels[0])  # Any numbers or names: SVHN's own files count from 1.
    if len(unknown := np.setdiff1d(labels[1], classes)):
        sys.exit(f"{path} has test labels that no training image has: {unknown[:5].tolist()}.")
    numbers = [np.searchsorted(classes, one).astype("int32") for one in labels]
    return *map(Arrays, images, numbers), len(classes)


def _images(x, path):
    if x.ndim not in (2, 3, 4) or not len(x):
        sys.exit(f"{path} needs (count, height, width[, channels]), or rows. It has {x.shape}.")
    if x.ndim == 2:  # A table: as channels of one pixel, its columns are standardized separately.
        x = x[:, None, None]
    elif x.ndim == 3:
        x = x[..., None]
    elif x.shape[1] in (1, 3) and x.shape[-1] > 4:  # Channels first, as PyTorch keeps them.
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    if x.dtype == "uint8":
        return x
    if not np.isfinite(x).all():
        sys.exit(f"{path} has pixels that are not finite. Replace them, or leave out those images.")
    return x.astype("float32", copy=False)


def _labels(y, path):
    if y.shape[1:] in ((), (1,)):
        if y.dtype.kind != "f" or (y == y.round()).all():
            return y.reshape(-1)
    elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        return y.argmax(axis=1)
    sys.exit(f"{path} needs one class for each image: a whole number, a name or a one-hot row.")


def _tiny_imagenet(folder):
    """The published layout. Its test images have no labels, so `val` stands in for them."""
    classes = {name: i for i, name in enumerate(sorted((folder / "wnids.txt").read_text().split()))}
    annotations = folder / "val/val_annotations.txt"
    train = {name: sorted(folder.glob(f"train/{name}/images/*.JPEG")) for name in classes}
    if not (all(train.values()) and annotations.is_file() and (folder / "val/images").is_dir()):
        sys.exit(
            f"{folder} needs train/CLASS/images/*.JPEG for each class, val/images and "
            "val/val_annotations.txt. Unpack tiny-imagenet-200.zip again, and move nothing."
        )
    lines = [line.split() for line in annotations.read_text().splitlines() if line.strip()]

    def read(files):
        print(f"Reading {len(files)} images", flush=True)
        bar, images = keras.utils.Progbar(len(files), interval=1, unit_name="image"), []
        for path, _ in files:
            images.append(np.asarray(keras.utils.load_img(path)))  # Grey ones become RGB.
            bar.add(1)
        return Arrays(np.stack(images), np.array([classes[name] for _, name in files], "int32"))

    return (
        read([(path, name) for name, paths in train.items() for path in paths]),
        read([(folder / "val/images" / file, name) for file, name, *_ in lines]),
        len(classes),
    )
