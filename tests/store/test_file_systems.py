"""Names, file systems and uploads that are not quite what they seem."""

import errno
import os
import shutil
import sys
import uuid

import fsspec
import keras
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import keras_snapshot as ks
from keras_snapshot.store import locks
from tests.helpers import (
    CAN_EXPORT,
    CrashError,
    assert_close,
    assert_snapshots,
    blobs,
    checkpoint,
    classifier,
    crash_after,
    distance,
    drive,
    equation_2,
    odometer,
    saved,
)

load = ks.SnapshotEnsemble.from_directory
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
RATES, STEPS, X = equation_2(0.1, 8, 4), [2, 4, 6, 8], blobs()[0]


def script(run, backup, *more, **options):
    backup = keras.callbacks.BackupAndRestore(backup, **options)
    drive(odometer(), 2, 4, backup, checkpoint(run, 4), *more)


def crashed(run, backup, after=5):
    with pytest.raises(CrashError):
        script(run, backup, crash_after(after))


@posix
@pytest.mark.parametrize("prefix", ["", "file://{}/", "memory://{}/"])
@pytest.mark.parametrize("name", ["mlp::{}", "{}::mlp", "a#{}", "a?{}"])
def test_two_names_never_reach_one_directory(tmp_path, monkeypatch, prefix, name):
    monkeypatch.chdir(tmp_path)
    names = [prefix.format(tmp_path) + name.format(own) for own in "xy"]
    for rate, directory in zip((0.1, 0.2), names, strict=True):
        drive(odometer(rate), 1, 1, checkpoint(directory, 1, overwrite=True))
    assert [distance(load(one).members[0]) for one in names] == pytest.approx([0.1, 0.2])


def test_a_url_whose_driver_drops_part_of_the_name_is_refused():
    class Trimming(MemoryFileSystem):
        protocol = "trimming"

        @classmethod
        def _strip_protocol(cls, path):
            return path.split("://")[-1].split("#")[0]

    fsspec.register_implementation("trimming", Trimming, clobber=True)
    with pytest.raises(ValueError, match="reach the same directory"):
        checkpoint("trimming://runs/a#1")


@posix
def test_a_tilde_is_the_home_directory_everywhere(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "notes.txt").write_text("mine")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    crashed("~/run", "~/backup")
    assert (home / "backup/latest.weights.h5").exists()
    script("~/run", "~/backup")
    assert_snapshots(home / "run", RATES, STEPS)
    ensemble = ks.SnapshotEnsemble.from_files(
        [f"~/run/{name}" for name in saved(home / "run", "file")]
    )
    load("~/run").save("~/e.keras")
    ensemble.save_weights("~/e.weights.h5")
    ensemble.load_weights("~/e.weights.h5")
    ks.average_weights(ensemble, X[:, :1]).save("~/n.keras")
    if CAN_EXPORT:
        ensemble.export("~/served", verbose=False)
    expected = {"notes.txt", "run", "e.keras", "e.weights.h5", "n.keras", *["served"] * CAN_EXPORT}
    assert (os.listdir(tmp_path), set(os.listdir(home))) == (["home"], expected)


def test_only_the_backups_own_files_are_deleted(run, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "notes.txt").write_text("mine")
    script(run, work)
    assert os.listdir(work) == ["notes.txt"]


@pytest.mark.parametrize("how", ["raises", "keeps the old file"])
def test_a_rename_that_does_not_replace_is_refused_at_the_start(how):
    class Share(MemoryFileSystem):
        protocol = name = f"share{uuid.uuid4().hex}"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.split("://")[-1])

        def mv(self, source, target):
            if not self.exists(target):
                super().mv(source, target)
            elif how == "raises":
                raise FileExistsError(target)

    fsspec.register_implementation(Share.name, Share)
    model = odometer()
    with pytest.raises(OSError, match="a rename there does not replace"):
        drive(model, 2, 2, checkpoint(f"{Share.name}://{Share.name}/run", 2))
    assert int(model.optimizer.iterations) == 0
    assert not Share().find(Share.name)


@posix
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_without_flock_a_run_trains_and_a_killed_writer_gives_way(run, tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.05)
    crashed(run, tmp_path / "b")
    for lock in list(locks._held.values()):
        lock.release()
    (run / ".lock").write_text("of a process that was killed")
    script(run, tmp_path / "b")
    assert_snapshots(run, RATES, STEPS)
    assert len(load(run).members) == 4


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("step", ["save_weights", "upload"])
def test_an_interrupted_backup_to_a_url_keeps_the_last_one(run, monkeypatch, step):
    import tensorflow as tf

    url = f"ram://{uuid.uuid4().hex}/backup"

    def half(path):
        with tf.io.gfile.GFile(path, "w") as file:
            file.write("half")
        raise KeyboardInterrupt

    def interrupt(epoch, logs):
        if epoch == 2 and step == "upload":
            monkeypatch.setattr("keras.src.utils.file_utils.copy", lambda _, path: half(path))
        elif epoch == 2:
            monkeypatch.setattr(
                keras.Model, "save_weights", lambda _, filepath, **__: half(filepath)
            )

    with pytest.raises(KeyboardInterrupt):
        script(run, url, keras.callbacks.LambdaCallback(interrupt))
    monkeypatch.undo()
    script(run, url)
    assert_snapshots(run, RATES, STEPS)


