"""Ten tasks for `benchmarks.one_line`: their data, and a small network for each."""

import collections
import functools
import re
from pathlib import Path

import keras
import numpy as np
from keras import layers

TABLES = ("letter", "adult", "magic", "satimage", "california", "bikeshare")
IMAGES = ("fashion_mnist", "cifar100")
TASKS = (*TABLES, "air", "banking77", *IMAGES)
BATCH_SIZE = 128

_TRAINING_IMAGES, _VALIDATION_IMAGES = 12_000, 3_000
_WORDS, _VOCABULARY = 32, 2_000


def epochs_of(task):
    """One run's budget."""
    return 40 if task in TABLES else 20


@functools.cache
def load(folder, task):
    """The inputs and targets of "train", "val" and "test", from `folder/task.npz`."""
    with np.load(Path(folder, f"{task}.npz")) as file:
        parts = {name[2:]: (file[name], file[f"y{name[1:]}"]) for name in file if name[0] == "x"}
    if task in IMAGES:
        x, y = parts["train"]
        rest = slice(_TRAINING_IMAGES, _TRAINING_IMAGES + _VALIDATION_IMAGES)
        parts.update(train=(x[: rest.start], y[: rest.start]), val=(x[rest], y[rest]))
        encode = _scaled
    elif task == "banking77":
        counts = collections.Counter(word for text in parts["train"][0] for word in _words(text))
        ids = {word: i for i, (word, _) in enumerate(counts.most_common(_VOCABULARY - 2), 2)}
        encode = functools.partial(_word_ids, ids)
    else:
        encode = np.asarray
    return {
        name: (encode(x), y.reshape(-1, 1) if y.dtype.kind == "f" else y.ravel().astype("int32"))
        for name, (x, y) in parts.items()
    }


def build(task, data, rate):
    """A new network, compiled with AdamW at `rate`."""
    x, y = data["train"]
    if task in TABLES:
        body = [one for _ in range(3) for one in (layers.Dense(128, "relu"), layers.Dropout(0.1))]
    elif task == "air":
        body = [layers.LSTM(32)]
    elif task == "banking77":
        body = [layers.Embedding(_VOCABULARY, 32), layers.Conv1D(64, 3, activation="relu")]
        body += [layers.GlobalMaxPooling1D(), layers.Dropout(0.2)]
    else:
        widths = (16, 32, 64) if task == "fashion_mnist" else (24, 48, 96)
        body = [one for width in widths for one in _halving_block(width)]
        pooling = layers.Flatten() if task == "fashion_mnist" else layers.GlobalAveragePooling2D()
        body += [pooling, layers.Dropout(0.2)]
    if y.dtype.kind == "f":
        head, loss, metric = layers.Dense(1), "mean_squared_error", "mean_absolute_error"
    else:
        head = layers.Dense(int(y.max()) + 1, "softmax")
        loss, metric = "sparse_categorical_crossentropy", "accuracy"
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *body, head])
    model.compile(keras.optimizers.AdamW(rate), loss, metrics=[metric])
    return model


def _halving_block(width):
    convolution = layers.Conv2D(width, 3, strides=2, padding="same", use_bias=False)
    return convolution, layers.BatchNormalization(momentum=0.9), layers.ReLU()


def _scaled(images):
    return (images.reshape(*images.shape[:3], -1) / np.float32(64) - 2).astype("float32")


def _words(text):
    return re.findall(r"\w+", text.lower())[:_WORDS]


def _word_ids(ids, texts):
    """0 pads a text, and 1 is an unknown word."""
    rows = ([ids.get(word, 1) for word in _words(text)] for text in texts)
    return np.array([row + [0] * (_WORDS - len(row)) for row in rows], "int32")
