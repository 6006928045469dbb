"""The measures of uncertainty are SciPy's, and are saved and exported."""

import keras
import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import entropy

import keras_snapshot as ks
from tests.ensemble.zoo import CASES, X, two_ways
from tests.helpers import CAN_EXPORT, assert_close, train
from tests.replay import noisy_logits, replay

SHARES = np.array([0.2, 0.5, 0.3])


def measures(members):
    mean = np.tensordot(SHARES, members, 1)
    return {
        "entropy": entropy(mean, axis=-1),
        "mutual_information": entropy(mean, axis=-1)
        - np.tensordot(SHARES, entropy(members, axis=-1), 1),
        "disagreement": np.tensordot(SHARES, members.argmax(-1) != mean.argmax(-1), 1),
    }


@pytest.mark.parametrize("shape", [(20,), (4, 3, 2)])
@pytest.mark.parametrize("kind", ["softmax", "softmax_logits", "sigmoid", "sigmoid_logits"])
def test_classes_have_entropy_information_and_disagreement(kind, shape):
    logits, _ = noisy_logits(shape, scale=1)
    if "softmax" in kind:
        logits[:, 0, ..., 0] = -np.inf
    squashed = softmax(logits, axis=-1) if "softmax" in kind else expit(logits)
    ensemble, x = replay(logits if "logits" in kind else squashed, kind, member_weights=SHARES)
    found = ensemble.with_uncertainty().predict(x, verbose=0)
    assert_close(found.pop("label"), ensemble.predict(x, verbose=0))
    classes = squashed if "softmax" in kind else np.stack([1 - squashed, squashed], axis=-1)
    assert_close(found, measures(classes))


def test_real_values_have_a_spread_and_votes_a_disagreement():
    values, _ = noisy_logits((20,))
    ensemble, x = replay(values, "values")
    assert_close(ensemble.with_uncertainty()(x)["spread"], values.std(axis=0))
    voters = [keras.Model(m.input, keras.ops.argmax(m.output, -1)) for m in ensemble.members]
    votes = values.argmax(axis=-1)
    most = np.array([np.bincount(row).max() for row in votes.T])
    assert_close(ks.SnapshotEnsemble(voters).with_uncertainty()(x)["disagreement"], 1 - most / 3)


def test_entropy_is_that_of_the_calibrated_prediction():
    logits, y = noisy_logits()
    members = softmax(logits, axis=-1)
    ensemble, x = replay(members, member_weights=SHARES)
    found = ks.calibrate(ensemble, x, y).with_uncertainty().predict(x, verbose=0)
    assert_close(found["entropy"], entropy(found["label"], axis=-1))
    assert_close(found["mutual_information"], measures(members)["mutual_information"])
    assert found["entropy"].mean() > measures(members)["entropy"].mean()


def test_with_several_outputs_each_measure_has_its_outputs_name():
    ensemble = ks.SnapshotEnsemble([two_ways(False), two_ways(False)])
    assert set(ensemble.with_uncertainty()([X, X])) == {
        *("label", "label_entropy", "label_mutual_information", "label_disagreement"),
        *("amount", "amount_spread"),
    }


@pytest.mark.parametrize("name", ["softmax", "subclassed on dicts"])
def test_it_is_saved_and_exported(name, run, tmp_path):
    case = CASES[name]
    train(case.build(), run, case.x, case.y)
    model = ks.SnapshotEnsemble.from_directory(run).with_uncertainty()
    expected = model.predict(case.x, verbose=0)
    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(reloaded.predict(case.x, verbose=0), expected)
    if CAN_EXPORT:
        import tensorflow as tf

        reloaded.export(tmp_path / "served", verbose=False)
        served = tf.saved_model.load(str(tmp_path / "served"))
        inputs = case.x if isinstance(case.x, dict) else {"features": case.x}
        found = served.signatures["serving_default"](**inputs)
        assert_close({key: value.numpy() for key, value in found.items()}, expected)
