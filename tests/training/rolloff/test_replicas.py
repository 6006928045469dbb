import json

import numpy as np
import pytest

from tests.helpers import ROOT, python
from tests.training.rolloff import replicas
from tests.training.rolloff.common import cv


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
