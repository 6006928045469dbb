"""Regression with bands, on scikit-learn's diabetes data (Efron et al., 2004).

The members' spread is the model's doubt alone, so a band adds the noise seen on validation data.
"""

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_diabetes

import keras_snapshot as ks
from examples.jobs.common import parse_options, served


def main():
    options = parse_options("regression", __doc__, epochs=50)
    keras.utils.set_random_seed(0)
    x, y = (part.astype("float32") for part in load_diabetes(return_X_y=True))
    train, validation, test = ((x[rows], y[rows]) for rows in np.s_[:260, 260:340, 340:])

    normalize = layers.Normalization()
    normalize.adapt(train[0])
    scale = layers.Rescaling(float(train[1].std()), float(train[1].mean()), name="progress")
    inputs = keras.Input((10,), name="patient")
    model = keras.Sequential([inputs, normalize, layers.Dense(16, "relu"), layers.Dense(1), scale])
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])
    snapshots = ks.SnapshotCheckpoint(options.out / "run", member_weights="equal")
    model.fit(*train, epochs=options.epochs, callbacks=[snapshots], verbose=0)

    ensemble = ks.SnapshotEnsemble.from_directory(options.out / "run")
    noise = ensemble.evaluate(*validation, verbose=0, return_dict=True)["loss"]
    answer = served(ensemble.with_uncertainty(), options.out, patient=test[0])
    half_width = 1.96 * np.sqrt(answer["spread"][:, 0] ** 2 + noise)
    inside = abs(answer["progress"][:, 0] - test[1]) < half_width
    print(f"Served coverage {inside.mean():.3f} for 95% bands of ±{half_width.mean():.0f}")


if __name__ == "__main__":
    main()
