"""Intervals and sets are MAPIE's where they are plain, and cover what they promise."""

import keras
import numpy as np
import pytest
from scipy import sparse
from sklearn import base

import keras_snapshot as ks
from tests.ensemble.zoo import SPARSE, X, Y, two_ways
from tests.helpers import CAN_EXPORT, assert_close
from tests.replay import noisy_logits, noisy_probabilities, replay


def answers(model, x):
    return model.predict(x, batch_size=4096, verbose=0)


def conformal(ensemble, x, y, **options):
    return ks.conformalize(ensemble, x, y, batch_size=1000, verbose=0, **options)


def covers(found, y):
    return (found["lower"] <= y) & (y <= found["upper"])


def uneven(count, seed):
    """Labels whose noise grows with the second input, which no member reads."""
    generator = np.random.default_rng(seed)
    x = generator.uniform(-1, 1, (count, 2)).astype("float32")
    return x, x[:, :1] + np.exp(2 * x[:, 1:]) * generator.normal(size=(count, 1))


def first_input(*slopes):
    def member(slope):
        layer = keras.layers.Dense(1, name="amount")
        model = keras.Sequential([keras.Input((2,), name="features"), layer])
        layer.set_weights([np.array([[slope], [0]]), np.zeros(1)])
        return model

    return ks.SnapshotEnsemble(list(map(member, slopes)))


class Echo(base.BaseEstimator):
    """For MAPIE, a fitted model whose predictions are its inputs."""

    classes_, n_features_in_ = np.arange(4), 4

    def fit(self, x, y):
        raise NotImplementedError

    def predict(self, x):
        return x[:, 0] if x.shape[1] == 1 else x.argmax(axis=1)

    def predict_proba(self, x):
        return x


@pytest.mark.parametrize(("count", "coverage"), [(99, 0.9), (100, 0.9), (123, 0.8)])
def test_plain_intervals_and_sets_are_mapies(count, coverage):
    regression = pytest.importorskip("mapie.regression")
    classification = pytest.importorskip("mapie.classification")
    members, labels = noisy_probabilities(scale=0.7)
    seen, how = slice(count), {"confidence_level": coverage, "prefit": True}

    ensemble, x = replay(members[..., :1], "values")
    y, mean = np.random.default_rng(0).normal(size=150), members[..., :1].mean(axis=0)
    mapie = regression.SplitConformalRegressor(Echo(), **how).conformalize(mean[seen], y[seen])
    found = answers(conformal(ensemble, x[seen], y[seen], coverage=coverage, adaptive=False), x)
    assert_close(
        np.hstack([found["lower"], found["upper"]]), mapie.predict_interval(mean)[1][..., 0]
    )

    ensemble, x = replay(members)
    mean = members.mean(axis=0, dtype=float)
    mapie = classification.SplitConformalClassifier(Echo(), **how)
    theirs = mapie.conformalize(mean[seen], labels[seen]).predict_set(mean)[1][..., 0]
    found = answers(conformal(ensemble, x[seen], labels[seen], coverage=coverage), x)["set"]
    np.testing.assert_array_equal(found, theirs | np.eye(4, dtype=bool)[mean.argmax(axis=1)])


def test_each_unit_gets_the_order_statistic_of_its_own_errors():
    errors = np.random.default_rng(0).permutation(np.arange(1, 40))[:, None] * np.array([1, -10])
    ensemble, x = replay(np.full((2, 39, 2), 1000.0), "values")
    found = answers(conformal(ensemble, x, 1000 + errors), x)
    assert_close(found["upper"] - 1000, np.tile([36.0, 360.0], (39, 1)), atol=0.01)
    assert covers(found, 1000 + errors).sum(axis=0).tolist() == [36, 36]
    weights = np.arange(39) < 9
    found = answers(conformal(ensemble, x, 1000 + errors, sample_weight=weights), x)
    assert_close(found["upper"][0] - 1000, abs(errors[:9]).max(axis=0), atol=0.01)


def test_an_image_is_one_sample_however_many_pixels_it_has():
    errors = np.arange(1.0, 191).reshape(19, 10, 1)
    ensemble, x = replay(np.zeros((1, 19, 10, 1)), "values")
    # 18 of 20 images' worth, with the one that was not seen.
    assert_close(answers(conformal(ensemble, x, errors), x)["upper"], np.full(x[:, 0].shape, 180))
    with pytest.raises(ValueError, match="at least 9 samples, and the data has 8"):
        conformal(ensemble, x[:8], errors[:8])


def test_widths_follow_the_noise_and_are_saved_and_exported(tmp_path):
    ensemble, (x, y) = first_input(0.9, 1.1), uneven(20_000, seed=1)
    model = conformal(ensemble, *uneven(4000, seed=0))
    found = answers(model, x)
    plain = answers(conformal(ensemble, *uneven(4000, seed=0), adaptive=False), x)
    widths, plain_widths = (one["upper"] - one["lower"] for one in (found, plain))
    assert covers(found, y).mean() == pytest.approx(0.9, abs=0.02)
    assert widths.mean() < 0.85 * plain_widths.mean()
    assert np.corrcoef(np.log(widths[:, 0]), x[:, 1])[0, 1] > 0.9
    assert_close(found["amount"], answers(ensemble, x))
    far = answers(model, np.array([[0, 1], [0, 1e6]], "float32"))
    assert far["upper"][0] == far["upper"][1]

    few = {name: one[:5] for name, one in found.items()}
    model.save(tmp_path / "model.keras")
    assert_close(answers(keras.saving.load_model(tmp_path / "model.keras"), x[:5]), few, 1e-4)
    if CAN_EXPORT:
        import tensorflow as tf

        model.export(tmp_path / "served", verbose=False)
        serve = tf.saved_model.load(str(tmp_path / "served")).signatures["serving_default"]
        assert_close({k: v.numpy() for k, v in serve(features=x[:5]).items()}, few, 1e-4)


