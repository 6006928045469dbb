"""A user's metric or loss gives what scikit-learn does, in the report and in selection."""

import functools

import keras
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import keras_snapshot as ks
from tests.ensemble.zoo import SPARSE, X, Y, two_ways
from tests.replay import noisy_probabilities, replay, sample_weights

LEVELS = np.array([0.1, 0.5, 0.9], "float32")


def figures(*args, **options):
    return ks.report(*args, **options).to_dict()


def pinball(y_true, y_pred):
    errors = keras.ops.reshape(y_true, (-1, 1)) - y_pred
    return keras.ops.mean(keras.ops.maximum(errors * LEVELS, errors * (LEVELS - 1)))


def sklearn_pinball(y, p):
    return np.mean(
        [
            metrics.mean_pinball_loss(y, q, alpha=a)
            for q, a in zip(p.T, LEVELS.tolist(), strict=True)
        ]
    )


@pytest.mark.parametrize("kind", ["sigmoid", "sigmoid_logits"])
@pytest.mark.parametrize("units", [1, 3])
def test_auc_and_f1_of_sigmoids(kind, units):
    members, y = noisy_probabilities((150, units), 2, scale=0.3)
    yes, y, weights, is_logits = members[..., 1], y.squeeze(), sample_weights(), "logits" in kind
    ensemble, x = replay(special.logit(yes) if is_logits else yes, kind)
    auc = keras.metrics.AUC(2000, multi_label=units > 1, from_logits=units > 1, name="auc")
    f1 = keras.metrics.F1Score("macro", 0.5, name="f1")
    found = figures(ensemble, x, y, sample_weight=weights, metrics=[auc, metrics.roc_auc_score, f1])
    for row, p in (found["members"][0], yes[0]), (found["ensemble"], yes.mean(axis=0)):
        expected = metrics.roc_auc_score(y, p.squeeze(), sample_weight=weights)
        assert row["roc_auc_score"] == pytest.approx(expected)
        assert row["auc"] == pytest.approx(expected, abs=1e-3)
        how = {"average": "macro" if units > 1 else "binary", "sample_weight": weights}
        assert row["f1"] == pytest.approx(metrics.f1_score(y, p > 0.5, **how), 1e-5)
    assert not any(one.numpy().any() for one in auc.variables)


@pytest.mark.parametrize("column", [False, True])
def test_a_metric_that_needs_one_hot_labels_gets_them(column):
    members, y = noisy_probabilities(scale=1)
    more = [
        keras.metrics.F1Score("macro"),
        "accuracy",
        keras.metrics.Precision(top_k=1, name="top"),
        keras.metrics.CategoricalAccuracy("dense"),
        keras.metrics.SparseCategoricalAccuracy("sparse"),
    ]
    found = figures(*replay(members), y[:, None] if column else y, metrics=more)["last"][1]
    answers = members[1:].mean(axis=0).argmax(axis=1)
    assert found["f1_score"] == pytest.approx(metrics.f1_score(y, answers, average="macro"), 1e-5)
    for name in "accuracy", "top", "dense", "sparse":
        assert found[name] == pytest.approx(np.mean(answers == y))


def test_a_function_gets_labels_in_the_outputs_shape_and_a_metric_may_give_a_dict():
    class Both(keras.metrics.MeanAbsoluteError):
        def result(self):
            return {"plain": super().result(), "twice": 2 * super().result()}

    values, y = np.random.default_rng(0).normal(size=(2, 50, 1)), np.linspace(0, 1, 50)
    ensemble, x = replay(values, "values")
    ensemble.compile(metrics=[Both()])
    found = figures(ensemble, x, y, metrics=[lambda y, p: abs(y - p).mean()])["ensemble"]
    expected = metrics.mean_absolute_error(y, values.mean(axis=0))
    assert (found["<lambda>"], found["twice"] / 2) == pytest.approx([expected] * 2, 1e-5)


@pytest.mark.parametrize("reduction", ["sum", None])
def test_a_loss_counts_by_its_mean_unless_it_is_not_finite(reduction):
    values, y = np.random.default_rng(0).uniform(1, 2, (2, 70, 1)), np.arange(70.0) % 5
    ensemble, x = replay(values, "values")
    ensemble.compile(loss=keras.losses.Poisson(reduction))
    mean = values.mean(axis=0)[:, 0]
    expected = np.mean(mean - y * np.log(mean))
    assert figures(ensemble, x, y)["ensemble"]["loss"] == pytest.approx(expected, 1e-5)
    for function in ks.select_members, ks.report:
        with pytest.warns(UserWarning, match="judged by squared error"):
            function(ensemble, -x, y)


