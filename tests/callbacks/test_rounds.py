"""`restart` spends what is left of the epochs on further rounds."""

import keras
import numpy as np
import pytest
from keras import callbacks

import keras_snapshot as ks
from tests.helpers import (
    CrashError,
    assert_close,
    crash_after,
    distance,
    drive,
    fit_noisy,
    keeper,
    noisy,
    noisy_model,
    odometer,
    ones,
    saved,
)

BACKWARDS = {"validation_data": (ones(200), -ones(200)), "validation_batch_size": 200}


def distances(model, epochs, *others, budget=None, **options):
    """At the end of each epoch. Training takes the odometer ever further from the best.

    By default the budget is so large that the rate has not begun to fall.
    """
    found = []

    def note(epoch, logs):
        found.append(round(distance(model), 4))
        model.stop_training |= len(found) == epochs

    last = callbacks.LambdaCallback(on_epoch_end=note)
    drive(model, 2, budget or 2 * epochs, *others, last, **{**BACKWARDS, **options})
    return found


def test_a_round_ends_after_two_epochs_without_gain_and_the_best_weights_stay(run):
    model = odometer(1.0)
    assert distances(model, 8, keeper(run, restart="all")) == [2, 4, 6, 2, 4, 6, 2, 4]
    assert distance(model) == 1.5  # The mean of a round's first two steps.
    assert int(model.optimizer.iterations.numpy()) == 16


def test_a_round_that_still_gains_goes_on(run):
    forwards = (ones(200), ones(200))
    found = distances(odometer(1.0), 6, keeper(run, restart="all"), validation_data=forwards)
    assert found == [2, 4, 6, 8, 10, 12]


def test_the_rate_falls_over_the_end_of_the_budget_in_whatever_round(run):
    model = odometer(1.0)
    found = distances(model, 10, keeper(run, restart="all"), budget=10)
    assert found == [2, 4, 6, 2, 4, 6, 1.75, 3, 3.75, 0.25]
    assert float(model.optimizer.learning_rate.numpy()) == 1


@pytest.mark.parametrize("backs_up", [False, True])
def test_an_interruption_while_the_rate_falls_does_not_lower_it_for_good(run, tmp_path, backs_up):
    def script(model, folder, *others):
        backup = [callbacks.BackupAndRestore(tmp_path / "backup")] * backs_up
        ours, forwards = keeper(folder, restart="all"), (ones(200), ones(200))
        return distances(model, 10, *backup, ours, *others, budget=10, validation_data=forwards)

    with pytest.raises(CrashError):
        script(model := odometer(1.0), run, crash_after(17))
    if backs_up:
        model = odometer(1.0)
        assert script(model, run) == [15.75, 16]
    else:
        before = distance(model)
        assert script(model, tmp_path / "other")[0] == before + 2
    assert float(model.optimizer.learning_rate.numpy()) == 1


def test_a_resume_from_a_checkpoint_has_the_same_budget(run, tmp_path):
    def script(model, *others, **options):
        options.update(budget=10, validation_data=(ones(200), ones(200)))
        return distances(model, 10, keeper(run, restart="all"), *others, **options)

    with pytest.raises(CrashError):
        script(odometer(1.0), callbacks.ModelCheckpoint(tmp_path / "m.keras"), crash_after(17))
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert script(model, initial_epoch=8) == [15.75, 16]
    assert float(model.optimizer.learning_rate.numpy()) == 1


def test_the_first_rate_comes_back_also_after_a_plateau(run):
    plateau, model = callbacks.ReduceLROnPlateau(factor=0.5, patience=1), odometer(1.0)
    distances(model, 3, plateau, keeper(run, restart="all"), budget=3)
    assert float(model.optimizer.learning_rate.numpy()) == 1


def test_the_model_is_left_with_extrapolated_weights_if_those_are_best(run):
    forwards = {"validation_data": (ones(900), ones(900)), "validation_batch_size": 900}
    found = distances(model := odometer(1.0), 4, keeper(run, restart="all"), **forwards)
    assert (found[-1], distance(model)) == (8, 7.5 + (7.5 - 4.5) / 2)


