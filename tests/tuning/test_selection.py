"""`select_members` is never worse than what it chose from."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from scipy.optimize import minimize
from sklearn import metrics

import keras_snapshot as ks
from keras_snapshot.scoring.fitting import choose_shares
from keras_snapshot.scoring.predictions import MemberOutputs
from keras_snapshot.scoring.signature import Output
from tests.helpers import assert_close
from tests.replay import noisy_logits, noisy_probabilities, replay, sample_weights

SCORES = {
    "error": lambda y, p, w: 1 - np.average(p.argmax(-1) == y, weights=w),
    "log_loss": lambda y, p, w: -np.average(np.log(p[range(len(y)), y]), weights=w),
    "brier": lambda y, p, w: np.average(((p - np.eye(4)[y]) ** 2).sum(-1), weights=w),
    "squared_error": lambda y, p, w: metrics.mean_squared_error(y, p, sample_weight=w),
    "absolute_error": lambda y, p, w: metrics.mean_absolute_error(y, p, sample_weight=w),
}


@pytest.mark.parametrize("metric", SCORES)
@hypothesis.settings(max_examples=20)
@hypothesis.given(
    noise=strategies.lists(strategies.floats(0, 3), min_size=1, max_size=6),
    count=strategies.integers(1, 60),
    seed=strategies.integers(0, 1000),
)
def test_the_choice_is_no_worse_than_any_member_or_mean(metric, noise, count, seed):
    values, y = noisy_probabilities((count,), noise=noise, scale=1, seed=seed)
    values, generator = values.astype(float), np.random.default_rng(seed)
    weights, current = generator.random(count), generator.dirichlet(np.ones(len(noise)))
    kind = "values" if metric.endswith("_error") else "softmax"
    y = np.eye(4)[y] if kind == "values" else y
    parts = MemberOutputs(Output("label", kind), values, y, weights).predictions()
    shares = choose_shares(parts, metric, current)
    rivals = [*values, values.mean(axis=0), np.tensordot(current, values, 1)]
    found = SCORES[metric](y, np.tensordot(shares, values, 1), weights)
    assert found <= min(SCORES[metric](y, rival, weights) for rival in rivals) + 1e-8


@pytest.mark.parametrize("metric", ["log_loss", "brier"])
def test_the_weights_are_near_the_best_and_a_useless_member_goes(metric):
    values, y = noisy_probabilities(noise=(1, 1, 0.7, 1.5), scale=0.6)
    values[1] = np.roll(values[1], 1, axis=-1)
    ensemble, x = replay(values)
    weights = sample_weights()
    selected = ks.select_members(ensemble, x, y, sample_weight=weights, metric=metric)
    best = minimize(
        lambda w: SCORES[metric](y, np.tensordot(w / w.sum(), values.astype(float), 1), weights),
        np.ones(4),
        bounds=[(1e-9, 9)] * 4,
    )
    found = SCORES[metric](y, selected.predict(x, verbose=0), weights)
    assert found == pytest.approx(best.fun, 5e-3)
    assert ensemble.members[1] not in selected.members
    assert list(selected.members) == [one for one in ensemble.members if one in selected.members]
    assert ensemble.member_weights == (0.25,) * 4


def test_among_hundreds_of_members_the_few_that_cancel_are_found():
    generator = np.random.default_rng(0)
    values = 3 + generator.normal(size=(300, 50, 1))
    values[7], values[250] = (error := generator.normal(size=(50, 1))), -3 * error
    parts = MemberOutputs(Output("label", "values"), values, np.zeros(50)).predictions()
    shares = choose_shares(parts, "absolute_error", np.full(300, 1 / 300))
    assert (shares[7], shares[250]) == pytest.approx((0.75, 0.25))


def test_of_equal_members_only_the_newest_is_kept():
    values, y = noisy_probabilities(noise=(0, 0, 0))
    ensemble, x = replay(values)
    for metric in ("log_loss", "error"):
        (kept,) = ks.select_members(ensemble, x, y, metric=metric).members
        assert kept is ensemble.members[-1]


def test_opposite_biases_in_a_regression_cancel():
    y = np.linspace(0, 1, 30)
    ensemble, x = replay(np.stack([y + 1, y - 3])[..., None], "values")
    assert ks.select_members(ensemble, x, y).member_weights == pytest.approx((0.75, 0.25))
    with pytest.raises(ValueError, match="squared_error"):
        ks.select_members(ensemble, x, y, metric="log_loss")


def test_selection_and_calibration_compose_in_either_order():
    logits, y = noisy_logits(noise=(5, 0.5, 1))
    ensemble, x = replay(logits, "softmax_logits")
    one = ks.calibrate(ks.select_members(ensemble, x, y), x, y)
    other = ks.select_members(ks.calibrate(ensemble, x, y), ((x, y) for _ in range(1)))
    assert one.temperature == pytest.approx(other.temperature, 1e-4)
    assert one.temperature > 1
    assert one.member_weights == other.member_weights != ensemble.member_weights
    assert_close(one.predict(x, verbose=0), other.predict(x, verbose=0), atol=1e-3)


def test_a_calibrated_ensemble_that_is_better_stays_as_it_is():
    # Without a temperature, the timid and worse member looks the best.
    sharp, y = noisy_probabilities(noise=(0,), scale=8)
    timid, _ = noisy_probabilities(noise=(2,), scale=0.5)
    ensemble, x = replay(np.concatenate([timid, sharp]), member_weights=[0, 1])
    calibrated = ks.calibrate(ensemble, x, y)
    selected = ks.select_members(calibrated, x, y)
    assert (len(selected.members), selected.temperature) == (1, calibrated.temperature)
