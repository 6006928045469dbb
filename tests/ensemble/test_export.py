"""A SavedModel serves the ensemble's numbers under the model's names."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.ensemble.zoo import CASES, Subclassed, X
from tests.helpers import (
    CAN_EXPORT,
    HAS_TENSORFLOW,
    assert_close,
    classifier,
    predictions,
    python,
    train,
)

exports = pytest.mark.skipif(not CAN_EXPORT, reason="needs TensorFlow")

# The names of inputs and outputs, in flattened order. `None` is the last layer's name.
NAMES = {
    "softmax": (["features"], ["label"]),
    "subclassed": (["input_0"], ["output_0"]),
    "subclassed on dicts": (["numbers", "tokens"], ["label"]),
    "lists": (["left", "Right"], ["label", "amount"]),
    "dicts": (["Right", "left"], ["how_much", "which"]),
    "pixels": (["data"], None),
    "masked tokens": (["data"], None),
    "custom, adapted and regularized": (["data"], None),
    "text": (["data"], None),
    "lookup": (["colour"], None),
}


def as_list(values):
    array = np.array(values)
    return (array.astype(str) if array.dtype == object else array).tolist()


@pytest.mark.slow
@exports
def test_a_process_with_tensorflow_alone_serves_the_same_numbers(tmp_path):
    expected = {}
    for name, (input_names, output_names) in NAMES.items():
        case, folder = CASES[name], tmp_path / name
        if case.strings and keras.backend.backend() != "tensorflow":
            continue
        model = case.build()
        members = predictions(
            model, train(model, folder / "run", case.x, case.y, case.loss), case.x
        )
        ks.SnapshotEnsemble.from_directory(folder / "run").save(folder / "ensemble.keras")
        keras.saving.load_model(folder / "ensemble.keras").export(folder / "model", verbose=False)

        inputs = dict(zip(input_names, keras.tree.flatten(case.x), strict=True))
        requests = [{key: as_list(x[:size]) for key, x in inputs.items()} for size in (1, 13)]
        (folder / "requests.json").write_text(json.dumps(requests))
        means = [stacked.mean(axis=0) for stacked in keras.tree.flatten(members)]
        outputs = dict(zip(output_names or [model.layers[-1].name], means, strict=True))
        expected[folder] = [{key: y[:size] for key, y in outputs.items()} for size in (1, 13)]

    python(Path(__file__).with_name("serve.py"), *expected)
    for folder, wanted in expected.items():
        answers = json.loads((folder / "answers.json").read_text())
        assert_close([{key: np.array(y) for key, y in one.items()} for one in answers], wanted)


@exports
@pytest.mark.parametrize("build", [classifier, Subclassed])
def test_serve_mirrors_a_call_of_members_in_memory(tmp_path, build):
    import tensorflow as tf

    members = [build(), build()]
    expected = np.mean([member.predict(X, verbose=0) for member in members], axis=0)
    ks.SnapshotEnsemble(members).export(tmp_path / "model", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "model"))
    assert_close(served.serve(X[:5]).numpy(), expected[:5])


@pytest.mark.skipif(keras.backend.backend() != "jax" or HAS_TENSORFLOW, reason="for JAX alone")
def test_without_tensorflow_export_says_what_to_install(tmp_path):
    with pytest.raises(ImportError, match="pip install tensorflow"):
        ks.SnapshotEnsemble([classifier()]).export(tmp_path / "model")


@pytest.mark.backends("torch")
def test_on_pytorch_export_names_the_backend_to_use(tmp_path):
    with pytest.raises(NotImplementedError, match="KERAS_BACKEND=tensorflow"):
        ks.SnapshotEnsemble([classifier()]).export(tmp_path / "model")