def test_each_round_has_the_first_rate_and_a_new_optimizer(run):
    plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=1)
    found = distances(odometer(keras.optimizers.Adam(1.0)), 6, plateau, keeper(run, restart="all"))
    assert found == pytest.approx([2, 4, 5, 2, 4, 5], abs=1e-3)


def test_early_stopping_ends_a_round_and_not_the_fit(run):
    stopper = callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    found = distances(odometer(1.0), 7, stopper, keeper(run, restart="all"))
    assert found == [2, 4, 2, 4, 2, 4, 2]


@pytest.mark.parametrize("order", [1, -1])
def test_another_callbacks_stop_holds_in_the_epoch_of_an_early_stop(run, order):
    model = odometer(1.0)
    own = callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: epoch == 1 and setattr(model, "stop_training", True)
    )
    stoppers = [callbacks.EarlyStopping(patience=1), own][::order]
    assert distances(model, 7, *stoppers, keeper(run, restart="all")) == [2, 4]


def test_a_new_optimizer_keeps_its_rate_and_count_after_an_interruption(run):
    model = odometer(1.0)
    with pytest.raises(CrashError):
        distances(model, 8, keeper(run, restart="all"), crash_after(9))
    model.compile(keras.optimizers.SGD(0.25), model.loss)
    found = distances(model, 6, keeper(run, restart="all"))
    assert 0.5 in found  # The first epoch of a round.
    assert float(model.optimizer.learning_rate.numpy()) == 0.25
    assert int(model.optimizer.iterations.numpy()) == 12


def test_other_layers_return_to_their_first_weights_also_after_a_resume(run, tmp_path):
    def script(seed, *others):
        keras.utils.set_random_seed(seed)
        model, starts = noisy_model(keras.optimizers.Adam(0.2)), []

        def note(batch, logs):
            if int(watcher.model.optimizer.iterations.numpy()) == 0:
                starts.append(model.get_weights())

        watcher = callbacks.LambdaCallback(on_train_batch_begin=note)
        backup = callbacks.BackupAndRestore(tmp_path / "backup")
        first.append(model.get_weights())
        fit_noisy(model, 16, backup, keeper(run, restart=1), watcher, *others, rows=40)
        return starts

    first = []
    with pytest.raises(CrashError):
        script(0, crash_after(3))
    starts = script(1)
    assert len(starts) > 1
    for weights in starts:
        assert_close(weights[:2], first[0][:2], atol=0)
        assert not np.allclose(weights[2], first[0][2])
    assert not np.allclose(starts[0][2], starts[1][2])
    assert "start" not in [
        one["kind"] for one in ks.SnapshotEnsemble.from_directory(run).run["snapshots"]
    ]


def test_rounds_pool_into_a_better_ensemble_than_the_best_of_them(run):
    model, data = noisy_model(keras.optimizers.Adam(0.1)), noisy(1000, seed=1)
    fit_noisy(model, 30, keeper(run, restart="all"), rows=60)
    assert len(set(saved(run, "round"))) > 1
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    own, found = (one.evaluate(*data, batch_size=500, verbose=0) for one in (model, ensemble))
    assert found < own


@pytest.mark.parametrize(
    ("rate", "others", "options", "message"),
    [
        (keras.optimizers.schedules.CosineDecay(0.1, 9), [], BACKWARDS, "float learning rate"),
        (0.1, [callbacks.LearningRateScheduler(lambda _: 0.1)], BACKWARDS, "float learning rate"),
        (0.1, [], {}, "needs validation data"),
    ],
)
def test_what_restarts_need_is_checked_before_the_first_step(run, rate, others, options, message):
    with pytest.raises(ValueError, match=message):
        drive(model := odometer(rate), 2, 4, keeper(run, restart="all"), *others, **options)
    assert distance(model) == 0
