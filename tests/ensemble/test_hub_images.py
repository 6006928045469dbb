"""An ensemble of KerasHub's image tasks takes raw images of any size, through every interface."""

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.helpers import CAN_EXPORT, assert_close, checkpoint, logs

keras_hub = pytest.importorskip("keras_hub")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")]

X, Y = np.random.default_rng(0).integers(0, 255, (8, 12, 10, 3), "uint8"), np.arange(8) % 3


def classifier(data_format=None, **options):
    shape = (3, None, None) if data_format else (None, None, 3)
    backbone = keras_hub.models.ResNetBackbone(
        [64], [3], [64], [1], [1], "basic_block", image_shape=shape, data_format=data_format
    )
    converter = keras_hub.layers.ResNetImageConverter(data_format=data_format, **options)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    return keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor)


def test_hub_preprocessing_is_applied_by_every_interface(run, tmp_path):
    model = classifier(image_size=(8, 8), scale=[1 / 64, 1 / 32, 1 / 128], offset=-2)
    model.fit(X, Y, epochs=2, verbose=0, shuffle=False, callbacks=[checkpoint(run, 1)])
    expected = logs(model.predict(X, verbose=0))
    ks.SnapshotEnsemble.from_directory(run).save(tmp_path / "e.keras")
    for ensemble in (ks.SnapshotEnsemble([model]), keras.saving.load_model(tmp_path / "e.keras")):
        assert_close(ensemble.predict(X, verbose=0), expected)
        assert_close(ensemble(X), expected)
        assert_close(ensemble.evaluate(X, Y, verbose=0), model.evaluate(X, Y, verbose=0))
    averaged = ks.average_weights(ks.SnapshotEnsemble([model, model]), X)
    assert averaged.predict(X, verbose=0).shape == (8, 3)
    if CAN_EXPORT:
        import tensorflow as tf

        spec = tf.TensorSpec((None, None, None, 3), "uint8", name="images")
        for dtype, signature in ("float32", None), ("uint8", [spec]):
            ensemble.export(tmp_path / dtype, verbose=False, input_signature=signature)
            serve = tf.saved_model.load(str(tmp_path / dtype)).signatures["serving_default"]
            for images in X, X[:3, :5]:
                (served,) = serve(images=tf.constant(images, dtype)).values()
                assert_close(served, ensemble(images))


@pytest.mark.parametrize(
    "options",
    [
        {"offset": [-1, 0, 1]},
        {"image_size": (6, 8), "scale": [0.01, 0.02, 0.03], "data_format": "channels_first"},
    ],
)
def test_hub_converters_of_other_kinds(options):
    model = classifier(**options)
    images = (X.transpose(0, 3, 1, 2) if "data_format" in options else X).astype("float32")
    assert_close(ks.SnapshotEnsemble([model])(images), logs(model(model.preprocessor(images))))


def test_hub_converters_of_the_users_are_kept_or_refused_by_name():
    class Inverting(keras_hub.layers.ResNetImageConverter):
        def call(self, inputs):
            return -super().call(inputs)

    model, images = classifier(), X.astype("float32")
    model.preprocessor.image_converter = Inverting((8, 8), scale=1 / 64)
    if keras.backend.backend() == "jax":
        with pytest.raises(ValueError, match="cannot trace your Inverting"):
            ks.SnapshotEnsemble([model])
    else:
        assert_close(ks.SnapshotEnsemble([model])(images), logs(model(model.preprocessor(images))))


def test_hub_members_on_a_frozen_backbone_are_built_once_from_a_file(run):
    model = classifier(image_size=(8, 8), scale=1 / 64)
    model.backbone.trainable = False
    with ks.SnapshotWriter(run) as writer:
        for step in range(2):
            model.output_dense.bias.assign([step, 0, 0])
            writer.save(model, step)
    config = ks.SnapshotEnsemble.from_directory(run).get_config()
    assert str(config).count("'class_name': 'ResNetBackbone'") == 1
