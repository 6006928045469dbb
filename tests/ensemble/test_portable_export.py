"""An export runs on a CPU wherever it was made, and `tf.saved_model.save` gives a signature."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_snapshot as ks
from tests.ensemble.zoo import Subclassed, X, sequential
from tests.helpers import assert_close, classifier

pytestmark = pytest.mark.backends("tensorflow")

STEPS = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
LAYERS = {
    "lstm": lambda: layers.LSTM(2),
    "both ways": lambda: layers.Bidirectional(layers.GRU(2)),
    "channels first": lambda: layers.DepthwiseConv1D(
        2, dilation_rate=2, data_format="channels_first"
    ),
}


@pytest.mark.parametrize("way", ["export", "network", "saved_model"])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_an_export_made_beside_a_gpu_has_no_kernel_of_its(tmp_path, monkeypatch, layer, way):
    import tensorflow as tf

    member = sequential((5, 4), layer())
    expected, model = member.predict(STEPS, verbose=0), ks.SnapshotEnsemble([member])
    model = ks.average_weights(model, STEPS) if way == "network" else model
    with monkeypatch.context() as patch:
        patch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
        patch.setattr("keras.src.backend.tensorflow.ops.nn._cpu_only", lambda: False)
        if way == "saved_model":
            tf.saved_model.save(model, str(tmp_path))
        else:
            model.export(tmp_path, verbose=False)
    written = (tmp_path / "saved_model.pb").read_bytes()
    assert b"CudnnRNN" not in written or way == "saved_model"  # That also traces each member.
    serve = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    assert_close(keras.tree.flatten(serve(tf.constant(STEPS))), [expected])
    assert getattr(member.layers[0], "use_cudnn", "auto") == "auto"


@pytest.mark.parametrize("build", [classifier, Subclassed])
@pytest.mark.parametrize("form", ["ensemble", "cascade", "uncertainty"])
def test_tf_saved_model_save_gives_the_signature_of_a_member(tmp_path, build, form):
    import tensorflow as tf

    members = [build(), build()]
    expected = np.mean([member.predict(X, verbose=0) for member in members], axis=0)
    model = ks.SnapshotEnsemble(members)
    if form == "cascade":
        model = ks.SnapshotCascade(members, order=[0, 1], thresholds=[2])
    tf.saved_model.save(model.with_uncertainty() if form == "uncertainty" else model, str(tmp_path))
    found = tf.saved_model.load(str(tmp_path)).signatures["serving_default"](
        inputs=tf.constant(X[:5])
    )
    assert_close(found.get("label", found.get("output_0")), expected[:5])


def test_an_export_names_its_own_path_and_keeps_other_files(tmp_path, capsys):
    (tmp_path / "assets.extra").mkdir()
    (tmp_path / "assets.extra/warmup").write_text("mine")
    for _ in range(2):
        ks.SnapshotEnsemble([classifier()]).export(tmp_path)
    assert f"'{tmp_path}'" in capsys.readouterr().out
    assert (tmp_path / "assets.extra/warmup").read_text() == "mine"
    assert not list(tmp_path.glob(".partial*"))
