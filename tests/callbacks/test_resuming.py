"""A resume is told from a new run, and another run's snapshots are safe."""

import keras
import pytest

import keras_snapshot as ks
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
    opened,
    saved,
)


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def script(run, *, rate=0.1, backup_first=True, save_freq="epoch", crash=None, **options):
    backup = keras.callbacks.BackupAndRestore(run.with_name("backup"), save_freq)
    callbacks = [backup, checkpoint(run, 4, **options)][:: 1 if backup_first else -1]
    if crash is None:
        return drive(odometer(rate), 5, 4, *callbacks)
    with pytest.raises(CrashError):
        drive(odometer(rate), 5, 4, *callbacks, crash_after(crash))


@pytest.mark.parametrize("backup_first", [True, False])
@pytest.mark.parametrize("rate", [0.1, ks.CosineCycles(0.1, 20, 4)], ids=["float", "schedule"])
@pytest.mark.parametrize("overwrite", [True, False])
def test_a_resumed_run_equals_an_unbroken_one(run, backup_first, rate, overwrite):
    options = {"rate": rate, "backup_first": backup_first, "overwrite": overwrite}
    script(run, crash=12, **options)
    before = manifest(run)["snapshots"]
    script(run, **options)
    assert_snapshots(run, equation_2(0.1, 20, 4), [5, 10, 15, 20])
    assert manifest(run)["snapshots"][:2] == before


@pytest.mark.parametrize("crash", [7, 15, 20])
def test_a_resume_from_a_backup_by_step(run, crash):
    script(run, save_freq=1, crash=crash)
    script(run, save_freq=1)
    assert_snapshots(run, equation_2(0.1, 20, 4), [5, 10, 15, 20])


def test_snapshots_beyond_the_backup_are_taken_again(run):
    script(run, crash=15)  # After the third snapshot, and before its epoch's backup.
    assert saved(run, "step") == [5, 10, 15]
    before = saved(run, "file")
    script(run, crash=1)
    assert saved(run, "file") == before
    script(run)
    assert saved(run, "file")[2] != before[2]
    assert set(contents(run)) == {"manifest.json", *saved(run, "file")}
    assert_snapshots(run, equation_2(0.1, 20, 4), [5, 10, 15, 20])


def test_a_resume_before_any_snapshot_keeps_its_start(run, tmp_path):
    def fine_tune(*more):
        model = odometer()
        drive(model, 3, 1)
        model.set_weights([ones(1) * 0])
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        drive(model, 2, 6, backup, checkpoint(run, 2), *more)

    with pytest.raises(CrashError):
        fine_tune(crash_after(5))
    assert saved(run, "step") == []
    fine_tune()
    assert_snapshots(run, equation_2(0.1, 12, 2), [9, 15], first_step=3)


def test_a_resume_from_a_model_saved_in_mid_run(run, tmp_path):
    latest = keras.callbacks.ModelCheckpoint(tmp_path / "latest.keras")
    with pytest.raises(CrashError):
        drive(odometer(), 5, 4, latest, checkpoint(run, 3), crash_after(13))
    model = keras.saving.load_model(tmp_path / "latest.keras")
    drive(model, 5, 4, checkpoint(run, 3), initial_epoch=2)
    assert_snapshots(run, equation_2(0.1, 20, 3), [7, 14, 20])


def test_a_new_model_is_refused_and_nothing_changes(run):
    script(run)
    before = contents(run)
    with pytest.raises(ValueError, match=r"another run.*overwrite=True"):
        script(run)
    assert contents(run) == before


def test_a_finished_run_is_not_resumed(run):
    model = odometer()
    drive(model, 4, 2, checkpoint(run, 2))
    with pytest.raises(ValueError, match="that run has finished"):
        drive(model, 4, 2, checkpoint(run, 2))


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_changed_plan_is_refused(run, overwrite):
    script(run, crash=12)
    before, backup = contents(run), keras.callbacks.BackupAndRestore(run.with_name("backup"))
    with pytest.raises(ValueError, match=r"\[5, 10, 15, 20\] then.*back as they were"):
        drive(odometer(), 5, 6, backup, checkpoint(run, 4, overwrite=overwrite))
    assert contents(run) == before


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("rate", [0.1, ks.CosineCycles(0.1, 20, 4)], ids=["float", "schedule"])
def test_a_lost_count_is_refused_with_a_fix_that_works(run, rate, count, overwrite):
    script(run, rate=rate, crash=12)
    before, model = contents(run), odometer(rate)
    model.set_weights(opened(run)[-1].get_weights())
    model.optimizer.iterations.assign(count)
    with pytest.raises(ValueError, match=r"lost its count.*iterations\.assign\(10\)"):
        drive(model, 5, 4, checkpoint(run, 4, overwrite=overwrite), initial_epoch=2)
    assert contents(run) == before
    model.optimizer.iterations.assign(10)
    drive(model, 5, 4, checkpoint(run, 4), initial_epoch=2)
    assert_snapshots(run, equation_2(0.1, 20, 4), [5, 10, 15, 20])


def test_another_architecture_is_refused(run):
    script(run, crash=12)
    other = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    other.compile(keras.optimizers.SGD(0.1), odometer().loss)
    drive(other, 5, 2)
    with pytest.raises(ValueError, match=r"use_bias of .* is True, not False"):
        drive(other, 5, 4, checkpoint(run, 4), initial_epoch=2)


