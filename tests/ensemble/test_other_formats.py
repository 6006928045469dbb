"""ONNX and LiteRT exports give the same answers in their own runtimes."""

import pytest

import keras_snapshot as ks
from tests.ensemble.test_execution import convnet
from tests.ensemble.zoo import PIXELS
from tests.helpers import assert_close

pytestmark = pytest.mark.backends("tensorflow")

MODELS = {
    "ensemble": lambda members: ks.SnapshotEnsemble(members, member_weights=[1, 2, 3]),
    "views": lambda members: ks.SnapshotEnsemble(members, views=ks.ImageView.spread(3)),
    "cascade": lambda members: ks.SnapshotCascade(members, order=[2, 1, 0], thresholds=[0.5, 0.0]),
}


def on_onnx(path, x):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, {"data": x})[0]


def on_litert(path, x):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=path)
    ((_, signature),) = interpreter.get_signature_list().items()
    (result,) = interpreter.get_signature_runner()(**{signature["inputs"][0]: x}).values()
    return result


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("format", "file", "runtime"), [("onnx", "m.onnx", on_onnx), ("litert", "m.tflite", on_litert)]
)
def test_an_export_runs(tmp_path, name, format, file, runtime):
    model = MODELS[name]([convnet() for _ in range(3)])
    model.export(str(tmp_path / file), format, verbose=False)
    for rows in (1, 24):
        assert_close(runtime(str(tmp_path / file), PIXELS[:rows]), model(PIXELS[:rows]).numpy())
