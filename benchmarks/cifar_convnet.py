"""A snapshot run of a small convnet on CIFAR-100, which a CPU trains in minutes."""

import keras
import numpy as np
from keras import layers

import keras_snapshot as ks

VALIDATION, EPOCHS = 5000, 30


def convnet(num_classes=100):
    model = keras.Sequential([keras.Input((32, 32, 3)), layers.Rescaling(1 / 64, -2)])
    for filters in (32, 64, 128):
        model.add(layers.Conv2D(filters, 3, padding="same", use_bias=False))
        model.add(layers.MaxPooling2D())
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.Flatten())
    model.add(layers.Dense(num_classes, "softmax", dtype="float32"))
    return model


def splits(path):
    """Training, validation and test data."""
    with np.load(path) as file:
        x, y, x_test, y_test = (file[key] for key in ("x_train", "y_train", "x_test", "y_test"))
    held, kept = np.split(np.random.default_rng(0).permutation(len(x)), [VALIDATION])
    y, y_test = y.reshape(-1), y_test.reshape(-1)
    return (x[kept], y[kept]), (x[held], y[held]), (x_test, y_test)


class Augmented(keras.utils.PyDataset):
    """Shuffled batches, with each image shifted by up to two pixels and perhaps mirrored."""

    def __init__(self, x, y, batch_size=128):
        super().__init__()
        padded = np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)], "reflect")
        self.crops = np.lib.stride_tricks.sliding_window_view(padded, x.shape[1:], (1, 2, 3))
        self.y, self.batch_size, self.generator = y, batch_size, np.random.default_rng(0)
        self.on_epoch_end()

    def __len__(self):
        return len(self.y) // self.batch_size

    def __getitem__(self, index):
        rows = self.order[index * self.batch_size : (index + 1) * self.batch_size]
        images = self.crops[rows, *self.generator.integers(0, 5, (2, len(rows))), 0]
        images[::2] = images[::2, :, ::-1]
        return images.astype("float32"), self.y[rows]

    def on_epoch_end(self):
        self.order = self.generator.permutation(len(self.y))


def train(data, folder):
    """Train, resume, or find the run finished."""
    keras.utils.set_random_seed(0)
    model = convnet()
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.01)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    backup = keras.callbacks.BackupAndRestore(folder / "backup", delete_checkpoint=False)
    callbacks = [backup, ks.SnapshotCheckpoint(folder / "run", member_weights="equal")]
    model.fit(Augmented(*data), epochs=EPOCHS, shuffle=False, verbose=2, callbacks=callbacks)
