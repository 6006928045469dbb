"""One network has the mean weights and the data's batch statistics, or there is an error."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_snapshot as ks
from tests.ensemble.zoo import SPARSE, SubclassedOnDicts, every_case, sequential
from tests.helpers import assert_close, blobs, classifier, train

X, Y = blobs(250)


def neighbours(build, count=3):
    """Models whose weights lie close together."""
    models = [build() for _ in range(count)]
    start = models[0].get_weights()
    for model in models:
        model.set_weights([w + np.random.uniform(0, 0.02, w.shape) for w in start])
    return models


def nested():
    frozen = layers.BatchNormalization(trainable=False, name="frozen")
    inner = sequential((6,), layers.Dropout(0.5), layers.BatchNormalization(name="inner"), frozen)
    return sequential((4,), layers.Dense(6), inner, layers.Dense(3, "softmax"))


def test_the_weights_are_the_mean_and_nested_statistics_are_the_datas():
    members, x = neighbours(nested), X[np.argsort(X[:, 0])]
    ensemble = ks.SnapshotEnsemble(members, member_weights=[1, 0, 3])
    before = ensemble.get_weights()
    network = ks.average_weights(ensemble, x)
    pairs = zip(members[0].get_weights(), members[2].get_weights(), strict=True)
    expected = [(old + 3 * new) / 4 for old, new in pairs]
    hidden = x @ expected[0] + expected[1]
    expected[4:6] = hidden.mean(axis=0), hidden.var(axis=0)
    assert_close(network.get_weights(), expected)
    assert_close(ensemble.get_weights(), before, atol=0)
    assert network.layers[1].get_layer("inner").momentum == 0.99


@every_case
def test_every_kind_of_model_is_a_drop_in(run, tmp_path, case):
    old, new = train(model := case.build(), run, case.x, case.y, case.loss, case.metrics)
    network = ks.average_weights(ks.SnapshotEnsemble.from_directory(run), case.x)
    network.save(tmp_path / "n.keras")
    # The user's own model with the mean weights. Batch statistics are measured, and tested above.
    weights = zip(model.weights, old, new, network.get_weights(), strict=True)
    model.set_weights([own if "moving" in w.name else (a + b) / 2 for w, a, b, own in weights])
    scores = [one.evaluate(case.x, case.y, verbose=0, return_dict=True) for one in (network, model)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)
    assert_close(network.predict(case.x, verbose=0), model.predict(case.x, verbose=0))
    if case.build is not SubclassedOnDicts:  # Keras rebuilds a subclass on floats alone.
        reloaded = keras.saving.load_model(tmp_path / "n.keras")
        assert reloaded.evaluate(case.x, case.y, verbose=0, return_dict=True) == scores[0]


def test_a_generator_is_read_once():
    members = neighbours(classifier)
    network = ks.average_weights(ks.SnapshotEnsemble(members), ((X, Y) for _ in range(4)))
    assert_close(network.get_weights()[0], np.mean([m.get_weights()[0] for m in members], axis=0))


def test_members_of_separate_runs_are_refused():
    def trained():
        hidden = [layers.Dense(16, "relu") for _ in range(3)]
        model = sequential((4,), *hidden, layers.Dense(3, "softmax"))
        model.compile(keras.optimizers.Adam(0.02), SPARSE)
        model.fit(X, Y, epochs=5, verbose=0)
        return model

    with pytest.raises(ValueError, match=r"has collapsed.*different basins"):
        ks.average_weights(ks.SnapshotEnsemble([trained() for _ in range(3)]), X)


def test_members_of_two_architectures_are_refused():
    with pytest.raises(ValueError, match="one architecture"):
        ks.average_weights(ks.SnapshotEnsemble([classifier(), classifier(hidden="tanh")]), X)


def test_statistics_that_training_leaves_alone_are_kept():
    inputs, base = keras.Input((4,)), sequential((4,), layers.BatchNormalization())
    model = keras.Model(inputs, layers.Dense(3, "softmax")(base(inputs, training=False)))
    before = model.get_weights()
    model(X + 5, training=True)
    if np.any(model.get_weights()[2] != before[2]):
        pytest.skip("this release of Keras overrules `training=False`")
    assert_close(ks.average_weights(ks.SnapshotEnsemble([model]), X + 5).get_weights(), before)