def test_even_noise_gets_the_plain_width():
    x = uneven(2000, seed=0)[0]
    y, ensemble = x[:, 0] + np.random.default_rng(1).normal(size=2000), first_input(0.9, 1.1)
    found, plain = (answers(conformal(ensemble, x, y, adaptive=one), x) for one in (True, False))
    assert_close(found, plain)


def test_noise_that_lies_beyond_the_coverage_does_not_widen_the_intervals():
    x = uneven(4000, seed=0)[0]
    noise = np.random.default_rng(1).normal(size=4000) * np.where(x[:, 1] > 0.86, 20, 1)
    ensemble, y = first_input(0.9, 1.1), x[:, 0] + noise
    for coverage in 0.5, 0.9:
        each = (conformal(ensemble, x, y, coverage=coverage, adaptive=one) for one in (True, False))
        found, plain = (
            np.mean(one["upper"] - one["lower"]) for one in (answers(m, x) for m in each)
        )
        assert found <= plain


@pytest.mark.parametrize("kind", ["softmax", "softmax_logits"])
def test_sets_cover_each_class_if_asked_and_follow_the_temperature(kind, tmp_path):
    logits, y = noisy_logits((600,))
    logits[..., 0] -= 6  # The ensemble all but overlooks this class.
    values = logits if "logits" in kind else keras.ops.convert_to_numpy(keras.ops.softmax(logits))
    ensemble, x = replay(values, kind, member_weights=[1, 2, 0])
    ensemble = ks.calibrate(ensemble, x, y)
    overall = answers(conformal(ensemble, x, y), x)["set"]
    assert overall[range(600), y].sum() in range(541, 544)
    assert overall[y == 0, 0].mean() < 0.8
    conformal(ensemble, x, y, per_class=True).save(tmp_path / "sets.keras")
    found = answers(keras.saving.load_model(tmp_path / "sets.keras"), x)
    assert found["set"].dtype == bool
    for label, count in enumerate(np.bincount(y)):
        assert found["set"][y == label, label].sum() >= np.ceil(0.9 * (count + 1))
    assert found["set"][y == 0, 0].mean() < 0.92
    assert found["set"][range(600), found["label"].argmax(axis=1)].all()


@pytest.mark.parametrize(("shape", "expected"), [((), (2,)), ((1,), (2,)), ((3,), (3, 2))])
def test_a_sigmoid_has_a_set_of_no_and_yes(shape, expected):
    members, y = noisy_probabilities((199, *shape), 2, noise=(3, 3), scale=0.5)
    ensemble, x = replay(members[..., 1], "sigmoid")
    found = answers(conformal(ensemble, x, y), x)["set"]
    assert found.shape == (199, *expected)
    is_covered = np.take_along_axis(found.reshape(199, -1, 2), y.reshape(199, -1, 1), axis=-1)
    assert set(is_covered.sum(axis=0).ravel()) == {180}


def test_one_of_several_outputs_is_named():
    ensemble = ks.SnapshotEnsemble([two_ways(False), two_ways(False)])
    ensemble.compile(loss=[SPARSE, "mse"])
    x, y = [X, -X], {"label": Y, "amount": X[:, 0]}
    found = answers(conformal(ensemble, x, y, output="amount"), x)
    assert set(found) == {"label", "amount", "amount_lower", "amount_upper"}
    with pytest.raises(ValueError, match="`per_class` needs classes"):
        conformal(ensemble, x, y, output="amount", per_class=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coverage": 90}, "for 90%, pass 0.9"),
        ({"coverage": 0.999}, "at least 999 samples, and the data has 150"),
        ({"coverage": 0.99, "per_class": True}, "at least 99 samples of class 0, and the data has"),
        (
            {"sample_weight": 1 + 99 * (np.arange(150) == 0)},
            "2.49, counted in units of the heaviest",
        ),
        ({"y": None}, "needs labels"),
    ],
)
def test_bad_input_is_named(options, message):
    members, y = noisy_probabilities()
    ensemble, x = replay(members)
    with pytest.raises(ValueError, match=message):
        ks.conformalize(ensemble, x, **{"y": y, **options})


@pytest.mark.backends("jax", "tensorflow")
def test_widths_follow_inputs_that_come_as_a_sparse_matrix():
    (x, y), ensemble = uneven(1000, 0), first_input(0.9, 1.1)
    expected = answers(conformal(ensemble, x, y), x)
    found = answers(conformal(ensemble, sparse.csr_matrix(x), y), sparse.csr_matrix(x))
    assert np.ptp(expected["upper"] - expected["lower"]) > 1
    assert_close(found["upper"], expected["upper"], atol=1e-4)
