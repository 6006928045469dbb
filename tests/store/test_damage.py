"""Damage gets an error that names the file, and what is whole can still be loaded."""

import json
import shutil

import hypothesis
import keras
import pytest
from hypothesis import strategies

import keras_snapshot as ks
from keras_snapshot.store.manifest import MAX_BYTES, Manifest, ManifestError
from tests.helpers import ROOT, checkpoint, distance, drive, manifest, odometer, saved

pytestmark = pytest.mark.backends("jax")  # Nothing here depends on the backend.

load = ks.SnapshotEnsemble.from_directory

FORMAT_1 = ROOT / "tests/store/format_1"

DAMAGE = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "empty": lambda path: path.write_bytes(b""),
    "altered": lambda path: path.write_bytes(path.read_bytes().replace(b"{", b"[", 1)),
}


@pytest.fixture
def finished(run):
    drive(odometer(), 2, 3, checkpoint(run, 3))
    return run


def distances(ensemble):
    return [round(distance(member), 4) for member in ensemble.members]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_snapshot_is_named_and_can_be_left_out(finished, damage):
    name = saved(finished, "file")[1]
    DAMAGE[damage](finished / name)
    with pytest.raises((ValueError, FileNotFoundError), match=f"{name} .*skip_damaged=True"):
        load(finished)
    with pytest.warns(UserWarning, match=name):
        ensemble = load(finished, skip_damaged=True, member_weights=[1, 10, 3])
    assert distances(ensemble) == [0.15, 0.45]
    assert ensemble.member_weights == pytest.approx((0.25, 0.75))
    assert [one["cycle"] for one in ensemble.run["snapshots"]] == [1, 3]
    assert distances(load(finished, last=1)) == [0.45]


@pytest.mark.parametrize("damage", [*DAMAGE, "newer"])
def test_snapshots_load_without_their_manifest(finished, damage):
    names, path = saved(finished, "file"), finished / "manifest.json"
    if damage == "newer":
        path.write_text(json.dumps({"format": 3}))
    else:
        DAMAGE[damage](path)
    with pytest.raises((ValueError, FileNotFoundError), match=r"manifest\.json.*skip_damaged=True"):
        load(finished)
    DAMAGE["cut"](finished / names[0])
    with pytest.warns(UserWarning, match=rf"manifest\.json cannot be read|{names[0]}"):
        assert distances(load(finished, skip_damaged=True)) == [0.3, 0.45]


def test_files_of_two_runs_are_not_mixed(finished):
    shutil.copy(finished / saved(finished, "file")[0], finished / "snapshot-04-abc-1.keras")
    (finished / "manifest.json").unlink()
    with pytest.raises(ValueError, match="files of the runs"):
        load(finished, skip_damaged=True)


@pytest.mark.parametrize(
    "name", ["../{}", "/tmp/{}", "a/../{}", "..\\{}", "s3://b/{}", "{}\n", "{}/../../x.keras"]
)
def test_a_manifest_cannot_point_outside_its_directory(name):
    edited = manifest(FORMAT_1)
    edited["snapshots"][0]["file"] = name.format(edited["snapshots"][0]["file"])
    with pytest.raises(ManifestError, match="not the name of a snapshot file"):
        Manifest.loads(json.dumps(edited).encode(), "manifest.json")


def test_nor_can_the_identity_that_files_are_named_after():
    with pytest.raises(ManifestError, match="not a run's identity"):
        Manifest.loads(json.dumps({**manifest(FORMAT_1), "run_id": "../x"}).encode(), "m")


def test_a_snapshot_cannot_be_listed_twice():
    edited = manifest(FORMAT_1)
    edited["snapshots"][1] = edited["snapshots"][0]
    with pytest.raises(ManifestError, match="once each"):
        Manifest.loads(json.dumps(edited).encode(), "manifest.json")


@pytest.mark.parametrize("depth", [200, 1_000_000])
def test_a_manifest_of_absurd_depth_is_refused(run, depth):
    run.mkdir()
    (run / "manifest.json").write_text(f'{{"format": 1, "plan": {"[" * depth}{"]" * depth}}}')
    with pytest.raises(ValueError, match=r"manifest\.json.*nested more than 100 deep"):
        load(run)


def test_a_manifest_of_absurd_size_is_refused_unread(run):
    run.mkdir()
    with (run / "manifest.json").open("wb") as file:
        file.truncate(1000 * MAX_BYTES)
    with pytest.raises(ValueError, match=r"manifest\.json.*larger than"):
        load(run)


@hypothesis.given(strategies.data())
@hypothesis.settings(max_examples=200)
def test_a_wrong_value_anywhere_is_harmless_or_names_the_manifest(data):
    edited = manifest(FORMAT_1)
    paths = [path for path, _ in keras.tree.flatten_with_path(edited)]
    path = data.draw(strategies.sampled_from(paths))
    *parents, key = path[: data.draw(strategies.integers(1, len(path)))]
    inner = edited
    for parent in parents:
        inner = inner[parent]
    inner[key] = data.draw(strategies.sampled_from([None, -1, 0.5, "x", [], {}, [[1]], True]))
    try:
        found = Manifest.loads(json.dumps(edited).encode(), "here/manifest.json")
    except ManifestError as error:
        assert "here/manifest.json" in str(error)  # noqa: PT017
    else:
        assert all(type(one.step) is int for one in found.snapshots)
        assert Manifest.loads(found.dumps(), "again") == found
        assert found.architecture == edited["architecture"]
        written = dict(keras.tree.flatten_with_path(json.loads(found.dumps())))
        for place, value in keras.tree.flatten_with_path({**edited, "format": 2}):
            assert written[place] == value


@pytest.mark.parametrize("key", sorted(manifest(FORMAT_1)))
def test_a_lost_key_is_damage_and_not_an_empty_run(key):
    edited = {name: value for name, value in manifest(FORMAT_1).items() if name != key}
    with pytest.raises(ManifestError, match=key):
        Manifest.loads(json.dumps(edited).encode(), "manifest.json")
