import hashlib
import io
import json
import shutil
import zipfile

import h5py
import keras
import pytest

import keras_snapshot as ks
from tests.helpers import (
    blobs,
    checkpoint,
    classifier,
    distance,
    drive,
    manifest,
    odometer,
    python,
    saved,
    train,
)

load = ks.SnapshotEnsemble.from_directory


@pytest.fixture
def finished(run):
    drive(odometer(), 2, 2, checkpoint(run, 2))
    return run


def arrays_in(path):
    names = []
    source = (
        path if path.suffix == ".h5" else io.BytesIO(zipfile.ZipFile(path).read("model.weights.h5"))
    )
    with h5py.File(source) as file:
        file.visititems(lambda name, item: names.append(name) if hasattr(item, "shape") else None)
    return names


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_snapshot_is_no_more_than_the_uncompiled_model(run, tmp_path, weights_only):
    model = classifier()
    plain = tmp_path / ("plain.weights.h5" if weights_only else "plain.keras")
    (model.save_weights if weights_only else model.save)(plain)
    train(model, run, *blobs(), metrics=["accuracy"], save_weights_only=weights_only)
    snapshot = run / saved(run, "file")[0]
    assert arrays_in(snapshot) == arrays_in(plain)
    assert snapshot.stat().st_size <= plain.stat().st_size
    assert model.compiled
    assert len(model.optimizer.variables) == 10


def test_a_nested_compiled_model_brings_no_optimizer(run):
    inner = classifier()
    inner.compile("adam", "sparse_categorical_crossentropy")
    inner.fit(*blobs(), verbose=0)
    train(keras.Sequential([keras.Input((4,)), inner]), run, *blobs())
    assert len(arrays_in(run / saved(run, "file")[0])) == 4


@pytest.mark.slow
def test_keras_opens_a_snapshot_without_this_package(run):
    drive(odometer(ks.CosineCycles(0.1, 2, 1)), 2, 1, checkpoint(run))
    program = (
        "import sys; sys.modules['keras_snapshot'] = None; import keras;"
        "print(keras.saving.load_model(sys.argv[1]).get_weights()[0].item())"
    )
    assert float(python("-c", program, run / saved(run, "file")[0])) == pytest.approx(-0.15)


def test_the_manifest_describes_the_run(finished):
    found = manifest(finished)
    assert (found["format"], found["status"]) == (2, "finished")
    assert found["plan"]["schedules"][0]["config"]["initial_learning_rate"] == 0.1
    for snapshot in found["snapshots"]:
        content = (finished / snapshot["file"]).read_bytes()
        assert snapshot["sha256"] == hashlib.sha256(content).hexdigest()
    assert {path.name for path in finished.iterdir()} == {"manifest.json", *saved(finished, "file")}
    assert load(finished, last=1).run["snapshots"] == found["snapshots"][1:]


def test_a_directory_can_be_moved(finished, tmp_path):
    moved = shutil.move(finished, tmp_path / "elsewhere")
    assert distance(load(moved).members[-1]) == pytest.approx(0.3)


@pytest.mark.parametrize("name", ["a/b/c", "läuft [1] *", "run/", "memory://bucket/run"])
def test_paths_as_people_write_them(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        drive(odometer(), 2, 2, checkpoint(name, 2, overwrite=True))
    assert [distance(member) for member in load(name).members] == pytest.approx([0.15, 0.3])


def test_a_failed_save_leaves_the_earlier_snapshots(run):
    model = odometer()

    def fill_disk(*_):
        def fail(path):
            with open(path, "w") as file:
                file.write("half")
            raise OSError("No space left on device")

        model.save = fail

    full = keras.callbacks.LambdaCallback(on_epoch_end=fill_disk)
    with pytest.raises(OSError, match="No space"):
        drive(model, 2, 2, checkpoint(run, 2), full)
    assert len(set(run.iterdir()) - {run / ".lock"}) == 2
    assert len(load(run).members) == 1


def test_a_file_is_no_directory(run):
    run.write_text("mine")
    with pytest.raises(NotADirectoryError, match="is a file"):
        drive(odometer(), 5, 1, checkpoint(run))
    assert run.read_text() == "mine"


@pytest.mark.parametrize("text", ['{"name": "my web app"}', "[]", '{"format": 1, "sna'])
def test_a_manifest_that_is_not_ours_is_never_overwritten(run, text):
    run.mkdir()
    (run / "manifest.json").write_text(text)
    with pytest.raises(ValueError, match=r"manifest\.json is damaged, or is not"):
        drive(odometer(), 5, 1, checkpoint(run, overwrite=True))
    assert (run / "manifest.json").read_text() == text


def test_a_newer_format_is_refused(finished):
    (finished / "manifest.json").write_text(json.dumps({**manifest(finished), "format": 3}))
    with pytest.raises(ValueError, match=r"has format 3.*Upgrade"):
        load(finished)


def test_a_relative_directory_is_where_it_was_when_the_callback_was_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    callback = checkpoint("run", 1)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    drive(odometer(), 1, 1, callback)
    assert saved(tmp_path / "run", "step") == [1]