def test_overwriting_removes_only_the_runs_own_files(run):
    script(run)
    mine = {"notes.txt": b"a", "snapshot-01.keras": b"b", "snapshot-01-abc.keras": b"c"}
    for name, content in mine.items():
        (run / name).write_bytes(content)
    drive(odometer(), 4, 1, checkpoint(run, 2, overwrite=True))
    assert set(contents(run)) == {"manifest.json", *saved(run, "file"), *mine}
    assert_snapshots(run, equation_2(0.1, 4, 2), [2, 4])


def test_a_refused_fit_overwrites_nothing(run):
    script(run)
    before = contents(run)
    with pytest.raises(ValueError, match="cannot hold 6 cycles"):
        drive(odometer(), 5, 2, checkpoint(run, 6, overwrite=True))
    assert contents(run) == before


def test_a_run_with_no_snapshot_gives_way(run):
    script(run, crash=2)
    drive(odometer(), 4, 1, checkpoint(run, 2))
    assert_snapshots(run, equation_2(0.1, 4, 2), [2, 4])


def test_another_warmed_up_model_does_not_resume_a_run(run):
    script(run)
    before, other = contents(run), odometer()
    drive(other, 5, 2)
    with pytest.raises(ValueError, match="initial_epoch=2"):
        drive(other, 5, 4, checkpoint(run, 4))
    assert contents(run) == before


@pytest.mark.parametrize("epochs", [1, 4])
def test_an_interrupted_cell_that_is_run_again_finishes_its_run(run, epochs):
    model, batches = odometer(), 20 // epochs
    with pytest.raises(CrashError):
        drive(model, batches, epochs, checkpoint(run, 4, overwrite=True), crash_after(18))
    drive(model, batches, epochs, checkpoint(run, 4, overwrite=True))
    assert_snapshots(run, equation_2(0.1, 20, 4), [5, 10, 15, 20])
    assert int(model.optimizer.iterations) == 20


def test_a_warmed_up_model_does_not_resume_a_run_that_never_got_as_far(run):
    script(run, crash=2)
    model = odometer()
    drive(model, 5, 2)
    model.set_weights([ones(1) * 0])
    drive(model, 5, 4, checkpoint(run, 4))
    assert_snapshots(run, equation_2(0.1, 20, 4), [15, 20, 25, 30], first_step=10)


def test_a_fit_whose_first_step_fails_overwrites_nothing(run):
    script(run)
    before, model = contents(run), odometer()

    def fail(*_):
        raise CrashError

    model.train_step = fail
    with pytest.raises(CrashError):
        drive(model, 5, 2, checkpoint(run, overwrite=True))
    assert contents(run) == before


@pytest.mark.parametrize("inside", [".", "snapshots"])
def test_a_backup_that_would_delete_the_run_is_refused(run, inside):
    with pytest.raises(ValueError, match="a directory of its own"):
        drive(odometer(), 5, 1, keras.callbacks.BackupAndRestore(run), checkpoint(run / inside))
    drive(odometer(), 5, 1, keras.callbacks.BackupAndRestore(run / "backup"), checkpoint(run))
    assert len(saved(run, "file")) == 5


def test_another_model_at_the_same_count_is_not_the_interrupted_one(run):
    script(run, crash=12)
    other = odometer()
    drive(other, 4, 3)
    with pytest.raises(ValueError, match="another run"):
        drive(other, 5, 4, checkpoint(run, 4))


def test_an_interrupted_cell_with_its_own_steps_finishes_its_run(run):
    model, steps = odometer(), [7, 20]
    with pytest.raises(CrashError):
        drive(model, 5, 4, checkpoint(run, save_at_steps=steps), crash_after(12))
    drive(model, 5, 4, checkpoint(run, save_at_steps=steps))
    assert (saved(run, "epoch"), int(model.optimizer.iterations)) == ([2, 4], 20)


def test_a_last_snapshot_that_failed_is_saved_when_the_cell_runs_again(run):
    model = odometer()

    def break_saving(epoch, logs):
        if epoch == 3:
            model.save = None

    with pytest.raises(TypeError):
        drive(model, 5, 4, checkpoint(run, 4), keras.callbacks.LambdaCallback(break_saving))
    del model.save
    drive(model, 5, 4, checkpoint(run, 4))
    assert_snapshots(run, equation_2(0.1, 20, 4), [5, 10, 15, 20])
    assert saved(run, "epoch") == [1, 2, 3, 4]


def test_a_changed_plan_is_refused_by_hand_too(run):
    model = odometer()
    with pytest.raises(CrashError):
        drive(model, 5, 4, checkpoint(run, 4), crash_after(10))
    with pytest.raises(ValueError, match="back as they were"):
        drive(model, 5, 6, checkpoint(run, 4, overwrite=True), initial_epoch=2)


def test_damage_is_not_trained_over_in_silence(run):
    script(run, crash=12)
    (run / saved(run, "file")[0]).unlink()
    with pytest.warns(UserWarning, match=f"has lost.*{saved(run, 'file')[0]}"):
        script(run)
    (run / "manifest.json").unlink()
    with pytest.raises(ValueError, match=r"snapshots but no manifest\.json"):
        script(run, overwrite=True)
