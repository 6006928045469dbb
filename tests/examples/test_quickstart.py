import re

import keras
import pytest

from tests.helpers import ROOT, python


@pytest.mark.slow
def test_the_quickstart_learns_the_digits_and_exports(tmp_path):
    output = python(ROOT / "examples/quickstart.py", "--epochs", 10, cwd=tmp_path)
    own, found = re.search(r"val_loss: (\S+) for your model, (\S+) for", output).groups()
    assert float(found) <= float(own)
    assert re.search(r"Your model: +test loss 0\.\d+, accuracy", output)
    assert float(re.search(r"Ensemble: .* accuracy (\S+)", output)[1]) > 0.9
    if keras.backend.backend() == "tensorflow":
        assert (tmp_path / "runs/quickstart/serving/saved_model.pb").exists()
