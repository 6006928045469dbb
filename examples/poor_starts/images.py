"""Labelled images from an `.npz` file or from folders."""

import keras
import numpy as np

from examples.poor_starts.network import SMALLEST_SIDE

SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".webp")
FOLDER_IMAGES = (100, 50)  # Of each class, to train and to test on, as in the paper.


def load(path, side, validation=0):
    """Training data, and data to judge on: the test set, or `validation` training images.

    Images come back square, `side` pixels wide, with values in [0, 1].
    """
    if side < SMALLEST_SIDE:
        raise SystemExit(f"The network needs a side of {SMALLEST_SIDE} or more, not {side}.")
    if path.is_dir():
        train, test = read_folders(path, side)
    else:
        train, test = ((_square(x, side), y) for x, y in read_arrays(path))
    return hold_out(train, validation) if validation else (train, test)


def read_arrays(path):
    """The training and test sets of a file like those of `keras.datasets`, with pixels to 255."""
    with np.load(path) as file:
        parts = [(file[f"x_{part}"], file[f"y_{part}"]) for part in ("train", "test")]
    if parts[0][0].max() <= 1:
        raise SystemExit(f"The pixels in '{path}' must run from 0 to 255, and none is above 1.")
    return [
        (x.reshape(*x.shape[:3], -1).astype("float32") / 255, y.reshape(-1).astype("int32"))
        for x, y in parts
    ]


def read_folders(path, side):
    """The first images of `train/CLASS/` and of `test/CLASS/` or `val/CLASS/`."""
    folders = path / "train", path / ("test" if (path / "test").is_dir() else "val")
    classes = sorted(one.name for one in folders[0].glob("[!.]*") if one.is_dir())
    parts = []
    for folder, limit in zip(folders, FOLDER_IMAGES, strict=True):
        files = [
            sorted(f for f in (folder / name).glob("[!.]*") if f.suffix.lower() in SUFFIXES)[:limit]
            for name in classes
        ]
        if not (files and all(files)):
            raise SystemExit(
                f"'{path}' needs images of each class in train/CLASS/, and in test/CLASS/ or "
                f"val/CLASS/. Some are missing from '{folder}'."
            )
        options = {"target_size": (side, side), "interpolation": "box", "keep_aspect_ratio": True}
        x = [np.asarray(keras.utils.load_img(file, **options)) for one in files for file in one]
        y = np.repeat(np.arange(len(classes), dtype="int32"), list(map(len, files)))
        parts.append((np.stack(x).astype("float32") / 255, y))
    return parts


def hold_out(data, count):
    """Split off `count` samples, the same ones for every seed."""
    x, y = data
    order = np.random.default_rng(0).permutation(len(x))
    return [(x[rows], y[rows]) for rows in (order[count:], order[:count])]


def _square(images, side):
    square = keras.ops.image.resize(images, (side, side), antialias=True, crop_to_aspect_ratio=True)
    return keras.ops.convert_to_numpy(square)
