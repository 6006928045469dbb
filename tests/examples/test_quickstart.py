import re

import keras
import pytest

from tests.helpers import ROOT, python


@pytest.mark.slow
def test_the_quickstart_learns_the_digits_and_exports(tmp_path):
    output = python(ROOT / "examples/quickstart.py", "--epochs", 10, cwd=tmp_path)
    assert len(re.findall(r"Member \d accuracy: 0\.\d+", output)) == 5
    assert float(re.search(r"Ensemble accuracy: (\S+)", output)[1]) > 0.9
    if keras.backend.backend() == "tensorflow":
        assert (tmp_path / "runs/quickstart/serving/saved_model.pb").exists()
