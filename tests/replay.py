"""Ensembles whose members give chosen outputs, so that scores can be checked without training."""

import keras
import numpy as np
from scipy.special import softmax

import keras_snapshot as ks


def replay(values, kind="softmax", **options):
    """An ensemble, and inputs for which member `i` gives `values[i]`."""
    inputs = keras.Input((len(values), *values.shape[2:]), name="values")
    members = [
        keras.Model(inputs, keras.layers.Identity(name="label")(inputs[:, index]))
        for index in range(len(values))
    ]
    ensemble = ks.SnapshotEnsemble(members, output_kinds=kind, **options)
    return ensemble, np.moveaxis(values, 0, 1).astype("float32")


def noisy_logits(shape=(150,), classes=4, noise=(2.0, 1.0, 1.5), scale=2.0, seed=0):
    """Overconfident members that each see the truth through their own noise, and the labels."""
    generator = np.random.default_rng(seed)
    truth = generator.normal(size=(*shape, classes)) * 2
    labels = (truth + generator.gumbel(size=truth.shape)).argmax(axis=-1)
    logits = [scale * (truth + level * generator.normal(size=truth.shape)) for level in noise]
    return np.array(logits, "float32"), labels


def noisy_probabilities(*args, **options):
    logits, labels = noisy_logits(*args, **options)
    return softmax(logits, axis=-1), labels


def sample_weights(count=150):
    return np.random.default_rng(1).integers(0, 4, count).astype("float32")
