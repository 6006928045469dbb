"""An output's kind follows from how its loss behaves, whatever that is called."""

import functools
import json

import keras
import numpy as np
import pytest
from keras import layers, losses, ops
from scipy.special import expit, softmax

import keras_snapshot as ks
from keras_snapshot.scoring import loss_probes
from tests.ensemble.zoo import X, Y, sequential
from tests.helpers import assert_close, classifier, manifest, train

load = ks.SnapshotEnsemble.from_directory
registered = keras.saving.register_keras_serializable("tests")
ONE_HOT = np.eye(3, dtype="float32")[Y]


@registered
class Focal(keras.Loss):
    from_logits = True

    def call(self, y, z):
        return losses.binary_focal_crossentropy(y, z, from_logits=True)


@registered
def plain_function(y, z):
    return losses.categorical_crossentropy(y, z, from_logits=True)


def dice(y, p):
    return 1 - (2 * ops.sum(y * p) + 1) / (ops.sum(y * y) + ops.sum(p * p) + 1)


def binary_crossentropy(y, z):
    return ops.square(y - z)  # Whatever its name says.


def with_z_loss(y, z):
    return plain_function(y, z) + 1e-3 * ops.square(ops.logsumexp(z, axis=-1))


def gaussian(y, z):
    return z[..., 1] + ops.square(y[..., 0] - z[..., 0]) * ops.exp(-z[..., 1])


def concordance(y, z):
    covariance = ops.mean((y - ops.mean(y)) * (z - ops.mean(z)))
    return 1 - 2 * covariance / (ops.var(y) + ops.var(z) + ops.square(ops.mean(y - z)))


def contrastive(y, z):
    y, z = (ops.normalize(ops.reshape(one, (len(z), -1))) for one in (y, z))
    return plain_function(ops.eye(len(z)), 10 * y @ ops.transpose(z))


LOSSES = {
    "softmax_logits": [
        plain_function,
        with_z_loss,
        lambda y, z: plain_function(y, ops.clip(z, -10, 10)),
        losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.4),
        *(lambda y, z, t=t: plain_function(y, z / t) for t in (0.03, 0.07, 5, 20)),
        lambda y, z: plain_function(y, 30 * (z - 0.35 * y)),
        functools.partial(losses.sparse_categorical_crossentropy, from_logits=True),
        losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0),
        losses.CategoricalFocalCrossentropy(from_logits=True, label_smoothing=0.2),
        lambda y, z: -ops.take_along_axis(ops.log_softmax(z), ops.cast(y, "int32"), axis=-1),
        lambda y, z: losses.kl_divergence(y, ops.softmax(z / 2)),
    ],
    "sigmoid_logits": [
        Focal(),
        *(lambda y, z, t=t: losses.binary_crossentropy(y, z / t, True) for t in (0.05, 10)),
        losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.2),
        lambda y, z: 9 * y * ops.softplus(-z) + (1 - y) * ops.softplus(z),
        lambda y, z: -y * ops.log(ops.sigmoid(z)) - (1 - y) * ops.log(1 - ops.sigmoid(z)),
        lambda y, z: dice(y, ops.sigmoid(z)),
    ],
    "softmax": [
        losses.categorical_crossentropy,
        losses.sparse_categorical_crossentropy,
        losses.kl_divergence,
        lambda y, p: -ops.sum(y * ops.log(p), axis=-1),
    ],
    "sigmoid": [losses.binary_crossentropy, losses.BinaryFocalCrossentropy()],
    "values": [
        binary_crossentropy,
        *map(losses.get, ["mae", "mape", "msle", "huber", "log_cosh", "poisson"]),
        lambda y, z: ops.var(y - z, axis=-1),
        lambda y, z: ops.maximum(0.9 * (y - z), 0.1 * (z - y)),
    ],
    None: [
        lambda y, z: ops.reshape(z, (32, 7)),
        losses.hinge,
        losses.squared_hinge,
    ],
}
WITHOUT_CLASSES = [
    gaussian,
    lambda y, z: z[..., 1] + ops.abs(y[..., 0] - z[..., 0]) * ops.exp(-z[..., 1]),
    concordance,
    contrastive,
    losses.cosine_similarity,
    lambda y, z: ops.exp(z) - y * z,
    lambda y, z: ops.square((y - 0.5) * 4 - z),
    lambda y, z: (1 - 2 * y) * z,
]


@pytest.mark.parametrize("shape", [(None, 3), (None, None, 2)])
@pytest.mark.parametrize("kind", LOSSES)
def test_each_loss_shows_what_it_takes(kind, shape):
    found = [loss_probes.kind_of(loss, shape) for loss in LOSSES[kind]]
    assert found == [(kind, -1)] * len(found)


@pytest.mark.parametrize("loss", WITHOUT_CLASSES)
def test_other_losses_get_the_plain_mean(loss):
    def constant(value):
        model = sequential((4,), layers.Dense(2))
        model.set_weights([np.zeros((4, 2)), np.array([value, 0])])
        model.compile("sgd", loss)
        return model

    ensemble = ks.SnapshotEnsemble([constant(200), constant(300), constant(400)])
    assert_close(ensemble.predict(X[:1], verbose=0), np.array([[300, 0]]), atol=1e-3)