@posix
@pytest.mark.parametrize("what", ["ensemble", "uncertainty", "network", "export"])
def test_a_save_that_fails_keeps_the_old_file(tmp_path, what):
    import resource

    if what == "export" and not CAN_EXPORT:
        pytest.skip("needs TensorFlow")
    ensemble = ks.SnapshotEnsemble([classifier()] * 2)
    write, name = {
        "ensemble": lambda: (ensemble.save, "a.keras"),
        "uncertainty": lambda: (ensemble.with_uncertainty().save, "a.keras"),
        "network": lambda: (ks.average_weights(ensemble, X).save, "a.keras"),
        "export": lambda: (lambda path: ensemble.export(path, verbose=False), "served"),
    }[what]()

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    write(tmp_path / name)
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(map(len, before.values())) // 2, limits[1]))
    try:
        with pytest.raises(Exception, match=r"(?i)too large"):
            write(tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before


def test_weights_that_fail_half_way_keep_the_old_file(tmp_path):
    ensemble, path = ks.SnapshotEnsemble([classifier()]), tmp_path / "a.weights.h5"
    ensemble.save_weights(path)
    before = path.read_bytes()
    ensemble.members[0].layers[-1].save_own_variables = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        ensemble.save_weights(path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, [path.name])


def test_a_save_goes_through_a_link_and_asks_before_it_overwrites(tmp_path, monkeypatch):
    old, new = (ks.SnapshotEnsemble([classifier()]) for _ in range(2))
    old.save(tmp_path / "real.keras")
    (link := tmp_path / "link.keras").symlink_to(tmp_path / "real.keras")
    for answer, expected in (("n", old), ("y", new)):
        monkeypatch.setattr("builtins.input", lambda _, answer=answer: answer)
        new.save(link, overwrite=False)
        found = keras.saving.load_model(tmp_path / "real.keras").predict(X, verbose=0)
        assert_close(found, expected.predict(X, verbose=0))


@pytest.mark.parametrize(
    "damage", [os.remove, lambda path: os.truncate(path, 10)], ids=["lost", "cut"]
)
@pytest.mark.parametrize("after", [5, 6], ids=["at the backup", "beyond it"])
def test_a_resume_takes_a_lost_snapshot_again(run, tmp_path, damage, after):
    crashed(run, tmp_path / "b", after)
    damage(run / saved(run, "file")[-1])
    script(run, tmp_path / "b")
    assert_snapshots(run, RATES, STEPS)
    assert len(load(run).members) == 4
    assert all("loss" in metrics for metrics in saved(run, "metrics"))


def test_a_finished_run_takes_its_lost_last_snapshot_again(run, tmp_path):
    script(run, tmp_path / "b", delete_checkpoint=False)
    os.remove(run / saved(run, "file")[-1])
    script(run, tmp_path / "b", delete_checkpoint=False)
    assert_snapshots(run, RATES, STEPS)


@pytest.mark.parametrize("manifest_is", ["old", "missing", "cut short", "empty"])
def test_the_backup_knows_the_snapshots_that_a_lost_manifest_listed(run, tmp_path, manifest_is):
    crashed(run, tmp_path / "b", after=3)
    shutil.copy(run / "manifest.json", tmp_path)
    crashed(run, tmp_path / "b", after=5)
    os.remove(run / "manifest.json")
    if manifest_is == "old":
        shutil.copy(tmp_path / "manifest.json", run)
    elif manifest_is != "missing":
        start = (tmp_path / "manifest.json").read_text()[: 300 * (manifest_is != "empty")]
        (run / "manifest.json").write_text(start)
    script(run, tmp_path / "b")
    assert_snapshots(run, RATES, STEPS)


def test_a_snapshot_that_cannot_be_taken_again_is_named(run, tmp_path):
    crashed(run, tmp_path / "b", after=3)
    shutil.copytree(run, tmp_path / "uploaded")
    crashed(run, tmp_path / "b", after=5)
    shutil.rmtree(run)
    shutil.copytree(tmp_path / "uploaded", run)
    with pytest.warns(UserWarning, match=r"has no snapshots \[2\]"):
        script(run, tmp_path / "b")
    assert_snapshots(run, RATES, [2, 6, 8])


def test_an_earlier_snapshot_that_was_cut_short_is_named(run, tmp_path):
    crashed(run, tmp_path / "b")
    os.truncate(run / saved(run, "file")[0], 10)
    with pytest.warns(UserWarning, match=f"has lost.*{saved(run, 'file')[0]}"):
        script(run, tmp_path / "b")


def test_a_second_backup_serves_when_the_first_was_cut_short(run, tmp_path):
    def callbacks():
        return checkpoint(run, 4), keras.callbacks.BackupAndRestore(tmp_path / "b", "epoch", True)

    with pytest.raises(CrashError):
        drive(odometer(), 2, 4, *callbacks(), crash_after(5))
    os.truncate(tmp_path / "b/latest.weights.h5", 100)
    assert drive(odometer(), 2, 4, *callbacks()).epoch == [1, 2, 3]
    assert_snapshots(run, RATES, STEPS)


def test_a_backup_directory_that_cannot_be_written_fails_before_the_first_step(run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Give BackupAndRestore another directory"):
        script(run, tmp_path / "file/b")
    assert not run.exists()


@posix
def test_two_dots_after_a_link_lead_where_the_system_says(tmp_path):
    (tmp_path / "disk/data").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "disk/data")
    drive(odometer(), 1, 1, checkpoint(tmp_path / "link/../run", 1))
    assert saved(tmp_path / "disk/run", "step") == [1]


def test_a_backup_whose_weights_arrived_late_resumes_from_those(run, tmp_path):
    crashed(run, tmp_path / "b", after=3)
    shutil.copy(tmp_path / "b/latest.weights.h5", tmp_path)
    crashed(run, tmp_path / "b", after=5)
    shutil.copy(tmp_path / "latest.weights.h5", tmp_path / "b")
    script(run, tmp_path / "b")
    assert_snapshots(run, RATES, STEPS)
