"""A rare binary target from named columns of numbers and strings. The table is made up."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers
from sklearn.metrics import roc_auc_score

import keras_snapshot as ks
from examples.jobs.common import parse_options, served


def customers(count):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "months": generator.uniform(0, 72, count).astype("float32"),
            "charge": generator.normal(60, 20, count).astype("float32"),
            "plan": generator.choice(["monthly", "yearly", "family"], count),
        }
    )
    risk = (table.charge - 60) / 12 - table.months / 15 + 2.5 * (table.plan == "monthly") - 3
    return table, (generator.logistic(size=count) < risk).to_numpy("float32")


def columns(table):
    return {name: table[name].to_numpy()[:, None] for name in table}


def build_model(train):
    inputs, encoded = {}, []
    for name, values in train.items():
        is_text = values.dtype == object
        inputs[name] = keras.Input((1,), dtype="string" if is_text else "float32", name=name)
        encoder = layers.StringLookup(output_mode="one_hot") if is_text else layers.Normalization()
        encoder.adapt(values)
        encoded.append(keras.ops.cast(encoder(inputs[name]), "float32"))
    hidden = layers.Dense(32, "relu")(layers.Concatenate()(encoded))
    return keras.Model(inputs, layers.Dense(1, "sigmoid", name="leaves")(hidden))


def main():
    options = parse_options("tabular", __doc__, epochs=20)
    keras.utils.set_random_seed(0)
    table, y = customers(8000)
    parts = [(columns(table[rows]), y[rows]) for rows in np.s_[:4000, 4000:6000, 6000:]]
    train, validation, test = (tf.data.Dataset.from_tensor_slices(p).batch(100) for p in parts)

    model = build_model(parts[0][0])
    model.compile(keras.optimizers.AdamW(0.01), "binary_crossentropy", metrics=["auc"])
    model.fit(
        train.shuffle(40),
        epochs=options.epochs,
        shuffle=False,
        class_weight={0: 1, 1: (1 - y.mean()) / y.mean()},
        callbacks=[ks.SnapshotCheckpoint(options.out / "run")],
        verbose=2,
    )

    ensemble = ks.SnapshotEnsemble.from_directory(options.out / "run")
    ensemble = ks.select_members(ensemble, validation)
    print(ks.report(ensemble, test))
    scores = served(ensemble, options.out, **parts[2][0])["leaves"]
    print(f"Served AUC {roc_auc_score(parts[2][1], scores):.3f}")


if __name__ == "__main__":
    main()
