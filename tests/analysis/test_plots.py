"""Each plot draws the right numbers, on the axis that it is given."""

import sys

import keras
import numpy as np
import pytest
from scipy import stats
from sklearn import calibration, metrics

import keras_snapshot as ks
from tests.ensemble.zoo import CASES, SPARSE, X, Y
from tests.helpers import assert_close, checkpoint, classifier, equation_2, train
from tests.replay import noisy_probabilities, replay

figure = pytest.importorskip("matplotlib.figure")


@pytest.fixture
def ax():
    return figure.Figure().subplots()


def lines(ax):
    return {line.get_label(): np.array(line.get_data(), float) for line in ax.lines}


def fitted(run, optimizer, callback=None, **options):
    model = classifier()
    model.compile(optimizer, SPARSE)
    callbacks = [callback or checkpoint(run, 3)]
    history = model.fit(X, Y, 6, epochs=6, verbose=0, callbacks=callbacks, **options)
    return ks.report(ks.SnapshotEnsemble.from_directory(run, last=2), X, Y), history


def test_the_schedule_and_the_training_curve_mark_the_members(run, ax):
    result, history = fitted(
        run, keras.optimizers.SGD(0.1), validation_data=(X, Y), validation_freq=2
    )
    assert result.plot_schedule(ax=ax) is ax
    rates = equation_2(0.1, 24, 3)
    assert_close(lines(ax)["Schedule"], np.array([range(1, 25), rates]))
    assert_close(lines(ax)["Snapshots"], np.array([[16, 24], [rates[15], rates[23]]]))
    logs = history.history
    for given in (history, logs):
        ax.clear()
        drawn = lines(result.plot_training(given, ax=ax))
        assert_close(drawn["Training"], np.array([range(1, 7), logs["loss"]]))
        assert_close(drawn["Validation"], np.array([[2, 4, 6], logs["val_loss"]]))
        assert [line.get_xdata()[0] for line in ax.lines[2:]] == [4, 6]
    ax.clear()
    drawn = lines(result.plot_training(ax=ax))
    assert_close(drawn["Validation"], np.array([[4, 6], logs["val_loss"][1:]]))
    with pytest.raises(ValueError, match="val_loss"):
        result.plot_training(history, metric="accuracy", ax=ax)


def test_a_schedule_of_batches_is_drawn_by_updates(run, ax):
    schedule = ks.CosineCycles(0.1, 24, 3)
    result, _ = fitted(run, keras.optimizers.SGD(schedule, gradient_accumulation_steps=2))
    expected = np.array([range(1, 13), equation_2(0.1, 24, 3)[1::2]])
    assert_close(lines(result.plot_schedule(ax=ax))["Schedule"], expected)


def test_a_rate_that_the_manifest_lacks_can_be_given(run, ax):
    callback = ks.SnapshotCheckpoint(run, save_at_steps=[8, 24], verbose=0)
    result, _ = fitted(run, keras.optimizers.SGD(0.1), callback)
    with pytest.raises(ValueError, match="`schedule=`"):
        result.plot_schedule(ax=ax)
    assert set(lines(result.plot_schedule(schedule=0.1, ax=ax))["Schedule"][1]) == {0.1}


def test_correlation_size_and_reliability(ax):
    members, y = noisy_probabilities()
    result = ks.report(*replay(members), y)
    assert_close(
        lines(result.plot_ensemble_size(ax=ax))["Mean of the last m"],
        np.array([[1, 2, 3], [(members[-m:].mean(0).argmax(-1) != y).mean() for m in (1, 2, 3)]]),
    )
    mean = members.mean(axis=0)
    curve = calibration.calibration_curve(
        mean.argmax(-1) == y, mean.max(-1), n_bins=15, strategy="uniform"
    )
    assert_close(
        np.array(result.plot_reliability(ax=ax).lines[-1].get_data()), np.array(curve[::-1])
    )
    drawn = result.plot_correlation(ax=ax).images[0].get_array()
    assert_close(np.array(drawn), np.corrcoef(members.reshape(3, -1)))
    with pytest.raises(ValueError, match="from_directory"):
        result.plot_schedule(ax=ax)


def test_the_bars_are_the_intervals_against_the_best_member_and_of_each_bin(ax):
    members, y = noisy_probabilities(noise=(0.5, 2, 2))
    result = ks.report(*replay(members), y)
    bars = result.plot_ensemble_size(metric="log_loss", ax=ax).collections[0].get_segments()
    best, last_two = (-np.log(p[range(150), y]) for p in (members[0], members[1:].mean(axis=0)))
    interval = stats.ttest_rel(last_two, best).confidence_interval()
    assert_close(bars[1][:, 1], best.mean() + np.array(interval), atol=1e-4)
    mean = members.mean(axis=0)
    is_right = (mean.argmax(-1) == y)[mean.max(-1) > 14 / 15]
    interval = stats.binomtest(is_right.sum(), len(is_right)).proportion_ci(method="wilson")
    bars = result.plot_reliability(ax=ax).collections[-2].get_segments()
    assert_close(bars[-1][:, 1], np.array(interval))


def test_plain_values_have_no_reliability(ax):
    members, _ = noisy_probabilities()
    result = ks.report(*replay(members, "values"), members[0])
    assert result.plot_ensemble_size(ax=ax).get_ylabel() == "Squared error"
    with pytest.raises(ValueError, match="needs class probabilities"):
        result.plot_reliability(ax=ax)


@pytest.mark.parametrize("name", ["subclassed", "custom, adapted and regularized"])
def test_the_line_has_the_loss_of_the_weights_between(name, run, ax):
    case = CASES[name]
    model = case.build()
    old, new = train(model, run, case.x, Y)
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    result = ks.report(ensemble, case.x, Y)
    result.plot_interpolation(((case.x, Y) for _ in range(2)), num_points=4, ax=ax)
    expected = []
    for share in np.linspace(0, 1, 4):
        model.set_weights([a + (b - a) * share for a, b in zip(old, new, strict=True)])
        expected.append(metrics.log_loss(Y, model.predict(case.x, verbose=0)))
    assert_close(lines(ax)["snapshot-01 to snapshot-02"][1], np.array(expected))
    assert_close(ensemble.members[0].get_weights(), old, atol=0)
    with pytest.raises(ValueError, match="`members`"):
        result.plot_interpolation(case.x, Y, members=(0, 2), ax=ax)


def test_without_matplotlib_a_plot_says_what_to_install(monkeypatch):
    members, y = noisy_probabilities()
    result = ks.report(*replay(members), y)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        result.plot_correlation()
