import sys

import pytest

from tests.store import kills


@pytest.mark.slow
@pytest.mark.backends("jax", "tensorflow")  # PyTorch is slow to start, and each kill starts it.
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize(("best", "count"), [(False, 4), (True, 2)])
def test_a_run_survives_kills(tmp_path, best, count):
    assert kills.survive(count, seed=1, root=tmp_path, best=best).total() == count
