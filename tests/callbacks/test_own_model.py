"""Only a run's own model resumes it, however that was kept, and through any list of callbacks."""

import json

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.callbacks.test_resuming import contents
from tests.helpers import (
    CrashError,
    assert_snapshots,
    checkpoint,
    crash_after,
    drive,
    equation_2,
    manifest,
    odometer,
    ones,
    saved,
)

RATES, STEPS = equation_2(0.1, 20, 3), [7, 14, 20]


def crashed(run, *more, after=16, model=None):
    model = model or odometer()
    with pytest.raises(CrashError):
        drive(model, 5, 4, checkpoint(run, 3), *more, crash_after(after))
    return model


def stranger(*callbacks):
    """A model of the same shape and the same start, at the count that epoch 1 ends with."""
    model = odometer()
    drive(model, 5, 1, *callbacks, y=2 * ones(5))
    return model


def test_another_model_does_not_take_a_finished_runs_snapshots_again(run):
    drive(odometer(), 5, 4, checkpoint(run, 3))
    before = contents(run)
    with pytest.raises(ValueError, match="weights that the run never saved"):
        drive(stranger(), 5, 4, checkpoint(run, 3), initial_epoch=1)
    assert contents(run) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_another_model_does_not_resume_an_unfinished_run(run, overwrite):
    crashed(run)
    before = contents(run)
    with pytest.raises(ValueError, match=r"cannot resume.*never saved"):
        drive(stranger(), 5, 4, checkpoint(run, 3, overwrite=overwrite), initial_epoch=1)
    assert contents(run) == before


@pytest.mark.parametrize("epochs", [4, 8], ids=["resume", "extension"])
def test_nor_does_a_backup_that_keras_alone_wrote(run, tmp_path, epochs):
    def backup():
        return keras.callbacks.BackupAndRestore(tmp_path / "b", delete_checkpoint=False)

    drive(odometer(), 5, 4, checkpoint(run, 3))
    before = contents(run)
    drive(odometer(), 5, epochs // 2, backup(), y=2 * ones(5))
    with pytest.raises(ValueError, match="another run"):
        drive(odometer(), 5, epochs, backup(), checkpoint(run, epochs - 1))
    assert contents(run) == before


@pytest.mark.parametrize("suffix", ["keras", "weights.h5", "h5"])
def test_any_checkpoint_of_the_run_resumes_it(run, tmp_path, suffix):
    weights_only = suffix == "weights.h5"
    path = f"{tmp_path}/{{epoch}}.{suffix}"
    crashed(run, keras.callbacks.ModelCheckpoint(path, save_weights_only=weights_only))
    model = odometer()
    model.optimizer.build(model.trainable_weights)
    model.load_weights(path.format(epoch=2))
    model.optimizer.iterations.assign(10)
    drive(model, 5, 4, checkpoint(run, 3), initial_epoch=2)
    assert_snapshots(run, RATES, STEPS)


def test_other_weights_loaded_into_the_interrupted_model_do_not_resume_it(run, tmp_path):
    stranger().save_weights(tmp_path / "other.weights.h5")
    (model := crashed(run)).load_weights(tmp_path / "other.weights.h5")
    before = contents(run)
    with pytest.raises(ValueError, match="run"):
        drive(model, 5, 4, checkpoint(run, 3))
    assert contents(run) == before


@pytest.mark.backends("tensorflow")
def test_a_checkpoint_of_tensorflows_resumes_it(run, tmp_path):
    import tensorflow as tf

    model = odometer()
    write = lambda n, _: tf.train.Checkpoint(model=model).write(f"{tmp_path}/{n}")  # noqa: E731
    crashed(run, keras.callbacks.LambdaCallback(on_epoch_end=write), model=model)
    tf.train.Checkpoint(model=(model := odometer())).read(f"{tmp_path}/2").expect_partial()
    model.optimizer.iterations.assign(15)
    drive(model, 5, 4, checkpoint(run, 3), initial_epoch=3)
    assert_snapshots(run, RATES, STEPS)


def test_a_model_saved_after_the_interruption_resumes_it(run, tmp_path):
    keras.saving.save_model(crashed(run), tmp_path / "rescued.keras")
    model = keras.saving.load_model(tmp_path / "rescued.keras")
    drive(model, 5, 4, checkpoint(run, 3), initial_epoch=3)
    assert_snapshots(run, RATES, STEPS)
    assert not (run / ".lock").exists()


def test_weights_kept_by_other_means_at_an_epochs_end_resume_it(run):
    kept = []
    keep = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: kept.append(model.get_weights()))
    crashed(run, keep, model=(model := odometer()))
    model = odometer()
    model.set_weights(kept[0])
    model.optimizer.iterations.assign(5)
    drive(model, 5, 4, checkpoint(run, 3), initial_epoch=1)
    assert_snapshots(run, RATES, STEPS)


