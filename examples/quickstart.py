"""Train once on scikit-learn's digits, compare the snapshots with their ensemble, and export it."""

import argparse
import importlib.util
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_snapshot as ks

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("runs/quickstart"))
parser.add_argument("--epochs", type=int, default=50)
options = parser.parse_args()

keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    images.reshape(-1, 8, 8, 1).astype("float32"), labels, test_size=0.5, random_state=0
)

model = keras.Sequential(
    [
        keras.Input((8, 8, 1), name="image"),
        keras.layers.Rescaling(1 / 16),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(10, activation="softmax", name="digit"),
    ]
)
model.compile(
    keras.optimizers.SGD(0.2, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"]
)
snapshots = ks.SnapshotCheckpoint(options.out / "run", num_snapshots=5, overwrite=True)
model.fit(x_train, y_train, epochs=options.epochs, callbacks=[snapshots], verbose=0)

ensemble = ks.SnapshotEnsemble.from_directory(options.out / "run")
for number, probabilities in enumerate(ensemble.predict_members(x_test, verbose=0), 1):
    print(f"Member {number} accuracy: {(probabilities.argmax(axis=1) == y_test).mean():.4f}")
loss, accuracy = ensemble.evaluate(x_test, y_test, verbose=0)
print(f"Ensemble accuracy: {accuracy:.4f}")

if keras.backend.backend() != "torch" and importlib.util.find_spec("tensorflow"):
    ensemble.export(options.out / "serving", verbose=False)
    print(f"SavedModel: {options.out / 'serving'}")
else:
    print("No SavedModel: that needs TensorFlow installed, and the TensorFlow or JAX backend.")
