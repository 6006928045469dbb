"""`python -m keras_snapshot`, and the names that it shares with `summary()` and the report."""

import keras
import pytest

import keras_snapshot as ks
from keras_snapshot.__main__ import main
from tests.ensemble.zoo import X, Y
from tests.helpers import ROOT, checkpoint, classifier, drive, odometer, python, saved, train

pytestmark = pytest.mark.backends("jax")  # Nothing here depends on the backend.


@pytest.fixture
def printed(monkeypatch, capsys):
    def call(directory):
        monkeypatch.setattr("sys.argv", ["keras_snapshot", str(directory)])
        main()
        return capsys.readouterr().out.splitlines()

    return call


@pytest.mark.slow
def test_a_finished_run(run):
    drive(odometer(), 2, 4, checkpoint(run, save_at_steps=[2, 8]))
    sizes = [(run / name).stat().st_size / 1000 for name in saved(run, "file")]
    first, _, *table = python("-m", "keras_snapshot", run).splitlines()
    assert first == f"The run in '{run}' is finished, with 2 of 2 snapshots ({sum(sizes):.1f} kB)."
    assert [line.split() for line in table] == [
        ["Snapshot", "Epoch", "Step", "Weight", "Size", "loss"],
        ["snapshot-01", "1", "2", "0.5", f"{sizes[0]:.1f}", "kB", "-0.05000"],
        ["snapshot-02", "4", "8", "0.5", f"{sizes[1]:.1f}", "kB", "-0.6500"],
    ]


def test_a_run_of_the_first_release(printed):
    assert "is finished, with 2 of 2" in printed(ROOT / "tests/store/format_1")[0]


def test_a_run_that_stopped_early_and_lost_a_file(run, printed):
    stop = keras.callbacks.EarlyStopping("loss", min_delta=10, patience=2)
    drive(odometer(), 2, 8, checkpoint(run, 4), stop)
    (run / saved(run, "file")[0]).unlink()
    lines = printed(run)
    assert "has stopped early, with 1 of 4" in lines[0]
    assert (lines[3].split()[4], lines[4].split()[0]) == ("missing", "snapshot-02*")


@pytest.mark.parametrize("prefix", ["", "memory://"])
def test_a_live_run_is_told_from_one_that_was_killed(run, printed, prefix):
    with ks.SnapshotWriter(directory := f"{prefix}{run}") as writer:
        assert "is running, with no snapshot" in printed(directory)[0]
        writer.save(odometer(), 5, metrics={"a\x1b[2Jb": 1})
        lines = printed(directory)
        assert "is running, with 1 snapshot (" in lines[0]
        assert lines[2].endswith("a [2Jb")
        lock = writer.directory.read_bytes(".lock", 100)
        writer.close()  # As a kill does, but for the file that a kill leaves.
        writer.directory.write_bytes(".lock", lock and lock.split()[0] + b" 0")
        assert "was interrupted" in printed(directory)[0]


def test_a_directory_without_a_run_is_named(run, printed):
    with pytest.raises(SystemExit, match="holds no run"):
        printed(run)
    assert not run.exists()


def names_in(ensemble):
    lines = []
    ensemble.summary(print_fn=lines.append, line_length=200)
    result = ks.report(ensemble, X, Y)
    names = result.to_dict()["member_names"]
    assert all(f"\n{name} " in str(result) and f"{name} (" in "".join(lines) for name in names)
    return names


def test_members_are_named_as_their_files_are(run, tmp_path):
    for directory in (run, tmp_path / "other"):
        train(classifier(), directory, X, Y)
    load = ks.SnapshotEnsemble.from_directory
    assert names_in(load(run, last=1)) == ["snapshot-02"]
    load(run).derive(indices=[1]).save(tmp_path / "e.keras")
    assert names_in(keras.saving.load_model(tmp_path / "e.keras")) == ["snapshot-02"]
    files = [saved(one, "file")[-1] for one in (run, tmp_path / "other")]
    pooled = load([run, tmp_path / "other"], last=1)
    assert names_in(pooled) == [file.rpartition("-")[0] for file in files]


def test_other_files_give_distinct_names_and_the_members_keep_their_own(tmp_path):
    paths = [tmp_path / f"fold {n}" / "best.0.1.keras" for n in (1, 2)]
    for path in paths:
        path.parent.mkdir()
        (model := classifier()).save(path)
    ensemble = ks.SnapshotEnsemble.from_files(paths)
    assert names_in(ensemble) == ["fold 1/best.0.1", "fold 2/best.0.1"]
    assert ensemble.members[-1].name == model.name
