"""Make one ensemble of the files of ModelCheckpoint, and another of several pooled runs."""

import keras
from sklearn.datasets import load_digits

import keras_snapshot as ks
from examples.jobs.common import parse_options, served


def trained(data, epochs, callback):
    inputs = keras.Input((64,), name="pixels")
    hidden = keras.layers.Dense(32, "relu")(keras.layers.Rescaling(1 / 16)(inputs))
    model = keras.Model(inputs, keras.layers.Dense(10, name="digit")(hidden))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.02), loss, metrics=["accuracy"])
    model.fit(*data, epochs=epochs, callbacks=[callback], verbose=0)


def main():
    options = parse_options("checkpoints", __doc__, epochs=12)
    keras.utils.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    train, (x, y) = (x[:1400], y[:1400]), (x[1400:].astype("float32"), y[1400:])

    trained(
        train, options.epochs, keras.callbacks.ModelCheckpoint(options.out / "{epoch:03}.keras")
    )
    of_files = ks.SnapshotEnsemble.from_files(sorted(options.out.glob("*.keras"))[-3:])

    runs = [options.out / f"run_{number}" for number in range(3)]
    for run in runs:
        trained(train, options.epochs, ks.SnapshotCheckpoint(run, num_snapshots=3))
    pooled = ks.SnapshotEnsemble.from_directory(runs, last=2)

    for name, ensemble in [("files", of_files), ("pooled", pooled)]:
        digits = served(ensemble, options.out / name, pixels=x)["digit"].argmax(axis=1)
        print(f"{name}: served accuracy {(digits == y).mean():.3f}")


if __name__ == "__main__":
    main()
