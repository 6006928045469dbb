"""A model goes on learning after a run, as it must in a notebook."""

import keras
import pytest

import keras_snapshot as ks
from tests.helpers import (
    CrashError,
    assert_snapshots,
    checkpoint,
    crash_after,
    distance,
    drive,
    equation_2,
    odometer,
    ones,
    opened,
    saved,
)


@pytest.fixture(params=["finished", "interrupted"])
def trained(request, run):
    model = odometer()
    if request.param == "finished":
        drive(model, 4, 2, checkpoint(run, 2))
    else:
        with pytest.raises(CrashError):
            drive(model, 4, 2, checkpoint(run, 2), crash_after(7))
    return model


def moved(model, *callbacks):
    """How far four more steps take the model."""
    before = distance(model)
    drive(model, 4, 1, *callbacks)
    return distance(model) - before


def test_a_plain_fit_has_the_users_rate_again(trained):
    assert moved(trained) == pytest.approx(0.4, rel=1e-5)


def test_the_rate_can_be_set_again(trained):
    trained.optimizer.learning_rate = trained.optimizer.learning_rate * 0.1
    assert moved(trained) == pytest.approx(0.04, rel=1e-4)


def test_a_callback_can_set_the_rate_again(trained):
    constant = keras.callbacks.LearningRateScheduler(lambda epoch: 0.02)
    assert moved(trained, constant) == pytest.approx(0.08, rel=1e-4)


def test_a_schedule_can_be_set_and_saved(trained, tmp_path):
    start = int(trained.optimizer.iterations.numpy())
    trained.optimizer.learning_rate = ks.CosineCycles(0.2, 4, 1, start_step=start)
    assert moved(trained) == pytest.approx(sum(equation_2(0.2, 4, 1)), rel=1e-5)
    trained.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").optimizer.iterations == start + 4


@pytest.mark.parametrize("new_model", [False, True])
def test_a_new_callback_plans_afresh(trained, tmp_path, new_model):
    start = int(trained.optimizer.iterations.numpy())
    if new_model:
        optimizer = trained.optimizer
        trained = keras.Sequential([keras.Input((1,)), *trained.layers])
        trained.compile(optimizer, odometer().loss)
    assert moved(trained, checkpoint(tmp_path / "again", 2)) == pytest.approx(0.3, rel=1e-5)
    assert saved(tmp_path / "again", "step") == [start + 2, start + 4]


def test_fine_tuning_gets_a_whole_first_cycle(run):
    model = odometer()
    drive(model, 7, 1)
    model.set_weights([ones(1) * 0])
    drive(model, 5, 2, checkpoint(run, 2))
    assert_snapshots(run, equation_2(0.1, 10, 2), [12, 17], first_step=7)


def test_one_callback_serves_several_fits(run):
    model, callback = odometer(), checkpoint(run, 2, overwrite=True)
    drive(model, 4, 1, callback)
    model.evaluate(ones(2), ones(2), verbose=0, callbacks=[callback])
    drive(model, 4, 1, callback)
    assert saved(run, "step") == [6, 8]
    assert distance(opened(run)[-1]) == pytest.approx(0.6, rel=1e-5)


@pytest.mark.parametrize("taken", [8, 7])
def test_a_schedule_that_is_used_up_is_refused(run, taken):
    model = odometer(ks.CosineCycles(0.1, 8, 2))
    drive(model, taken, 1)
    with pytest.raises(ValueError, match=f"used up.*start_step={taken}"):
        drive(model, 8, 1, checkpoint(run))


def test_the_users_schedule_may_span_several_fits(run):
    model = odometer(ks.CosineCycles(0.1, 12, 3))
    with pytest.warns(UserWarning, match="ends at step 6, with 1 of 3 snapshots"):
        drive(model, 3, 2, checkpoint(run))
    drive(model, 3, 4, checkpoint(run), initial_epoch=2)
    assert_snapshots(run, equation_2(0.1, 12, 3), [4, 8, 12])
