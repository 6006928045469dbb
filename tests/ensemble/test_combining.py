"""Each kind of output is combined in its own way."""

import functools

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import expit, log_expit, logsumexp, softmax

import keras_snapshot as ks
from tests.ensemble.zoo import SPARSE, Subclassed, X, Y, sequential, two_ways
from tests.helpers import assert_close, classifier, manifest, predictions, train

losses = keras.losses
FROM_LOGITS = losses.SparseCategoricalCrossentropy(from_logits=True)
BINARY_FROM_LOGITS = losses.BinaryCrossentropy(from_logits=True)
over_classes = functools.partial(softmax, axis=-1)


def constant(values, activation=None):
    """A model that gives `values` for every row."""
    model = sequential((4,), layers.Dense(len(values), activation))
    model.set_weights([np.zeros((4, len(values))), np.array(values)])
    return model


def assert_mean_of(squash, ensemble, x=X):
    members = ensemble.predict_members(x, verbose=0)
    assert_close(squash(ensemble.predict(x, verbose=0)), squash(members).mean(axis=0))


@pytest.mark.parametrize(
    ("build", "y", "loss", "options", "kind", "squash"),
    [
        (lambda: classifier(None), Y, FROM_LOGITS, {}, "softmax_logits", over_classes),
        (lambda: Subclassed(None), Y, FROM_LOGITS, {}, "softmax_logits", over_classes),
        (lambda: classifier(None), X[:, :3] > 0, BINARY_FROM_LOGITS, {}, "sigmoid_logits", expit),
        (lambda: classifier("log_softmax"), X[:, :3], "mse", {}, "softmax_logits", over_classes),
        (
            lambda: classifier(None),
            Y,
            lambda y, logits: FROM_LOGITS(y, logits),
            {"output_kinds": "softmax_logits"},
            "softmax_logits",
            over_classes,
        ),
    ],
)
def test_logits_give_the_mean_probability(run, build, y, loss, options, kind, squash):
    model = build()
    members = predictions(model, train(model, run, X, y.astype("float32"), loss, **options), X)
    assert manifest(run)["signature"]["outputs"][0]["kind"] == kind
    found = ks.SnapshotEnsemble.from_directory(run).predict(X, verbose=0)
    assert_close(squash(found), squash(members).mean(axis=0))


def test_each_output_has_its_own_kind():
    members = [two_ways(as_dicts=True) for _ in range(2)]
    members[-1].compile(loss={"which": SPARSE, "how_much": BINARY_FROM_LOGITS})
    each = ks.SnapshotEnsemble(members).predict_members({"left": X, "Right": X}, verbose=0)
    for kinds, squash in [(None, expit), ({"how_much": "values"}, np.asarray)]:
        found = ks.SnapshotEnsemble(members, output_kinds=kinds)({"left": X, "Right": X})
        assert_close(found["which"], each["which"].mean(axis=0))
        amount = keras.ops.convert_to_numpy(found["how_much"])
        assert_close(squash(amount), squash(each["how_much"]).mean(axis=0))


@pytest.mark.parametrize(
    "build",
    [
        classifier,
        Subclassed,
        lambda: sequential((4,), classifier()),
        lambda: sequential((4,), layers.Dense(3), layers.Softmax(), layers.Activation("linear")),
    ],
)
def test_the_final_activation_overrules_the_loss(build):
    members = [build(), build()]
    for member in members:
        member(X)
        member.compile(loss=FROM_LOGITS)
    assert_mean_of(np.asarray, ks.SnapshotEnsemble(members))


def test_compiling_tells_the_kind_of_uncompiled_members(tmp_path):
    ensemble = ks.SnapshotEnsemble([classifier(None), classifier(None)])
    assert_mean_of(np.asarray, ensemble)
    ensemble.compile(loss=FROM_LOGITS)
    ensemble.save(tmp_path / "ensemble.keras")
    assert_mean_of(over_classes, ensemble)
    assert_mean_of(
        over_classes, keras.saving.load_model(tmp_path / "ensemble.keras", compile=False)
    )


def test_the_classes_are_on_the_axis_that_the_loss_names():
    members = [sequential((4,), layers.Dense(6), layers.Reshape((3, 2))) for _ in range(2)]
    members[-1].compile(loss=losses.CategoricalCrossentropy(from_logits=True, axis=1))
    assert_mean_of(functools.partial(softmax, axis=-2), ks.SnapshotEnsemble(members))


def test_extreme_logits_stay_finite_and_exact():
    rows = np.array([[500.0, -500.0], [300.0, -900.0]])
    members = [constant(row) for row in rows]
    as_softmax = ks.SnapshotEnsemble(members, output_kinds="softmax_logits")(X[:1])
    assert_close(as_softmax, [[0, -1000 - np.log(2)]] * np.ones((1, 2)))
    as_sigmoid = ks.SnapshotEnsemble(members, output_kinds="sigmoid_logits")(X[:1])
    expected = logsumexp(log_expit(rows), axis=0) - logsumexp(log_expit(-rows), axis=0)
    assert_close(as_sigmoid, expected[None])


@pytest.mark.parametrize("kind", ["softmax_logits", "sigmoid_logits"])
def test_a_class_that_every_member_rules_out_stays_ruled_out(kind):
    members = [constant([1.0, 2.0, -np.inf]), constant([2.0, 1.0, -np.inf])]
    found = ks.SnapshotEnsemble(members, output_kinds=kind).predict(X[:1], verbose=0)[0]
    assert found[2] == -np.inf
    assert found[0] == pytest.approx(found[1])


@pytest.mark.parametrize(
    ("values", "activation", "loss"),
    [([0.0, 120.0], "softmax", SPARSE), ([120.0], "sigmoid", "binary_crossentropy")],
)
def test_a_confident_mistake_costs_what_it_costs_the_model(values, activation, loss):
    members = [constant(values, activation) for _ in range(2)]
    members[-1].compile(loss=loss)
    expected = members[-1].evaluate(X, Y * 0, verbose=0)
    found = ks.SnapshotEnsemble(members).evaluate(X, Y * 0, verbose=0)
    assert found == pytest.approx(expected, rel=1e-5)


def test_labels_are_put_to_a_vote():
    def labeller(label):
        model = constant(np.eye(10)[label])
        return keras.Model(model.inputs[0], keras.ops.argmax(model.outputs[0], axis=-1))

    members = [labeller(label) for label in (9, 9, 0, 3)]
    for weights, winner in [(None, 9), ([1, 1, 3, 1], 0), ([1, 0, 1, 1], 3)]:
        found = ks.SnapshotEnsemble(members, member_weights=weights).predict(X[:2], verbose=0)
        assert found.tolist() == [winner, winner]


def test_half_precision_members_are_summed_in_full_precision():
    keras.config.set_dtype_policy("mixed_bfloat16")
    found = ks.SnapshotEnsemble([constant([1.0])] * 300)(X[:1])
    assert keras.backend.standardize_dtype(found.dtype) == "bfloat16"
    assert keras.ops.convert_to_numpy(found)[0, 0] == 1
