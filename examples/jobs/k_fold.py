"""Pool the best network of each of five folds, and calibrate on their out-of-fold predictions."""

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold

import keras_snapshot as ks
from examples.jobs.common import parse_options, served

NUM_FOLDS = 5


def compiled_model():
    inputs = keras.Input((64,), name="pixels")
    hidden = keras.layers.Dense(64, "relu")(keras.layers.Rescaling(1 / 16)(inputs))
    model = keras.Model(inputs, keras.layers.Dense(10, "softmax", name="digit")(hidden))
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    return model


def temperature_of(probabilities, labels):
    """`calibrate` takes an ensemble, so this gives it one that passes its inputs on."""
    inputs = keras.Input(probabilities.shape[1:])
    given = keras.Model(inputs, keras.layers.Identity()(inputs))
    ensemble = ks.SnapshotEnsemble([given], output_kinds="softmax")
    return ks.calibrate(ensemble, probabilities, labels).temperature


def main():
    options = parse_options("k_fold", __doc__, epochs=30)
    keras.utils.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    x, order = x.astype("float32"), np.random.permutation(len(x))
    (x, y), (x_test, y_test) = ((x[rows], y[rows]) for rows in np.split(order, [1400]))

    runs, out_of_fold = [], np.zeros((len(x), 10), "float32")
    for fold, (train, held) in enumerate(StratifiedKFold(NUM_FOLDS).split(x, y)):
        runs.append(options.out / f"fold_{fold}")
        compiled_model().fit(
            x[train],
            y[train],
            epochs=options.epochs,
            validation_data=(x[held], y[held]),
            callbacks=[ks.EnsembleCheckpoint(runs[-1], max_members=1)],
            verbose=0,
        )
        uncalibrated = ks.SnapshotEnsemble.from_directory(runs[-1], temperature=1)
        out_of_fold[held] = uncalibrated.predict(x[held], verbose=0)

    # The pool has trained on every row, so only these predictions show how sure it may be.
    pooled = ks.SnapshotEnsemble.from_directory(runs, temperature=temperature_of(out_of_fold, y))
    digits = served(pooled, options.out, pixels=x_test)["digit"].argmax(axis=1)
    loss = pooled.evaluate(x_test, y_test, verbose=0)
    print(f"{len(pooled.members)} members, temperature {pooled.temperature:.2f}, loss {loss:.4f}")
    print(f"Served accuracy {(digits == y_test).mean():.3f}")


if __name__ == "__main__":
    main()
