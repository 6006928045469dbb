"""`EnsembleCheckpoint` goes on with its own run, and leaves any other alone."""

import keras
import numpy as np
import pytest
from keras import callbacks

import keras_snapshot as ks
from keras_snapshot.__main__ import describe_run
from keras_snapshot.store.directory import RunDirectory
from tests.helpers import (
    CrashError,
    assert_close,
    checkpoint,
    crash_after,
    fit_noisy,
    keeper,
    manifest,
    noisy,
    noisy_model,
    saved,
)


@pytest.mark.parametrize(("save_freq", "restart"), [("epoch", "all"), (3, None)])
def test_a_restored_run_ends_with_the_weights_of_an_unbroken_one(
    run, tmp_path, monkeypatch, save_freq, restart
):
    # Which windows reach the directory before a crash otherwise depends on the machine's load.
    monkeypatch.setattr("keras_snapshot.callbacks.best_ensemble.Allowance.allows", lambda *_: True)

    def script(directory, *others):
        keras.utils.set_random_seed(0)
        backup = callbacks.BackupAndRestore(tmp_path / "backup", save_freq)
        ours = keeper(directory, restart=restart, overwrite=True)
        return fit_noisy(noisy_model(keras.optimizers.Adam(0.2)), 9, backup, ours, *others)

    unbroken = script(tmp_path / "unbroken")
    with pytest.raises(CrashError):
        script(run, crash_after(28))
    before = manifest(run)
    resumed = script(run)
    assert resumed.history["val_loss"] == unbroken.history["val_loss"][5:]
    assert_close(resumed.model.get_weights(), unbroken.model.get_weights(), atol=0)
    assert (manifest(run)["run_id"], manifest(run)["status"]) == (before["run_id"], "finished")
    assert manifest(run)["selection"]["score"] <= min(unbroken.history["val_loss"])


@pytest.mark.parametrize(
    ("epochs", "options"), [(6, {}), (1, {"validation_data": None, "validation_batch_size": None})]
)
def test_a_resume_with_no_steps_left_makes_the_final_choice(run, tmp_path, epochs, options):
    def crash(epoch, _):
        if epoch + 1 == epochs:
            raise CrashError

    def script(*others):
        backup = callbacks.BackupAndRestore(tmp_path / "backup")
        return fit_noisy(noisy_model(), epochs, backup, keeper(run), *others, **options).model

    with pytest.raises(CrashError):
        script(callbacks.LambdaCallback(on_epoch_end=crash))
    model, ensemble = script(), ks.SnapshotEnsemble.from_directory(run)
    own, ours = (one.evaluate(*noisy(1000, seed=1), 500, verbose=0) for one in (model, ensemble))
    assert ours <= own + 1e-6
    selection = manifest(run)["selection"]
    if not options:
        assert [selection["model_score"], selection["score"]] == pytest.approx([own, ours], 1e-5)
        assert selection["temperatures"]


def test_a_further_fit_of_the_same_model_adds_to_the_run(run):
    fit_noisy(model := noisy_model(), 5, keeper(run))
    before = manifest(run)
    model.compile(keras.optimizers.SGD(50.0), "sparse_categorical_crossentropy")  # Which ruins it.
    fit_noisy(model, 2, keeper(run))
    assert manifest(run)["run_id"] == before["run_id"]
    assert manifest(run)["selection"]["score"] <= before["selection"]["score"] + 1e-6
    assert f"{saved(run, 'weight')[0]:.3g}" in describe_run(RunDirectory(run)).splitlines()[3]


@pytest.mark.parametrize("options", [{}, {"monitor": "mae"}, {"restart": 1}])
def test_a_further_fit_with_no_finite_score_leaves_the_ensemble(run, capsys, options):
    def members():
        return [(one["file"], one["weight"]) for one in manifest(run)["snapshots"] if one["weight"]]

    model, (x, y) = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), noisy(40)
    model.compile("sgd", "mse", metrics=["mae"])
    model.fit(x, y, validation_data=(x, y), verbose=0, callbacks=[keeper(run)])
    before, best = members(), keeper(run, verbose=1, **options)
    model.fit(x, y, epochs=2, validation_data=(x, y * 1e30), verbose=0, callbacks=[best])
    assert members() == before
    assert "not finite for your model" in capsys.readouterr().out


def test_a_further_fit_that_freezes_a_regularized_layer_has_the_score_that_it_records(run):
    hidden, head = keras.layers.Dense(8, kernel_regularizer="l2"), keras.layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((4,)), hidden, head])
    for rate in (0.3, 30.0):  # The second ruins it.
        model.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy")
        fit_noisy(model, 2, keeper(run))
        hidden.trainable = False
    loss = ks.SnapshotEnsemble.from_directory(run).evaluate(*noisy(1000, 1), 500, verbose=0)
    assert loss == pytest.approx(manifest(run)["selection"]["score"], abs=1e-5)