class Eager(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(metrics.accuracy_score(*answers(y_true, y_pred)))


class Listing(keras.Metric):
    def reset_state(self):
        self.seen = []

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.seen.append(np.equal(*answers(y_true, y_pred)))

    def result(self):
        return np.concatenate(self.seen).mean()


class Cached(Listing):
    """It has a variable, but more state besides."""

    def __init__(self, name):
        super().__init__(name=name)
        self.share = self.add_weight(initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_true, y_pred)
        self.share.assign(super().result())

    def result(self):
        return self.share


def answers(y_true, y_pred):
    return keras.ops.convert_to_numpy(y_true), keras.ops.convert_to_numpy(y_pred).argmax(axis=-1)


@pytest.mark.parametrize("kind", [Eager, Listing, Cached])
def test_a_metric_may_need_numpy_and_keep_its_state_in_python(kind):
    members, y = noisy_probabilities(scale=1)
    found = figures(*replay(members), y, metrics=[kind(name="own")])
    expected = (members.argmax(axis=-1) == y).mean(axis=-1)
    assert [row["own"] for row in found["members"]] == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64")  # By Keras's IoU, on JAX.
@pytest.mark.parametrize("kind", ["softmax", "sigmoid_logits"])
def test_a_metric_of_decisions_gets_the_likeliest_class(kind):
    members, y = noisy_probabilities(classes=2, scale=1)
    values = members if kind == "softmax" else special.logit(members[..., 1:])
    more = [keras.metrics.MeanIoU(2, "iou"), keras.metrics.Accuracy("hits"), "f1_score"]
    found = figures(*replay(values, kind), y, metrics=more)["ensemble"]
    decided, how = members.mean(axis=0).argmax(axis=-1), "macro" if kind == "softmax" else "binary"
    assert [found["iou"], found["hits"], found["f1_score"]] == pytest.approx(
        [
            metrics.jaccard_score(y, decided, average="macro"),
            metrics.accuracy_score(y, decided),
            metrics.f1_score(y, decided, average=how),
        ],
        1e-5,
    )


def test_metrics_of_masked_tokens_take_a_weight_for_each_sequence():
    generator = np.random.default_rng(0)
    x, y = generator.integers(0, 9, (40, 6)), generator.integers(0, 3, (40, 6))
    table, weights = keras.layers.Embedding(9, 3, mask_zero=True), sample_weights(40)
    model = keras.Sequential(
        [keras.Input((6,), dtype="int32"), table, keras.layers.Dense(3, "softmax")]
    )
    model.compile(loss=SPARSE, weighted_metrics=["accuracy"])
    more = {"sample_weight": weights, "metrics": [keras.metrics.F1Score("macro")]}
    found = figures(ks.SnapshotEnsemble([model]), x, y, **more)["ensemble"]
    pair = y.ravel(), model.predict(x, verbose=0).argmax(axis=-1).ravel()
    how = {"sample_weight": (weights[:, None] * (x > 0)).ravel()}
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(*pair, **how), 1e-5)
    assert found["f1_score"] == pytest.approx(metrics.f1_score(*pair, average="macro", **how), 1e-5)


def test_data_that_is_not_batched_is_named():
    members, y = noisy_probabilities()
    ensemble, x = replay(members)
    with pytest.raises(ValueError, match="sample by sample"):
        ks.report(ensemble, (pair for pair in zip(x, map(np.asarray, y), strict=True)))


def test_compiled_metrics_are_those_of_evaluate_for_the_chosen_output():
    ensemble = ks.SnapshotEnsemble([two_ways(False), two_ways(False)])
    rmse = keras.metrics.RootMeanSquaredError(name="rmse")
    ensemble.compile(
        loss=[SPARSE, "mse"], metrics=[["accuracy"], [rmse]], weighted_metrics=[[], ["mae"]]
    )
    data = {"x": [X, -X], "y": [Y, X[:, :1]], "sample_weight": [sample_weights(24)] * 2}
    logs = ensemble.evaluate(**data, verbose=0, return_dict=True)
    assert figures(ensemble, **data, output=0)["ensemble"]["accuracy"] == logs["label_accuracy"]
    found = figures(ensemble, **data, output="amount", batch_size=5)["ensemble"]
    assert (found["rmse"], found["mae"]) == pytest.approx((logs["amount_rmse"], logs["amount_mae"]))
    selected = ks.select_members(ensemble, **data, output=1, metric="val_amount_rmse")
    assert figures(selected, **data, output=1)["ensemble"]["rmse"] <= found["rmse"] + 1e-6


