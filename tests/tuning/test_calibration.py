"""`calibrate` finds the best temperature, and the ensemble applies it everywhere."""

import keras
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax

import keras_snapshot as ks
from keras_snapshot.scoring import predictions
from tests.ensemble.zoo import X, Y, two_ways
from tests.helpers import CAN_EXPORT, assert_close, classifier, train
from tests.replay import noisy_logits, noisy_probabilities, replay, sample_weights

NOISY_Y = np.where(np.arange(24) % 6, Y, (Y + 1) % 3)


def best_temperature(mean, y, weights):
    def loss(temperature):
        tempered = softmax(np.log(mean) / temperature, axis=-1)
        return -(np.log(np.take_along_axis(tempered, y[..., None], -1)).T * weights).sum()

    return minimize_scalar(loss, bounds=(0.05, 20)).x


@pytest.mark.parametrize(
    ("kind", "shape", "scale"),
    [
        ("softmax", (150,), 2),
        ("softmax", (150, 2, 3), 0.2),
        ("softmax_logits", (150,), 10),
        ("sigmoid", (150, 1), 0.7),
        ("sigmoid_logits", (150, 3), 3),
    ],
)
def test_the_temperature_has_the_least_log_loss_and_changes_no_class(kind, shape, scale):
    is_softmax = "softmax" in kind
    logits, y = noisy_logits(shape, 4 if is_softmax else 2, scale=scale)
    members = softmax(logits.astype(float), axis=-1)
    if is_softmax:
        given = logits if "logits" in kind else members
    else:
        given = logits[..., 1] - logits[..., 0] if "logits" in kind else members[..., 1]
    ensemble, x = replay(given, kind, member_weights=[1, 2, 1])
    calibrated = ks.calibrate(ensemble, x, y, sample_weight=sample_weights())

    mean = np.average(members, axis=0, weights=[1, 2, 1])
    assert calibrated.temperature == pytest.approx(
        best_temperature(mean, y, sample_weights()), 1e-3
    )
    assert ensemble.temperature == 1
    found = calibrated.predict(x, verbose=0)
    if "logits" in kind:
        found = np.exp(found) if is_softmax else expit(found)
    expected = softmax(np.log(mean) / calibrated.temperature, axis=-1)
    assert_close(found, expected if is_softmax else expected[..., 1], atol=1e-3)
    np.testing.assert_array_equal(found.argmax(-1) if is_softmax else found > 0.5, mean.argmax(-1))


def test_probabilities_of_zero_and_one_stay_finite_and_a_second_fit_replaces_the_first():
    members, y = noisy_probabilities(scale=200)
    ensemble, x = replay(members)
    once = ks.calibrate(ensemble, x, y)
    assert np.isfinite(once.predict(x, verbose=0)).all()
    assert ks.calibrate(once, x, y).temperature == once.temperature > 1


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision_changes_no_class(policy):
    keras.config.set_dtype_policy(policy)
    members, y = noisy_probabilities((2000,), noise=(4, 4), scale=3)
    ensemble, x = replay(members)
    calibrated = ks.calibrate(ensemble, x, y, batch_size=500)
    before, after = (one.predict(x, 500, verbose=0) for one in (ensemble, calibrated))
    assert before.dtype.itemsize == 2
    assert calibrated.temperature > 2
    np.testing.assert_array_equal(after.argmax(-1), before.argmax(-1))


def test_the_temperature_is_saved_exported_and_in_the_loss(run, tmp_path):
    train(classifier(), run, X, Y, metrics=["accuracy"])
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    calibrated = ks.calibrate(ensemble, X, NOISY_Y)
    expected = softmax(np.log(ensemble.predict(X, verbose=0)) / calibrated.temperature, axis=-1)
    calibrated.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert reloaded.temperature == calibrated.temperature != 1
    assert reloaded.run == ensemble.run
    assert_close(reloaded.predict(X, verbose=0), expected)
    before, after = (one.evaluate(X, NOISY_Y, verbose=0) for one in (ensemble, reloaded))
    assert after == pytest.approx([-np.log(expected[range(24), NOISY_Y]).mean(), before[1]], 1e-4)
    if CAN_EXPORT:
        import tensorflow as tf

        reloaded.export(tmp_path / "served", verbose=False)
        served = tf.saved_model.load(str(tmp_path / "served"))
        assert_close(served.serve(X).numpy(), expected)


def test_of_several_outputs_only_the_one_with_classes_changes():
    ensemble = ks.SnapshotEnsemble([two_ways(False), two_ways(False)])
    label, amount = ensemble.predict([X, -X], verbose=0)
    y = np.where(np.arange(24) % 6, label.argmax(-1), label.argmin(-1))
    calibrated = ks.calibrate(ensemble, [X, -X], [y, amount])
    assert calibrated.temperature == pytest.approx(
        {"label": best_temperature(label.astype(float), y, 1), "amount": 1}, 1e-3
    )
    assert_close(calibrated.predict([X, -X], verbose=0)[1], amount)
    with pytest.raises(ValueError, match=r"needs class probabilities.*'amount'"):
        ks.calibrate(ensemble, [X, -X], [y, amount], output="amount")


@pytest.mark.parametrize(("label_of", "cause"), [(np.argmax, "no errors"), (np.argmin, "chance")])
def test_data_that_has_no_best_temperature_leaves_it_at_one(label_of, cause):
    members, _ = noisy_probabilities()
    ensemble, x = replay(members)
    with pytest.warns(UserWarning, match=cause):
        assert ks.calibrate(ensemble, x, label_of(members.mean(0), axis=-1)).temperature == 1


def test_data_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(predictions, "MAX_HELD_BYTES", 1000)
    members, y = noisy_probabilities()
    with pytest.raises(ValueError, match="Pass fewer samples"):
        ks.calibrate(*replay(members), y)
