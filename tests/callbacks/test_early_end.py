"""A fit that ends leaves something to load, and other callbacks' steps leave the cycles on."""

import keras
import pytest

import keras_snapshot as ks
from tests.helpers import (
    assert_snapshots,
    checkpoint,
    distance,
    drive,
    equation_2,
    manifest,
    odometer,
    ones,
    opened,
    saved,
)

RATES = equation_2(0.1, 20, 2)


def stop_after(epochs, **options):
    return keras.callbacks.EarlyStopping("loss", mode="max", patience=epochs - 1, **options)


def test_an_early_stop_keeps_the_last_weights_and_says_so(run, capsys):
    drive(odometer(), 2, 10, ks.SnapshotCheckpoint(run, 2), stop_after(3))
    assert_snapshots(run, RATES, [6])
    assert (
        f"before snapshot 1/2. Its last weights stand in for that one: {run}"
        in capsys.readouterr().out
    )
    (record,) = ks.SnapshotEnsemble.from_directory(run).run["snapshots"]
    assert (record["epoch"], record["ends_cycle"]) == (3, False)
    assert record["metrics"]["loss"] < 0


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("use_ema", [False, True])
def test_the_best_weights_that_early_stopping_restores_are_those_kept(run, order, use_ema):
    model = odometer(keras.optimizers.SGD(0.1, use_ema=use_ema))
    drive(model, 2, 10, *[checkpoint(run, 2), stop_after(7, restore_best_weights=True)][::order])
    assert distance(opened(run)[1]) == distance(model) == pytest.approx(sum(RATES[:2]))
    assert saved(run, "metrics")[1] == {}


def test_a_stop_at_a_cycles_end_adds_no_second_copy(run):
    drive(odometer(), 2, 10, checkpoint(run, 2), stop_after(5))
    assert_snapshots(run, RATES, [10])


def test_a_stop_in_mid_epoch(run):
    model = odometer()
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 2)
    )
    drive(model, 20, 1, checkpoint(run, 2), stop)
    assert_snapshots(run, RATES, [3])


def test_a_fit_that_is_too_short_for_any_snapshot(run):
    with pytest.warns(UserWarning, match="with 0 of 2 snapshots"):
        drive(odometer(ks.CosineCycles(0.1, 20, 2)), 2, 2, checkpoint(run))
    assert_snapshots(run, RATES, [4])


@pytest.mark.parametrize("epochs", [3, 7])
@pytest.mark.parametrize("way", ["memory", "backup", "file"])
def test_a_resume_ends_with_the_planned_snapshots_alone(run, tmp_path, epochs, way):
    def callbacks():
        backup = keras.callbacks.BackupAndRestore(tmp_path / "b", delete_checkpoint=False)
        return [checkpoint(run, 2), *[backup] * (way == "backup")]

    drive(model := odometer(), 2, 10, *callbacks(), stop_after(epochs))
    model.save(tmp_path / "stopped.keras")
    if way != "memory":
        model = keras.saving.load_model(tmp_path / "stopped.keras") if way == "file" else odometer()
    drive(model, 2, 10, *callbacks(), initial_epoch=0 if way == "backup" else epochs)
    assert_snapshots(run, RATES, [10, 20])
    assert all(saved(run, "ends_cycle"))
    assert manifest(run)["status"] == "finished"
    assert {path.name for path in run.glob("snapshot*")} == set(saved(run, "file"))


def test_a_second_stop_keeps_the_snapshots_that_it_has_not_reached(run, tmp_path):
    every = keras.callbacks.ModelCheckpoint(f"{tmp_path}/{{epoch}}.keras")
    drive(odometer(), 2, 10, checkpoint(run, 2), every, stop_after(7))
    model = keras.saving.load_model(tmp_path / "1.keras")
    drive(model, 2, 10, checkpoint(run, 2), stop_after(2), initial_epoch=1)
    assert_snapshots(run, RATES, [10, 14])


def test_a_stopped_run_is_not_written_over(run):
    drive(odometer(), 2, 10, checkpoint(run, 2), stop_after(3))
    with pytest.raises(ValueError, match="another run"):
        drive(odometer(), 2, 10, checkpoint(run, 2))


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_epoch_end", "on_train_batch_end"])
@pytest.mark.parametrize("count", [1, 3])
def test_steps_that_a_callback_takes_are_steps_of_the_cycles(run, hook, count):
    class Steps(keras.callbacks.Callback):
        def step(self, number, logs=None):
            for _ in range(count * (number == 1)):
                self.model.train_on_batch(ones(1), ones(1))

    setattr(Steps, hook, Steps.step)
    drive(odometer(), 4, 5, checkpoint(run, 2), Steps())
    assert_snapshots(run, RATES, [10, 20])


def test_a_fit_inside_a_callback_takes_the_snapshot_at_its_step(run):
    model = odometer()
    nested = keras.callbacks.LambdaCallback(on_epoch_end=lambda n, _: n == 1 and drive(model, 5, 1))
    drive(model, 4, 5, checkpoint(run, 2), nested)
    assert_snapshots(run, RATES, [10, 20])


@pytest.mark.parametrize("way", ["memory", "backup", "file"])
def test_a_run_with_extra_steps_resumes_at_its_epoch(run, tmp_path, way):
    def fit(model, *more, **options):
        steps = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: [model.train_on_batch(ones(1), ones(1)) for _ in range(2)]
        )
        keeper = {
            "memory": keras.callbacks.Callback(),
            "backup": keras.callbacks.BackupAndRestore(tmp_path / "b"),
            "file": keras.callbacks.ModelCheckpoint(tmp_path / "latest.keras"),
        }[way]
        return drive(
            model, 4, 8, checkpoint(run, 4, overwrite=True), keeper, *more, steps, **options
        )

    with pytest.raises(ZeroDivisionError):
        fit(model := odometer(), keras.callbacks.LambdaCallback(lambda epoch, _: 1 / (epoch - 4)))
    before = saved(run, "file")
    if way != "memory":
        model = keras.saving.load_model(tmp_path / "latest.keras") if way == "file" else odometer()
    assert fit(model, initial_epoch=4 * (way == "file")).epoch == [4, 5, 6, 7]
    assert (saved(run, "step"), saved(run, "file")[:2]) == ([10, 18, 26, 34], before)


def test_another_callback_may_evaluate_with_the_same_callbacks(run):
    model, snapshots = odometer(), checkpoint(run, 2)
    again = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: model.evaluate(ones(1), ones(1), verbose=0, callbacks=[snapshots])
    )
    drive(model, 4, 5, snapshots, again)
    assert_snapshots(run, RATES, [10, 20])


def test_a_new_optimizer_in_mid_run_is_refused(run):
    model = odometer()

    def recompile(epoch, logs):
        model.compile("sgd", model.loss)
        model.make_train_function()

    with pytest.raises(ValueError, match="another optimizer during `fit`"):
        drive(
            model, 4, 5, checkpoint(run, 2), keras.callbacks.LambdaCallback(on_epoch_end=recompile)
        )