@pytest.mark.parametrize("from_logits", [False, True])
def test_the_class_axis_and_a_size_that_the_loss_insists_on(from_logits):
    loss = losses.CategoricalCrossentropy(from_logits, axis=1)
    kind = "softmax_logits" if from_logits else "softmax"
    assert loss_probes.kind_of(loss, (None, 3, 4, 4)) == (kind, 1)
    if from_logits:
        class_weights = np.ones(12_000, "float32")
        weighted = loss_probes.kind_of(
            lambda y, z: plain_function(y * class_weights, z), (None, 12_000)
        )
        assert weighted == (kind, -1)


def test_a_ranking_across_the_batch_is_no_sigmoid():
    def pairwise(y, z):
        return ops.relu(y - ops.transpose(y)) * ops.softplus(ops.transpose(z) - z)

    assert loss_probes.kind_of(pairwise, (None, 1)) == ("values", -1)


@pytest.mark.parametrize("units", [1, 3])
def test_a_sigmoid_loss_of_ones_own_gives_the_mean_probability(run, units):
    train(classifier(None, units), run, X, ONE_HOT[:, :units], Focal())
    ensemble = load(run)
    members = expit(ensemble.predict_members(X, verbose=0))
    assert_close(expit(ensemble.predict(X, verbose=0)), members.mean(axis=0))


def test_logits_under_a_plain_function_are_scored_as_classes(run):
    train(classifier(None), run, X, ONE_HOT, plain_function)
    ensemble = load(run)
    expected = -np.log(
        softmax(ensemble.predict_members(X, verbose=0), -1).mean(axis=0)[range(24), Y]
    )
    found = ks.report(ensemble, X, ONE_HOT).to_dict()["ensemble"]["log_loss"]
    assert found == pytest.approx(expected.mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        ("mse", "values"),
        ("mae", "values"),
        (dice, "sigmoid"),
        ("dice", "sigmoid"),
        ("bce", "sigmoid"),
    ],
)
def test_a_sigmoid_trained_as_a_number_is_a_real_value(run, loss, kind):
    train(classifier("sigmoid", 1), run, X, expit(X[:, :1]), loss)
    assert manifest(run)["signature"]["outputs"][0]["kind"] == kind


def test_an_activation_is_not_known_by_its_name():
    def sigmoid(x):
        return 5 * ops.sigmoid(x)

    ensemble = ks.SnapshotEnsemble([classifier(sigmoid, 1) for _ in range(2)])
    assert "squared_error" in ks.report(ensemble, X, X[:, :1]).to_dict()["ensemble"]


@registered
class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, ops.sigmoid(y_pred), sample_weight, training)


def test_a_compute_loss_of_the_models_own_decides(run):
    train(OwnLoss([keras.Input((4,)), layers.Dense(3)]), run, X, ONE_HOT, "binary_crossentropy")
    assert manifest(run)["signature"]["outputs"][0]["kind"] == "sigmoid_logits"


@pytest.mark.parametrize("name", ["a.h5", "a.keras", "folder"])
@pytest.mark.parametrize(
    "loss", [losses.CategoricalCrossentropy(True), plain_function], ids=["class", "function"]
)
def test_whole_model_files_keep_their_loss_and_metrics(tmp_path, name, loss):
    model = classifier(None)
    model.compile("sgd", loss, metrics=["accuracy", keras.metrics.MeanSquaredError()])
    model.save(tmp_path / name, zipped=name != "folder")
    ensemble = ks.SnapshotEnsemble.from_files([tmp_path / name])
    assert_close(np.exp(ensemble.predict(X, verbose=0)), softmax(model.predict(X, verbose=0), -1))
    found, expected = (one.evaluate(X, ONE_HOT, verbose=0) for one in (ensemble, model))
    assert (len(found), found[:2]) == (3, pytest.approx(expected[:2], rel=1e-5))


def test_labels_of_0_and_1_are_not_scored_against_an_output_of_unknown_kind(tmp_path):
    model = classifier(None)
    model.compile("sgd", with_z_loss)
    model.save(tmp_path / "a.h5")
    for function in ks.report, ks.select_members:
        with pytest.raises(ValueError, match="whether it gives logits or real values"):
            function(ks.SnapshotEnsemble.from_files([tmp_path / "a.h5"]), X, ONE_HOT)
    ensemble = ks.SnapshotEnsemble.from_files(
        [tmp_path / "a.h5"], custom_objects={"with_z_loss": with_z_loss}
    )
    assert "log_loss" in ks.report(ensemble, X, ONE_HOT).to_dict()["ensemble"]


@pytest.mark.parametrize(
    ("loss", "guess", "squash"),
    [(Focal(), "softmax_logits", expit), (plain_function, "values", lambda z: softmax(z, -1))],
)
def test_a_kind_that_the_first_release_guessed_wrong_is_mended(run, loss, guess, squash):
    train(classifier(None), run, X, ONE_HOT, loss)
    old = {key: value for key, value in manifest(run).items() if key != "dtype_policy"}
    old["signature"]["outputs"][0]["kind"] = guess
    (run / "manifest.json").write_text(json.dumps(old))
    members = squash(load(run).predict_members(X, verbose=0))
    assert_close(squash(load(run).predict(X, verbose=0)), members.mean(axis=0))


def test_a_stated_kind_keeps_the_class_axis_of_the_loss():
    members = [sequential((4,), layers.Dense(6), layers.Reshape((3, 2))) for _ in range(2)]
    members[-1].compile(loss=losses.CategoricalCrossentropy(from_logits=True, axis=1))
    found = ks.SnapshotEnsemble(members, output_kinds="softmax_logits").predict(X, verbose=0)
    assert_close(np.exp(found).sum(axis=1), np.ones((24, 2)))
