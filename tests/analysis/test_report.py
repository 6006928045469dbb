"""The report's figures are those of scikit-learn and SciPy."""

import json
import tracemalloc
from xml.etree import ElementTree

import keras
import numpy as np
import pytest
from scipy import spatial, special, stats
from sklearn import calibration, metrics

import keras_snapshot as ks
from tests.ensemble.zoo import SPARSE, Subclassed, X, Y, every_case, sequential, two_ways
from tests.helpers import python, train
from tests.replay import noisy_logits, noisy_probabilities, replay, sample_weights

MEMBERS, LABELS = noisy_probabilities(scale=1)


def figures(*args, **options):
    return ks.report(*args, **options).to_dict()


def assert_same(actual, expected):
    keras.tree.assert_same_paths(actual, expected)
    found, wanted = (
        [leaf for leaf in keras.tree.flatten(nest) if not isinstance(leaf, str)]
        for nest in (actual, expected)
    )
    assert found == pytest.approx(wanted, rel=1e-4, abs=1e-6)


def sklearn_scores(y, p, weights=None):
    """Whole weights count as repeats, since `calibration_curve` takes none."""
    repeats = 1 if weights is None else weights.astype(int)
    right, confidence = np.repeat(p.argmax(-1) == y, repeats), np.repeat(p.max(-1), repeats)
    accuracy, mean = calibration.calibration_curve(right, confidence, n_bins=15, strategy="uniform")
    counts = np.histogram(confidence, np.linspace(0, 1, 16))[0]
    return {
        "error": metrics.zero_one_loss(y, p.argmax(-1), sample_weight=weights),
        "log_loss": metrics.log_loss(y, p, sample_weight=weights),
        "brier": metrics.brier_score_loss(y, p, sample_weight=weights),
        "calibration_error": np.average(abs(accuracy - mean), weights=counts[counts > 0]),
    }


@pytest.mark.parametrize("weights", [None, sample_weights()])
def test_class_scores_are_scikit_learns(weights):
    ensemble, x = replay(MEMBERS, member_weights=[0, 1, 3])
    ensemble = ks.calibrate(ensemble, x, LABELS)
    found = figures(ensemble, x, LABELS, sample_weight=weights)
    assert_same(found["members"], [sklearn_scores(LABELS, p, weights) for p in MEMBERS])
    means = [MEMBERS[-m:].mean(axis=0) for m in (1, 2, 3)]
    assert_same(found["last"], [sklearn_scores(LABELS, p, weights) for p in means])
    assert_same(found["ensemble"], sklearn_scores(LABELS, ensemble.predict(x, verbose=0), weights))
    each = None if weights is None else np.repeat(weights, 4)
    covariance = np.cov(MEMBERS.reshape(3, -1), aweights=each)
    deviations = np.sqrt(np.diag(covariance))
    assert_same(found["correlation"], (covariance / np.outer(deviations, deviations)).tolist())
    classes = MEMBERS.argmax(-1)
    assert_same(
        found["disagreement"],
        spatial.distance.cdist(classes, classes, "hamming", w=weights).tolist(),
    )


@pytest.mark.parametrize("shape", [(150,), (30, 4, 5)])
def test_the_gain_has_the_interval_of_a_paired_t_test_over_samples(shape):
    members, y = noisy_probabilities(shape, scale=1)
    found = figures(*replay(members), y)["gain"]
    for name, score in {
        "error": lambda p: p.argmax(-1) != y,
        "log_loss": lambda p: -np.log(np.take_along_axis(p, y[..., None], -1)),
    }.items():
        *own, ours = (score(p).reshape(len(y), -1).mean(1) for p in [*members, members.mean(0)])
        best = 2 - int(np.argmin(np.mean(own, axis=1)[::-1]))  # The newest of equals.
        low, high = stats.ttest_rel(own[best], ours).confidence_interval()
        expected = {"best_member": best, "value": (low + high) / 2, "low": low, "high": high}
        assert_same(found[name], expected)


def test_the_weighted_interval_is_near_a_bootstraps():
    weights = sample_weights()
    gain = figures(*replay(MEMBERS), LABELS, sample_weight=weights * 100)["gain"]["brier"]
    best, ours = (
        ((p - np.eye(4)[LABELS]) ** 2).sum(-1)
        for p in (MEMBERS[gain["best_member"]], MEMBERS.mean(0))
    )
    deviation = stats.bootstrap(
        (best - ours, weights),
        lambda d, w, axis: np.average(d, axis, w),
        paired=True,
        rng=np.random.default_rng(0),
    ).standard_error
    assert gain["high"] - gain["value"] == pytest.approx(1.98 * deviation, 0.05)


