"""The manual's way to log an ensemble gives one that loads in a new process."""

import json
import re

import keras
import numpy as np
import pandas as pd
import pytest

import keras_snapshot as ks
from keras_snapshot.mlflow_loader import _load_pyfunc
from tests.helpers import ROOT, assert_close, blobs, classifier, python

LOAD = """
import json, sys, mlflow, numpy, pandas
x = numpy.load("x.npy")
model = mlflow.pyfunc.load_model(sys.argv[1])
found = [model.predict(x), model.predict(pandas.DataFrame(x)), model.get_raw_model()(x)]
print(json.dumps(numpy.array(found).tolist()))
"""


@pytest.mark.slow
@pytest.mark.backends("jax")
@pytest.mark.filterwarnings("ignore::UserWarning:mlflow", "ignore:.*Any type hint")
def test_a_logged_ensemble_loads_where_nothing_has_imported_the_package(tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    members, (x, _) = [classifier(), classifier()], blobs()
    names = {"ensemble": ks.SnapshotEnsemble(members)}
    section = (ROOT / "docs/ensemble.md").read_text().partition("## Log to MLflow")[2]
    exec(re.search(r"```py\n(.*?)```", section, re.DOTALL)[1], names)
    np.save("x.npy", x)
    found = json.loads(python("-c", LOAD, names["logged"].model_uri).splitlines()[-1])
    expected = np.mean([one.predict(x, verbose=0) for one in members], axis=0)
    assert_close(np.array(found), np.array([expected] * 3))


def test_a_data_frame_may_have_a_column_for_each_input(tmp_path):
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    model = keras.Model(inputs, keras.layers.Subtract()([inputs["a"], inputs["b"]]))
    ks.SnapshotEnsemble([model]).save(tmp_path / "e.keras")
    frame = pd.DataFrame({"b": [1.0, 2.0], "a": [5.0, 9.0]})
    assert _load_pyfunc(str(tmp_path / "e.keras")).predict(frame).ravel().tolist() == [4, 7]


def test_a_list_holds_rows(tmp_path):
    model, (x, _) = classifier(), blobs()
    ks.SnapshotEnsemble([model]).save(tmp_path / "e.keras")
    assert_close(_load_pyfunc(str(tmp_path / "e.keras")).predict(x.tolist()), model.predict(x))
