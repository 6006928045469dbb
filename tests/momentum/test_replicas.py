import json
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.helpers import ROOT, odometer, python
from tests.momentum import replicas
from tests.momentum.common import cv, replay


@pytest.mark.slow
@pytest.mark.backends("tensorflow", "jax")
def test_two_replicas_measure_and_train_as_one_does():
    generator = np.random.default_rng(0)
    losses, weights = generator.exponential(size=32), generator.uniform(size=32)
    weights[8:12] = 0  # All that one replica has of the second batch.
    arguments = [8, losses.tolist(), weights.tolist()]
    devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    printed = python("-m", replicas.__name__, json.dumps(arguments), cwd=ROOT, **devices)
    found = json.loads(printed.splitlines()[-1])
    alone = replicas.train(*arguments)
    assert found == {name: pytest.approx(one, rel=1e-4, abs=1e-6) for name, one in alone.items()}
    assert found["loss_cv"][1] == pytest.approx(cv((losses * weights)[12:16]), rel=1e-4)
    assert found["momentum"][-1] < 0.5


@pytest.mark.slow
@pytest.mark.backends("torch")
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.skipif(not hasattr(keras.Model, "_initialize_ddp"), reason="needs a newer Keras")
def test_two_torch_processes_measure_and_train_as_one_does(tmp_path):
    losses = np.random.default_rng(0).exponential(size=32).tolist()

    def rank(number):
        arguments = json.dumps([number, (tmp_path / "meeting").as_uri(), losses])
        printed = python("-m", replicas.__name__, arguments, cwd=ROOT, GLOO_SOCKET_IFNAME="lo")
        return json.loads(printed.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(rank, range(2)))
    alone = replay(odometer(ks.RolloffSGD(0.1)), losses, 8)
    assert found == [{name: pytest.approx(one, rel=1e-4) for name, one in alone.items()}] * 2
