"""A script with BackupAndRestore, stopped anywhere and started again, repeats an unbroken run."""

import contextlib
import json

import keras
import numpy as np
import pytest

from tests.helpers import (
    CrashError,
    assert_snapshots,
    blobs,
    checkpoint,
    classifier,
    cosines,
    crash_after,
    drive,
    manifest,
    odometer,
    ones,
    opened,
    saved,
)


def script(folder, *, crash=None, save_freq=1, execution=1, accumulation=None, endless=False):
    """Four epochs of five batches, each of which moves the weights in its own way."""
    keras.utils.set_random_seed(0)
    model, (x, y) = classifier(), blobs(20)
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9, gradient_accumulation_steps=accumulation)
    model.compile(optimizer, "sparse_categorical_crossentropy", steps_per_execution=execution)
    data = {"x": x, "y": y, "batch_size": 4}
    if endless:
        data = {"x": ((x[i % 6 :][:9], y[i % 6 :][:9]) for i in range(99)), "steps_per_epoch": 6}
    callbacks = [
        keras.callbacks.BackupAndRestore(folder / "backup", save_freq),
        checkpoint(folder / "run", 5, reinitialize=1),
        *([crash_after(crash)] if crash else []),
    ]
    with pytest.raises(CrashError) if crash else contextlib.nullcontext():
        model.fit(**data, epochs=4, shuffle=False, verbose=0, callbacks=callbacks)
    return model


@pytest.mark.parametrize(
    ("options", "crashes"),
    [
        ({"save_freq": 3}, [7, 4, 4]),
        ({"save_freq": 1}, [5, 15]),
        ({"save_freq": "epoch"}, [4, 3]),
        ({"execution": 2}, [1, 4, 2]),
        ({"execution": 2, "endless": True}, [4, 4]),
        ({"accumulation": 2}, [7, 6]),
    ],
    ids=["by step", "at epochs' ends", "before a backup", "executions", "endless", "accumulation"],
)
def test_every_weight_repeats(tmp_path, options, crashes):
    unbroken = script(tmp_path / "a", **options)
    for crash in crashes:
        script(tmp_path / "b", crash=crash, **options)
    resumed = script(tmp_path / "b", **options)
    runs = tmp_path / "a/run", tmp_path / "b/run"
    for field in ("cycle", "step", "epoch"):
        assert saved(runs[0], field) == saved(runs[1], field)
    pairs = list(zip(*map(opened, runs), strict=True))
    assert len(pairs) == 5
    for one, other in pairs if crashes == [5, 15] else [*pairs, (unbroken, resumed)]:
        for expected, found in zip(one.get_weights(), other.get_weights(), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-6)
    assert not (tmp_path / "b/backup").exists()


def test_a_backup_whose_epoch_is_stale_resumes_by_its_count(tmp_path):
    script(tmp_path, crash=13)
    (tmp_path / "backup/training_metadata.json").write_text(json.dumps({"epoch": 0, "batch": 0}))
    assert int(script(tmp_path).optimizer.iterations) == 20
    assert saved(tmp_path / "run", "epoch") == [1, 2, 3, 4, 4]


def test_a_backup_that_fails_half_way_leaves_the_last_one(run, tmp_path):
    model = odometer()

    def fail(filepath, **_):
        with open(filepath, "w") as file:
            file.write("half")
        raise CrashError

    def fill_disk(*_):
        model.save_weights = fail

    def callbacks():
        return keras.callbacks.BackupAndRestore(tmp_path / "backup"), checkpoint(run, 2)

    with pytest.raises(CrashError):
        drive(model, 2, 4, *callbacks(), keras.callbacks.LambdaCallback(on_epoch_end=fill_disk))
    assert drive(odometer(), 2, 4, *callbacks()).epoch == [1, 2, 3]


def test_a_later_fit_does_not_begin_at_the_restored_epoch(tmp_path):
    script(tmp_path, crash=13)
    assert script(tmp_path).fit(*blobs(), epochs=3, verbose=0).epoch == [0, 1, 2]


def kept_backup(folder, run="run", epochs=4, count=2, rate=0.1, crash=None, save_freq="epoch"):
    backup = keras.callbacks.BackupAndRestore(folder / "b", save_freq, delete_checkpoint=False)
    callbacks = [backup, checkpoint(folder / run, count), *([crash_after(crash)] if crash else [])]
    with pytest.raises(CrashError) if crash else contextlib.nullcontext():
        drive(odometer(rate), 2, epochs, *callbacks)


@pytest.mark.parametrize("other", ["finished", "new"])
def test_the_backup_of_another_run_is_refused(tmp_path, other):
    drive(odometer(), 2, 4, checkpoint(tmp_path / "finished", 2))
    before = manifest(tmp_path / "finished")
    kept_backup(tmp_path, crash=5)
    with pytest.raises(ValueError, match="a backup of another run"):
        kept_backup(tmp_path, other)
    assert manifest(tmp_path / "finished") == before


@pytest.mark.parametrize("change", [{"rate": 0.01}, {"epochs": 2}], ids=str)
def test_a_change_that_the_backup_would_hide_is_refused(tmp_path, change):
    kept_backup(tmp_path, crash=7)
    with pytest.raises(ValueError, match="back as they were"):
        kept_backup(tmp_path, **change)
    kept_backup(tmp_path)
    assert_snapshots(tmp_path / "run", cosines(0.1, [4, 4]), [4, 8])


@pytest.mark.parametrize("save_freq", [2, 3])
def test_a_kept_backup_by_step_extends_its_run_at_a_new_rate(tmp_path, save_freq):
    kept_backup(tmp_path, save_freq=save_freq)
    kept_backup(tmp_path, save_freq=save_freq, epochs=6, count=3, rate=0.05)
    assert_snapshots(tmp_path / "run", cosines(0.1, [4, 4]) + cosines(0.05, [4]), [4, 8, 12])


@pytest.mark.parametrize("in_memory", [False, True])
def test_under_loss_scaling_the_steps_repeat(tmp_path, in_memory):
    def scaled():  # Its first steps overflow, and are skipped.
        inner = keras.optimizers.SGD(0.1)
        return odometer(keras.optimizers.LossScaleOptimizer(inner, initial_scale=2.0**127))

    def fit(model, name, *more):
        backup = [] if in_memory else [keras.callbacks.BackupAndRestore(tmp_path / "b", 4)]
        drive(model, 5, 4, *backup, checkpoint(tmp_path / name, 2), *more, y=8 * ones(5))

    fit(scaled(), "unbroken")
    with pytest.raises(CrashError):
        fit(model := scaled(), "resumed", crash_after(14))
    fit(model if in_memory else scaled(), "resumed")
    assert saved(tmp_path / "resumed", "step") == saved(tmp_path / "unbroken", "step") == [10, 17]
