"""Train once on scikit-learn's digits, compare the model with its ensemble, and export that."""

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
best = ks.EnsembleCheckpoint(options.out / "run", overwrite=True)
model.fit(
    x_train, y_train, epochs=options.epochs, validation_split=0.3, callbacks=[best], verbose=0
)

ensemble = ks.SnapshotEnsemble.from_directory(options.out / "run")
for name, each in [("Your model", model), ("Ensemble", ensemble)]:
    loss, accuracy = each.evaluate(x_test, y_test, verbose=0)
    print(f"{name + ':':12}test loss {loss:.4f}, accuracy {accuracy:.4f}")

if keras.backend.backend() != "torch" and importlib.util.find_spec("tensorflow"):
    ensemble.export(options.out / "serving", verbose=False)
    print(f"SavedModel: {options.out / 'serving'}")
else:
    print("No SavedModel: that needs TensorFlow installed, and the TensorFlow or JAX backend.")