def test_regression_scores_are_scikit_learns():
    values = noisy_logits()[0] + np.float32(1000)
    y, weights = values.mean(axis=0) + MEMBERS[0], sample_weights()
    found = figures(*replay(values, "values"), y, sample_weight=weights)
    for row, p in zip(found["members"], values, strict=True):
        expected = {
            "squared_error": metrics.mean_squared_error(y, p, sample_weight=weights),
            "absolute_error": metrics.mean_absolute_error(y, p, sample_weight=weights),
        }
        assert_same(row, expected)
    found, flat = figures(*replay(values, "values"), y), values.reshape(3, -1)
    assert_same(found["correlation"], np.corrcoef(flat - y.ravel()).tolist())
    assert_same(found["disagreement"], (spatial.distance.cdist(flat, flat) / 600**0.5).tolist())


@pytest.mark.parametrize("kind", ["sigmoid", "sigmoid_logits"])
@pytest.mark.parametrize("units", [1, 3])
def test_each_sigmoid_is_two_classes(kind, units):
    members, y = noisy_probabilities((150, units), 2, scale=0.5)
    yes = members[..., 1]
    ensemble, x = replay(special.logit(yes) if "logits" in kind else yes, kind)
    found = figures(ensemble, x, y.squeeze().astype(bool))
    assert_same(found["ensemble"], sklearn_scores(y.ravel(), members.mean(0).reshape(-1, 2)))
    assert_same(found["correlation"], np.corrcoef(yes.reshape(3, -1)).tolist())
    assert_same(figures(ensemble, x, np.eye(2)[y.squeeze()]), found)


def test_the_form_of_the_labels_and_of_the_batches_changes_nothing():
    ensemble, x = replay(MEMBERS)
    expected = figures(ensemble, x, LABELS)
    for y in (LABELS[:, None], LABELS.astype(float), LABELS.tolist(), np.eye(4, dtype=int)[LABELS]):
        assert_same(figures(ensemble, x, y), expected)
    order = np.random.default_rng(0).permutation(150).reshape(3, 50)
    assert_same(figures(ensemble, ((x[rows], {"label": LABELS[rows]}) for rows in order)), expected)
    assert_same(figures(*replay(np.log(MEMBERS) + 3, "softmax_logits"), LABELS), expected)


def test_soft_labels_give_the_cross_entropy():
    soft = np.eye(4)[LABELS] * 0.8 + 0.05
    found = figures(*replay(MEMBERS), soft)["members"][0]["log_loss"]
    assert found == pytest.approx(-special.xlogy(soft, MEMBERS[0]).sum(-1).mean())


def test_pixels_are_left_out_by_weight_by_an_empty_row_or_by_the_loss():
    members, y = noisy_probabilities((6, 5, 7), scale=1)
    kept = np.random.default_rng(0).random(y.shape) < 0.7
    expected = sklearn_scores(y[kept], members.mean(0)[kept])
    ensemble, x = replay(members)
    void = np.where(kept, y, 255)
    assert_same(figures(ensemble, x, void, sample_weight=kept[..., None])["ensemble"], expected)
    assert_same(figures(ensemble, x, np.eye(4)[y] * kept[..., None])["ensemble"], expected)
    ensemble.compile(loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=255))
    assert_same(figures(ensemble, x, void[..., None])["ensemble"], expected)


def test_classes_may_come_before_the_spatial_axes():
    logits, y = noisy_logits((6, 4, 4), scale=1)
    ensemble, x = replay(np.moveaxis(logits, -1, 2), None)
    first = ks.SnapshotEnsemble(
        [keras.Model(m.input, keras.layers.Softmax(axis=1)(m.output)) for m in ensemble.members]
    )
    first = ks.calibrate(first, x, y)
    p = np.moveaxis(first.predict(x, verbose=0), 1, -1).reshape(-1, 4)
    for labels in (y, y[:, None], np.moveaxis(np.eye(4)[y], -1, 1)):
        assert_same(figures(first, x, labels)["ensemble"], sklearn_scores(y.ravel(), p))


@every_case
def test_every_style_of_model_is_scored_as_evaluate_does(case, run):
    train(case.build(), run, case.x, case.y, case.loss)
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    losses = ensemble.evaluate(case.x, case.y, verbose=0, return_dict=True)
    ensemble(case.x)
    penalty = sum(float(keras.ops.convert_to_numpy(loss)) for loss in ensemble.losses)
    names = list(case.loss) if isinstance(case.loss, dict) else [None]
    rows = [figures(ensemble, case.x, case.y, output=name)["ensemble"] for name in names]
    total = sum(row.get("log_loss", row.get("squared_error")) for row in rows)
    assert total + penalty == pytest.approx(losses["loss"], 1e-3)