def test_compiled_metrics_that_refuse_the_labels_are_left_out():
    members, y = noisy_probabilities()
    ensemble, x = replay(members)
    ensemble.compile(metrics=[keras.metrics.F1Score()])
    with pytest.warns(UserWarning, match="leaves out the compiled metrics"):
        assert "f1_score" not in figures(ensemble, x, y)["ensemble"]


def test_selection_follows_the_metric_and_finds_its_direction():
    generator = np.random.default_rng(0)
    y = generator.integers(0, 2, 150)
    # The first ranks perfectly, but is all but undecided, and on the wrong side of 0.5.
    ranker = 0.9 + 0.01 * y
    decider = special.expit(4 * y - 2 + 2 * generator.normal(size=150))
    ensemble, x = replay(np.array([ranker, decider])[..., None], "sigmoid")
    assert ks.select_members(ensemble, x, y).member_weights[-1] > 0.8
    for metric in keras.metrics.AUC(), "AUC", metrics.roc_auc_score:
        (kept,) = ks.select_members(ensemble, x, y, metric=metric).members
        assert kept is ensemble.members[0]
    (kept,) = ks.select_members(ensemble, x, y, metric=metrics.roc_auc_score, mode="min").members
    assert kept is ensemble.members[1]

    def f1(y_true, y_pred):
        return metrics.f1_score(y_true, y_pred > 0.5)

    calibrated = ks.calibrate(ensemble, x, y)
    found = f1(y, ks.select_members(calibrated, x, y, metric=f1).predict(x, verbose=0))
    assert found >= max(f1(y, p) for p in (ranker, decider, (ranker + decider) / 2))


@pytest.mark.parametrize("is_tiled", [False, True])
def test_quantiles_are_scored_by_their_own_loss(is_tiled):
    y = np.random.default_rng(0).normal(size=400).astype("float32")
    # Squared error would prefer the second, which gives the mean for every quantile.
    values = np.array([special.ndtri(LEVELS), np.zeros(3)])[:, None].repeat(400, axis=1)
    ensemble, x = replay(values, None)
    ensemble.compile(loss=(lambda y, p: pinball(y[:, 0], p)) if is_tiled else pinball)
    labels = y[:, None].repeat(3, axis=1) if is_tiled else y
    found = figures(ensemble, x, labels)
    expected = [sklearn_pinball(y, one) for one in (*values, values.mean(axis=0))]
    assert [row["loss"] for row in (*found["members"], found["ensemble"])] == pytest.approx(
        expected, 1e-5
    )
    assert ("squared_error" in found["ensemble"]) == is_tiled
    assert found["verdict"].startswith("The ensemble is worse than its best member, Member 0: loss")
    selected = ks.select_members(ensemble, x, labels)
    assert sklearn_pinball(y, selected.predict(x, verbose=0)) <= expected[0] + 1e-6


def test_an_own_loss_leaves_out_masked_steps():
    generator = np.random.default_rng(0)
    x = generator.integers(1, 9, (64, 6)) * (np.arange(6) < np.linspace(1, 6, 64)[:, None])
    y = generator.normal(size=(64, 6, 1)).astype("float32")
    table = keras.layers.Embedding(9, 1, mask_zero=True)
    ensemble = ks.SnapshotEnsemble([keras.Sequential([keras.Input((6,), dtype="int32"), table])])
    ensemble.compile(loss=lambda y, p: keras.ops.relu(y - p)[..., 0])
    expected = (y - table.get_weights()[0][x])[x > 0].clip(0).mean()
    assert figures(ensemble, x, y)["ensemble"]["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": keras.metrics.AUC}, r"such as keras.metrics.AUC\(\)"),
        ({"metric": "no_such"}, "no_such"),
        ({"metric": lambda y, p: 1.0}, 'mode="min" or mode="max"'),
        ({"metric": lambda y, p: np.nan, "mode": "min"}, "not finite"),
        ({"metric": lambda y, p: p.mean(), "sample_weight": np.ones(150)}, "would ignore"),
        ({"metric": functools.partial(metrics.log_loss), "mode": "best"}, "`mode` must be"),
        ({"metric": "error", "mode": "max"}, "Lower is better"),
    ],
)
def test_bad_input_is_named(options, message):
    members, y = noisy_probabilities()
    with pytest.raises(ValueError, match=message):
        ks.select_members(*replay(members), y, **options)
