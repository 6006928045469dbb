"""Real processes and virtual devices give the snapshots that one device gives."""

import contextlib
import json
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.distribution import job
from tests.helpers import ROOT, assert_close, manifest, opened, saved

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and /proc")

TENSORFLOW, JAX = pytest.mark.backends("tensorflow"), pytest.mark.backends("jax")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def results_of(setup, folder, count):
    ports = [free_port() for _ in range(count)]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        processes = []
        for rank in range(count):
            command = [sys.executable, "-m", job.__name__, setup, folder, str(rank), *ports]
            processes.append(subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert process.wait(timeout=400) == 0, (folder / "log").read_text()[-6000:]
    return [json.loads((folder / f"result{rank}.json").read_text()) for rank in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "count"),
    [
        pytest.param("mirrored", 1, marks=TENSORFLOW),
        pytest.param("workers", 2, marks=TENSORFLOW),
        *(pytest.param(kind, count, marks=JAX) for kind in ("data", "model") for count in (1, 2)),
    ],
)
def test_a_job_fails_together_resumes_and_equals_one_device(run, tmp_path, setup, count):
    results = results_of(setup, tmp_path, count)
    job.fit(job.Batches(), job.snapshots(run))
    assert sorted(path.name for path in tmp_path.glob("run?")) == ["run0"]
    assert saved(tmp_path / "run0", "step") == [3, 6, 9, 12]
    for found, expected in zip(opened(tmp_path / "run0"), opened(run), strict=True):
        for one, other in zip(found.get_weights(), expected.get_weights(), strict=True):
            np.testing.assert_allclose(one, other, atol=1e-5)
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    predictions = ensemble.predict(job.X, verbose=0)
    scores = ensemble.evaluate(job.X, job.Y, verbose=0)
    assert [path.name for path in tmp_path.glob("own?")] == ["own0"]
    assert_close(opened(tmp_path / "own0")[0].get_weights(), opened(run)[-1].get_weights())
    single = job.rounds(job.Batches(), tmp_path / "alone").evaluate(job.X, job.Y, verbose=0)
    assert [path.name for path in tmp_path.glob("best?")] == ["best0"]
    assert max(saved(tmp_path / "alone", "round")) == max(saved(tmp_path / "best0", "round")) == 2
    selections = [manifest(tmp_path / name)["selection"] for name in ("alone", "best0")]
    assert selections[1]["model_score"] == pytest.approx(selections[0]["model_score"], abs=1e-5)
    for result in results:
        np.testing.assert_allclose(result["single"], single, atol=1e-5)
        assert result["own"] == [*saved(tmp_path / "own0", "file"), 12]
        assert "cannot be written to '/proc/run'" in result["unwritable"]
        if keras.backend.backend() == "tensorflow":
            columns = (
                [250, 251, 252, 253, 254],
                [*map(str.encode, "abcde")],
                [False] * 3 + [True] * 2,
            )
            assert result["whole"] == list(map(str, columns))
        assert result["full"].startswith("OSError")
        assert "No space left" in result["full"]
        np.testing.assert_allclose(result["predictions"], predictions, atol=1e-5)
        np.testing.assert_allclose(result["scores"], scores, atol=1e-5)


@pytest.mark.slow
@TENSORFLOW
def test_keras_still_needs_our_multi_worker_strategy(tmp_path):
    for result in results_of("stock", tmp_path, 2):
        assert "PerReplica" in str(result["error"]), "MultiWorkerStrategy may no longer be needed."