def test_subclassed_members_in_memory_are_scored_through_their_views():
    members = [Subclassed(), Subclassed()]
    outputs = [member.predict(x, verbose=0) for member, x in zip(members, (X * 2, X), strict=True)]
    ensemble = ks.SnapshotEnsemble(members, views=[keras.layers.Rescaling(2.0), None])
    assert_same(figures(ensemble, X, Y)["members"], [sklearn_scores(Y, p) for p in outputs])


def test_memory_does_not_grow_with_the_data():
    members, y = noisy_probabilities((4, 32, 32))
    ensemble, x = replay(members)

    def peak(batches):
        tracemalloc.start()
        ks.report(ensemble, ((x, y) for _ in range(batches)), verbose=0)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1)
    assert peak(50) < peak(5) + 5 * members.nbytes


def test_it_prints_shows_as_html_and_is_json():
    model = sequential((4,), keras.layers.Dense(3, "softmax"))
    named = keras.Model(model.inputs[0], {"<b>&": model.outputs[0]})
    result = ks.report(ks.SnapshotEnsemble([named, named]), X[:1], Y[:1])
    error = f"{json.loads(json.dumps(result.to_dict(), allow_nan=False))['ensemble']['error']:.2%}"
    page = ElementTree.fromstring(result._repr_html_())
    assert "'<b>&'" in page.find("table/caption").text
    rows = [[cell.text for cell in row] for row in page.findall("table[1]/tbody/tr")]
    assert [row[:2] for row in rows] == [
        [title, error] for title in ("Member 0", "Member 1", "Last 2", "Ensemble")
    ]
    assert rows[-1] in [line.split() for line in str(result).splitlines()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": None}, "needs labels"),
        ({"y": LABELS + 1}, "from 0 to 3. Received: 4"),
        ({"y": LABELS / 2}, "whole numbers"),
        ({"y": np.where(LABELS, LABELS, np.nan)}, "Received: nan"),
        ({"y": np.eye(5)[LABELS]}, r"shape \(samples, 5\) do not fit"),
        ({"y": np.ones((150, 4))}, "sum is 1"),
        ({"y": {"a": LABELS, "b": LABELS}}, "no entry for the output 'label'"),
        ({"sample_weight": -np.ones(150)}, "zero or more"),
        ({"sample_weight": np.zeros(150)}, "No sample counts"),
        ({"sample_weight": np.ones((150, 2))}, "Sample weights must be numbers of shape"),
        ({"x": np.ones((150, 3, 4))}, 'output_kinds="softmax_logits"'),
        ({"x": np.full((150, 3, 4), np.nan)}, "member 0 is not finite"),
        ({"output": "other"}, r"one of \['label'\]"),
        ({"ensemble": "run"}, "takes a SnapshotEnsemble"),
    ],
)
def test_bad_input_is_named(change, message):
    ensemble, x = replay(MEMBERS)
    with pytest.raises(ValueError, match=message):
        ks.report(**{"ensemble": ensemble, "x": x, "y": LABELS, **change})


def test_of_several_outputs_one_is_named_and_gets_its_own_labels_and_weights():
    ensemble = ks.SnapshotEnsemble([two_ways(False), two_ways(False)])
    ensemble.compile(loss=[SPARSE, "mse"])
    x, y, weights = [X, -X], {"label": Y, "amount": X[:, 0]}, sample_weights(24)
    with pytest.raises(ValueError, match="Name one with `output=`"):
        ks.report(ensemble, x, y)
    expected = metrics.mean_squared_error(
        X[:, 0], ensemble.predict(x, verbose=0)[1], sample_weight=weights
    )
    for labels, own in ((y, {"label": 0 * weights, "amount": weights}), (X[:, 0], weights)):
        found = figures(ensemble, x, labels, sample_weight=own, output=-1)
        assert found["ensemble"]["squared_error"] == pytest.approx(expected, 1e-5)


@pytest.mark.slow
@pytest.mark.backends("jax")
def test_importing_the_package_adds_neither_scipy_nor_matplotlib():
    before = "import sys, keras; old = {*sys.modules}"
    added = python("-c", before + "; import keras_snapshot; print({*sys.modules} - old)")
    assert "keras_snapshot.analysis.plots" in added
    assert "scipy" not in added
    assert "matplotlib" not in added
