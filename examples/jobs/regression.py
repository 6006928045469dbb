"""Regression with intervals, on scikit-learn's diabetes data (Efron et al., 2004).

The members' `spread` is no interval, so `conformalize` fits one to data that training has not seen.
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
    train, held_out, test = ((x[rows], y[rows]) for rows in np.s_[:260, 260:340, 340:])

    normalize = layers.Normalization()
    normalize.adapt(train[0])
    scale = layers.Rescaling(float(train[1].std()), float(train[1].mean()), name="progress")
    inputs = keras.Input((10,), name="patient")
    model = keras.Sequential([inputs, normalize, layers.Dense(16, "relu"), layers.Dense(1), scale])
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])
    snapshots = ks.SnapshotCheckpoint(options.out / "run", member_weights="equal")
    model.fit(*train, epochs=options.epochs, callbacks=[snapshots], verbose=0)

    ensemble = ks.SnapshotEnsemble.from_directory(options.out / "run")
    intervals = ks.conformalize(ensemble, *held_out, coverage=0.95)
    answer = served(intervals, options.out, patient=test[0])
    lower, upper = answer["lower"][:, 0], answer["upper"][:, 0]
    inside = (lower <= test[1]) & (test[1] <= upper)
    print(
        f"Served coverage {inside.mean():.3f} for 95% intervals, {np.mean(upper - lower):.0f} wide"
    )


if __name__ == "__main__":
    main()