def test_a_model_may_be_changed_between_the_calls_of_one_plan(run):
    model = odometer(ks.CosineCycles(0.1, 20, 3))
    with pytest.warns(UserWarning, match="ends at step 10"):
        drive(model, 5, 2, checkpoint(run))
    model.set_weights([ones(1)])
    drive(model, 5, 4, checkpoint(run), initial_epoch=2)
    assert saved(run, "step") == STEPS


def test_a_run_of_the_first_release_resumes_only_where_that_deletes_nothing(run, tmp_path):
    crashed(run, keras.callbacks.ModelCheckpoint(f"{tmp_path}/{{epoch}}.keras"))
    added = ("checkpoints", "settings", "dtype_policy")
    old = {key: value for key, value in manifest(run).items() if key not in added}
    (run / "manifest.json").write_text(json.dumps(old))
    with pytest.raises(ValueError, match="never saved"):
        drive(stranger(), 5, 4, checkpoint(run, 3), initial_epoch=1)
    drive(keras.saving.load_model(tmp_path / "3.keras"), 5, 4, checkpoint(run, 3), initial_epoch=3)
    assert_snapshots(run, RATES, STEPS)


def test_changed_arguments_are_obeyed(run, tmp_path):
    callback = checkpoint(run, 3, overwrite=True)
    drive(odometer(), 5, 4, callback)
    before, callback.overwrite = contents(run), False
    with pytest.raises(ValueError, match="another run"):
        drive(odometer(), 5, 4, callback)
    callback.directory, callback.num_snapshots = tmp_path / "other", 2
    drive(odometer(), 5, 4, callback)
    assert (contents(run), saved(tmp_path / "other", "step")) == (before, [10, 20])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("form", ["alone", "no history", "nested", "used again"])
def test_a_resume_through_a_callback_list(run, tmp_path, form, order):
    def listed(model, *more):
        own = [keras.callbacks.BackupAndRestore(tmp_path / "b", 2), checkpoint(run, 3)][::order]
        if form == "nested":
            return [*more, keras.callbacks.CallbackList(own)]
        return keras.callbacks.CallbackList([*own, *more], form != "no history", model=model)

    def fit(model, callbacks):
        model.history = None
        model.fit(ones(5), ones(5), 1, 4, 0, callbacks)

    crash = keras.callbacks.LambdaCallback(lambda epoch, _: epoch == 3 and crashes.pop())
    crashes, model = [], odometer()
    with pytest.raises(IndexError):
        fit(model, callbacks := listed(model, crash))
    crashes.append(None)
    fit(
        model := model if form == "used again" else odometer(),
        callbacks if form == "used again" else listed(model),
    )
    assert_snapshots(run, RATES, STEPS)
    assert not (tmp_path / "b").exists()


def test_a_setting_that_a_callback_varies_does_not_stop_a_resume(run, tmp_path):
    def script(*more):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dropout(0.1), *odometer().layers])
        model.compile("sgd", "mse")
        vary = keras.callbacks.LambdaCallback(lambda n, _: setattr(model.layers[0], "rate", n / 10))
        drive(
            model,
            5,
            4,
            keras.callbacks.BackupAndRestore(tmp_path / "b"),
            checkpoint(run, 3),
            vary,
            *more,
        )

    with pytest.raises(CrashError):
        script(crash_after(12))
    script()
    members = ks.SnapshotEnsemble.from_directory(run).members
    np.testing.assert_allclose([one.layers[0].rate for one in members], [0.1, 0.2, 0.3])