def test_a_further_fit_with_fewer_members_keeps_the_best_earlier_one(run):
    keras.utils.set_random_seed(0)
    data = noisy(30, seed=1)
    fit_noisy(model := noisy_model(), 5, keeper(run), validation_data=data)
    members = ks.SnapshotEnsemble.from_directory(run).members
    assert members[1:]
    least = min(
        -np.log(one.predict_on_batch(data[0])[range(30), data[1]]).mean() for one in members
    )
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    fit_noisy(model, 2, keeper(run, max_members=1), validation_data=data)
    assert ks.SnapshotEnsemble.from_directory(run).evaluate(*data, verbose=0) <= least + 1e-5


@pytest.mark.backends("torch")
def test_a_wrapped_module_is_known_again_once_it_has_trained(run):
    import torch

    def build():
        wrapped = keras.layers.TorchModuleWrapper(torch.nn.Linear(4, 8), output_shape=(None, 8))
        model = keras.Sequential([keras.Input((4,)), wrapped, keras.layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    model, control = build(), build()
    control.set_weights(model.get_weights())
    for _ in range(2):
        fit_noisy(model, 2, keeper(run, save_weights_only=True))
        fit_noisy(control, 2)
    np.testing.assert_equal(model.get_weights(), control.get_weights())
    loss = ks.SnapshotEnsemble.from_directory(run, model=build).evaluate(*noisy(1000, 1), verbose=0)
    assert loss == pytest.approx(manifest(run)["selection"]["score"], abs=1e-5)


def test_a_checkpoint_of_the_run_resumes_it_and_another_model_does_not(run, tmp_path):
    path = tmp_path / "last.keras"
    with pytest.raises(CrashError):
        fit_noisy(noisy_model(), 5, keeper(run), callbacks.ModelCheckpoint(path), crash_after(12))
    before = manifest(run)
    with pytest.raises(ValueError, match=r"cannot resume.*never saved"):
        fit_noisy(noisy_model(), 5, keeper(run, overwrite=True), initial_epoch=2)
    assert manifest(run) == before
    fit_noisy(keras.saving.load_model(path), 5, keeper(run), initial_epoch=2)
    assert manifest(run)["run_id"] == before["run_id"]


def test_another_run_needs_overwrite(run):
    fit_noisy(noisy_model(), 2, keeper(run))
    before = manifest(run)
    for other in (keeper(run), checkpoint(run, 2)):
        with pytest.raises(ValueError, match=r"another run.*overwrite=True"):
            fit_noisy(noisy_model(), 2, other)
    with pytest.raises(ValueError, match="another run"), ks.SnapshotWriter(run, resume=True):
        pass
    assert manifest(run) == before
    fit_noisy(noisy_model(), 2, keeper(run, overwrite=True))
    assert not list(run.glob(f"*{before['run_id']}*"))


def test_the_lock_is_held_while_it_trains(run):
    def intrude(epoch, logs):
        with pytest.raises(BlockingIOError), ks.SnapshotWriter(run, overwrite=True):
            pass

    fit_noisy(noisy_model(), 1, keeper(run), callbacks.LambdaCallback(on_epoch_end=intrude))
    assert not (run / ".lock").exists()


def test_a_bucket_holds_a_run_of_weights_alone(tmp_path):
    url, model = f"memory://{tmp_path.name}/run", noisy_model()
    for _ in range(2):
        fit_noisy(model, 3, keeper(url, save_weights_only=True))
    ensemble = ks.SnapshotEnsemble.from_directory(url, model=model)
    assert len(RunDirectory(url).names()) == len(ensemble.members) + 1


def test_members_keep_their_own_values_of_a_layer_that_is_frozen_later(run):
    fit_noisy(model := noisy_model(), 5, keeper(run))
    model.layers[0].trainable = False
    model.compile(keras.optimizers.SGD(5.0), "sparse_categorical_crossentropy")
    fit_noisy(model, 2, keeper(run))
    found = ks.SnapshotEnsemble.from_directory(run).evaluate(*noisy(1000, 1), 500, verbose=0)
    assert manifest(run)["selection"]["score"] == pytest.approx(found, rel=1e-5)


def test_a_fit_without_validation_data_does_not_replace_a_validated_ensemble(run):
    fit_noisy(model := noisy_model(), 2, keeper(run))
    before = manifest(run)
    with pytest.raises(ValueError, match="was chosen on validation data"):
        fit_noisy(model, 2, keeper(run), validation_freq=3)
    assert manifest(run) == before


def test_a_backup_at_an_epochs_last_batch_does_not_skip_its_validation(run, tmp_path):
    def script(*others):
        backup = callbacks.BackupAndRestore(tmp_path / "backup", save_freq=5)
        return fit_noisy(noisy_model(), 4, backup, keeper(run), *others)

    with pytest.raises(CrashError):
        script(crash_after(10))
    assert script().epoch == [1, 2, 3]
