import sys

import pytest

from tests.store import kills


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_run_survives_kills(tmp_path):
    assert kills.survive(4, seed=1, root=tmp_path).total() == 4
