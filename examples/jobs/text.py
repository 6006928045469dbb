"""Classify raw strings with a small transformer, and serve a cascade. The texts are made up."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_snapshot as ks
from examples.jobs.common import parse_options, served

TOPICS = [
    "invoice refund charge card price",
    "crash error freeze install update",
    "parcel late courier address track",
]
FILLER = "the my is not was please why again today it"


def messages(count):
    generator, everything = np.random.default_rng(0), " ".join([*TOPICS, FILLER, FILLER]).split()
    labels, texts = generator.integers(0, len(TOPICS), count), []
    for label in labels:
        words = [*generator.choice(TOPICS[label].split(), 3)]
        words += [*generator.choice(everything, generator.integers(1, 7))]
        texts.append(" ".join(generator.permutation(words)).capitalize() + "!")
    return texts, labels


def build_model(texts):
    vectorize = layers.TextVectorization(output_sequence_length=12)
    vectorize.adapt(texts)
    text = keras.Input((), dtype="string", name="text")
    x = layers.Embedding(vectorize.vocabulary_size(), 16, mask_zero=True)(vectorize(text))
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 8)(x, x)]))
    x = layers.LayerNormalization()(
        layers.Add()([x, layers.Dense(16)(layers.Dense(32, "gelu")(x))])
    )
    x = layers.GlobalAveragePooling1D()(x)
    return keras.Model(text, layers.Dense(len(TOPICS), "softmax", name="topic")(x))


def main():
    options = parse_options("text", __doc__, epochs=10)
    keras.utils.set_random_seed(0)
    texts, labels = messages(5000)
    data = tf.data.Dataset.from_tensor_slices((texts, labels)).batch(50)

    model = build_model(texts[:1500])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
    snapshots = ks.SnapshotCheckpoint(options.out / "run", num_snapshots=3, member_weights="equal")
    model.fit(data.take(30), epochs=options.epochs, shuffle=False, callbacks=[snapshots], verbose=2)

    ensemble = ks.SnapshotEnsemble.from_directory(options.out / "run")
    cascade = ks.build_cascade(ensemble, data.skip(30).take(60))
    topics = served(cascade, options.out, text=texts[4500:])["topic"].argmax(axis=1)
    print(f"Members run: {cascade.mean_members:.2f}")
    print(f"Served accuracy {(topics == labels[4500:]).mean():.3f}")


if __name__ == "__main__":
    main()
