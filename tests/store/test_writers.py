"""One run writes to a directory at a time, readers may come at any time, and a disk may fill."""

import errno
import subprocess
import sys
import threading

import keras
import pytest

import keras_snapshot as ks
from keras_snapshot.store.directory import RunDirectory
from tests.helpers import (
    ROOT,
    CrashError,
    assert_snapshots,
    checkpoint,
    crash_after,
    distance,
    drive,
    equation_2,
    manifest,
    odometer,
    saved,
)

load = ks.SnapshotEnsemble.from_directory

# It says when its second epoch begins, and waits there.
HOLDER = """
import sys, keras
from tests.helpers import checkpoint, drive, odometer
wait = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: n == 1 and input("held\\n"))
try:
    drive(odometer(), 2, 2, checkpoint(sys.argv[1], 2), wait)
except EOFError:
    print("interrupted", flush=True)
    import threading; threading.Event().wait()
"""


def at_epoch(number, task):
    return keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: n == number and task())


@pytest.mark.slow
@pytest.mark.backends("jax")  # The lock is the same on each.
def test_another_process_is_kept_out_until_its_fit_has_stopped(run):
    command = [sys.executable, "-c", HOLDER, run]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            with pytest.raises(BlockingIOError, match="Another run is writing"):
                drive(odometer(), 2, 2, checkpoint(run, 2, overwrite=True))
            assert len(load(run).members) == 1
            holder.stdin.close()
            assert holder.stdout.readline() == "interrupted\n"
            while (run / ".lock").exists():
                assert holder.poll() is None
            drive(odometer(), 3, 2, checkpoint(run, 2, overwrite=True))
        finally:
            holder.kill()
    assert saved(run, "step") == [3, 6]


@pytest.mark.parametrize("epoch", [1, 3], ids=["before a snapshot", "after one"])
def test_another_fit_of_this_process_is_kept_out(run, epoch):
    errors = []

    def intrude():
        try:
            drive(odometer(), 2, 2, checkpoint(run / ".." / run.name, 2, overwrite=True))
        except BlockingIOError as error:
            errors.append(error)

    thread = threading.Thread(target=intrude)
    other = at_epoch(epoch, lambda: (thread.start(), thread.join()))
    drive(odometer(), 2, 4, checkpoint(run, 2), other)
    assert len(errors) == 1
    assert_snapshots(run, equation_2(0.1, 8, 2), [4, 8])


def test_a_run_that_has_been_displaced_writes_no_more(run, tmp_path):
    drive(odometer(), 1, 1, checkpoint(tmp_path / "theirs", 1))

    def displace():
        for path in (tmp_path / "theirs").iterdir():
            (run / path.name).write_bytes(path.read_bytes())

    with pytest.raises(BlockingIOError, match="another run takes the directory over"):
        drive(odometer(), 2, 2, checkpoint(run, 1), at_epoch(1, displace))
    assert manifest(run) == manifest(tmp_path / "theirs")
    assert [path.name for path in run.glob("*snapshot*")] == saved(run, "file")


def test_a_reader_outlasts_a_snapshot_that_is_taken_again(run, tmp_path, monkeypatch):
    def script(*more):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        drive(odometer(), 2, 3, backup, checkpoint(run, 3), *more)

    with pytest.raises(CrashError):
        script(crash_after(4))
    fetched = RunDirectory.fetched

    def resume_first(self, name):
        monkeypatch.undo()
        script()
        return fetched(self, name)

    monkeypatch.setattr(RunDirectory, "fetched", resume_first)
    assert [distance(one) for one in load(run).members] == pytest.approx([0.15, 0.3, 0.45])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_leaves_the_earlier_snapshots_and_the_run_resumes(run, tmp_path):
    def script(*more):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        drive(odometer(), 2, 3, backup, checkpoint(run, 3), *more)

    def fill():
        (run / ".partial-manifest.json").symlink_to("/dev/full")

    with pytest.raises(OSError, match="Snapshot 2 could not be saved") as caught:
        script(at_epoch(1, fill))
    assert caught.value.errno == errno.ENOSPC
    assert len(load(run).members) == 1
    script()
    assert_snapshots(run, equation_2(0.1, 6, 3), [2, 4, 6])
    assert len(list(run.iterdir())) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_directory_that_cannot_be_written_fails_before_the_first_step():
    model = odometer()
    with pytest.raises(OSError, match="cannot be written to '/proc/run'"):
        drive(model, 2, 2, checkpoint("/proc/run", 2))
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize("hook", ["save_own_variables", "save_assets"])
def test_a_layer_that_cannot_save_itself_fails_before_the_first_step(run, hook):
    broken = type("Broken", (keras.layers.Identity,), {hook: lambda self, _: 1 / 0})
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), broken(name="mine")])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"state of 'mine'.*ZeroDivisionError"):
        drive(model, 2, 2, checkpoint(run, 2))
    assert int(model.optimizer.iterations) == 0


def test_a_url_in_a_path_object_is_not_taken_for_a_local_directory(tmp_path):
    with pytest.raises(ValueError, match="lost a slash"):
        checkpoint(type(tmp_path)("s3://bucket/run"))
