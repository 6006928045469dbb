"""Runs in a bucket of a real S3 server, which these tests start on loopback."""

import os
import threading
import uuid

import fsspec
import keras
import pytest

import keras_snapshot as ks
from keras_snapshot.store import locks
from tests.helpers import CrashError, checkpoint, crash_after, distance, drive, odometer

pytestmark = pytest.mark.backends("tensorflow")  # The store is the same on every backend.

load = ks.SnapshotEnsemble.from_directory


@pytest.fixture(scope="module")
def server():
    """The server's application. It refuses each upload whose path holds its `refused`."""
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto = DomainDispatcherApplication(create_backend_app)

    def application(request, respond):
        if request["REQUEST_METHOD"] == "PUT" and application.refused in request["PATH_INFO"]:
            request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
            respond("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        return moto(request, respond)

    listener = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        yield application
    listener.shutdown()


@pytest.fixture
def s3(server):
    """A client that shares no cache with the package's."""
    server.refused = "nothing"
    return fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture
def url(s3):
    bucket = uuid.uuid4().hex
    s3.mkdir(bucket)
    return f"s3://{bucket}/runs/first"


def distances(url, **options):
    return [round(distance(member), 4) for member in load(url, **options).members]


def script(url, tmp_path, *more):
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    drive(odometer(), 2, 3, backup, checkpoint(url, 3), *more)


def at_second_epoch(task):
    return keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: n == 1 and task())


def test_a_run_is_read_while_it_trains_and_resumes(url, s3, tmp_path):
    seen = []
    with pytest.raises(CrashError):
        script(url, tmp_path, at_second_epoch(lambda: seen.extend(distances(url))), crash_after(4))
    script(url, tmp_path)
    assert (seen, distances(url)) == ([0.15], [0.15, 0.3, 0.45])
    assert len(s3.ls(url)) == 4
    s3.get(url, str(tmp_path / "copy"), recursive=True)
    assert distances(tmp_path / "copy") == [0.15, 0.3, 0.45]


@pytest.mark.parametrize("refused", ["snapshot-", "manifest.json"])
def test_a_failed_upload_leaves_the_earlier_snapshots(url, s3, server, tmp_path, refused):
    with pytest.raises(PermissionError, match="Snapshot 2 could not be saved"):
        script(url, tmp_path, at_second_epoch(lambda: setattr(server, "refused", refused)))
    assert distances(url) == [0.15]
    server.refused = "nothing"
    script(url, tmp_path)
    assert (distances(url), len(s3.ls(url))) == ([0.15, 0.3, 0.45], 4)


def test_a_bucket_that_is_missing_or_read_only_fails_before_the_first_step(url, s3, server):
    model = odometer()
    with pytest.raises(OSError, match="cannot be written to 's3://misspelt/run'"):
        drive(model, 2, 2, checkpoint("s3://misspelt/run", 2))
    server.refused = "/"
    with pytest.raises(OSError, match=r"cannot be written.*Access Denied"):
        drive(model, 2, 2, checkpoint(url, 2))
    assert int(model.optimizer.iterations) == 0
    assert not s3.exists("misspelt")


def test_damage_in_a_bucket_is_named(url, s3, tmp_path):
    script(url, tmp_path)
    _, first, *_ = sorted(s3.ls(url))
    s3.rm_file(first)
    with pytest.raises(FileNotFoundError, match=f"s3://{first} is missing"):
        load(url)
    s3.pipe_file(f"{url}/manifest.json", b"")
    with pytest.raises(ValueError, match=f"{url}/manifest.json is damaged"):
        load(url)
    with pytest.warns(UserWarning, match="cannot be read"):
        assert distances(url, skip_damaged=True) == [0.3, 0.45]


def test_a_live_writer_elsewhere_is_respected_and_a_dead_one_is_not(url, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 1.0)
    folder = locks.RunDirectory(url)
    elsewhere = locks.Lock(folder, lambda: True)
    locks._held.clear()  # As if it were another machine's.
    with pytest.raises(BlockingIOError, match="Another run is writing"):
        script(url, tmp_path)
    locks._held[folder.identity] = elsewhere
    elsewhere.release()
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.05)
    folder.write_bytes(".lock", b"of a machine that was taken away")
    script(url, tmp_path)
    assert distances(url) == [0.15, 0.3, 0.45]
