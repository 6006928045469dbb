"""Models of every style, each with data and a loss."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pytest
from keras import layers

from tests.helpers import blobs, classifier

SPARSE = "sparse_categorical_crossentropy"
X, Y = blobs()
PIXELS = blobs(24 * 25)[0].reshape(24, 5, 5, 4)
TOKENS = np.random.default_rng(0).integers(0, 5, (24, 6)).astype("int32")


def strings(values):
    """A tensor of strings, which only TensorFlow has."""
    on_tensorflow = keras.backend.backend() == "tensorflow"
    return keras.ops.convert_to_tensor(values) if on_tensorflow else np.array(values)


TEXTS = strings(["red fox", "blue whale dives", "red whale"] * 8)


@dataclasses.dataclass
class Case:
    build: Callable[[], keras.Model]
    x: Any
    y: Any
    loss: Any = SPARSE
    metrics: Any = None
    strings: bool = False


@keras.saving.register_keras_serializable("tests")
class Scale(layers.Layer):
    def build(self, input_shape):
        self.factor = self.add_weight(shape=input_shape[-1:], initializer="ones")

    def call(self, inputs):
        return inputs * self.factor


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, activation="softmax", **kwargs):
        super().__init__(**kwargs)
        self.hidden = layers.Dense(8, "relu")
        self.dropout = layers.Dropout(0.5)
        self.head = layers.Dense(3, activation)

    def get_config(self):
        return {**super().get_config(), "activation": self.head.activation.__name__}

    def build(self, input_shape):
        self.hidden.build(input_shape)
        self.head.build((None, 8))

    def call(self, inputs, training=None):
        return self.head(self.dropout(self.hidden(inputs), training=training))


@keras.saving.register_keras_serializable("tests")
class SubclassedOnDicts(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embedding = layers.Embedding(5, 2)
        self.head = layers.Dense(3, "softmax")

    def call(self, inputs):
        words = keras.ops.mean(self.embedding(inputs["tokens"]), axis=1)
        return {"label": self.head(keras.ops.concatenate([words, inputs["numbers"]], axis=1))}


def sequential(shape, *stack, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype, name="data"), *stack])


def adapted(layer, data):
    layer.adapt(data)
    return layer


def two_ways(as_dicts):
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="Right")
    shared = layers.Dense(4, "relu")
    hidden = shared(left) + shared(right) * 2
    label = layers.Dense(3, "softmax", name="label")(hidden)
    amount = layers.Dense(1, name="amount")(hidden)
    if as_dicts:
        return keras.Model({"left": left, "Right": right}, {"which": label, "how_much": amount})
    return keras.Model([left, right], [label, amount])


def text_model(texts=TEXTS, **options):
    vectorizer = adapted(layers.TextVectorization(**options), texts)
    return sequential((), vectorizer, layers.Dense(3, "softmax"), dtype="string")


def lookup_model():
    colour = keras.Input((1,), dtype="string", name="colour")
    lookup = adapted(layers.StringLookup(output_mode="one_hot"), TEXTS)
    return keras.Model({"colour": colour}, layers.Dense(3, "softmax")(lookup(colour)))


CASES = {
    "softmax": Case(classifier, X, Y, metrics=["accuracy"]),
    "sigmoid": Case(lambda: classifier("sigmoid", 1), X, Y % 2, "binary_crossentropy", ["acc"]),
    "regression": Case(lambda: classifier(None, 2), X, X[:, :2], "mse", ["mae"]),
    "built by fit": Case(lambda: keras.Sequential([layers.Dense(3, "softmax")]), X, Y),
    "subclassed": Case(Subclassed, X, Y, metrics=["accuracy"]),
    "subclassed on dicts": Case(SubclassedOnDicts, {"tokens": TOKENS, "numbers": X}, {"label": Y}),
    "lists": Case(
        lambda: two_ways(False),
        [X, -X],
        [Y, X[:, :1]],
        {"label": SPARSE, "amount": "mse"},
        {"label": ["accuracy"], "amount": [keras.metrics.RootMeanSquaredError()]},
    ),
    "dicts": Case(
        lambda: two_ways(True),
        {"left": X, "Right": -X},
        {"which": Y, "how_much": X[:, :1]},
        {"which": SPARSE, "how_much": "mse"},
    ),
    "pixels": Case(
        lambda: sequential((None, None, 4), layers.Conv2D(3, 3, padding="same"), layers.Softmax()),
        PIXELS,
        np.eye(3, dtype="float32")[PIXELS[..., :3].argmax(axis=-1)],
        "categorical_crossentropy",
    ),
    "masked tokens": Case(
        lambda: sequential(
            (None,),
            layers.Embedding(5, 4, mask_zero=True),
            layers.Dense(5, "softmax"),
            dtype="int32",
        ),
        TOKENS,
        TOKENS[:, ::-1].copy(),
    ),
    "custom, adapted and regularized": Case(
        lambda: sequential(
            (4,),
            adapted(layers.Normalization(), X * 3 + 5),
            Scale(),
            layers.BatchNormalization(),
            classifier(),
            layers.Dense(3, "softmax", kernel_regularizer="l2", activity_regularizer="l2"),
        ),
        X * 3 + 5,
        Y,
    ),
    "text": Case(lambda: text_model(output_mode="tf_idf"), TEXTS, Y, strings=True),
    "lookup": Case(lookup_model, {"colour": TEXTS[:, None]}, Y, strings=True),
}

every_case = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=[pytest.mark.backends("tensorflow")] * case.strings)
        for name, case in CASES.items()
    ],
)
