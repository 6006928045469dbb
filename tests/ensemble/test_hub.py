"""An ensemble of KerasHub's text tasks takes raw strings wherever one task does."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_snapshot as ks
from tests.helpers import CAN_EXPORT, assert_close, checkpoint, keeper, logs

keras_hub = pytest.importorskip("keras_hub")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")]

WORDS = ["good", "bad", "café", "film"]
TEXTS = np.array([f"{one} {other}" for one in WORDS for other in WORDS])
LABELS = np.arange(16) // 4 % 2
NOISY = np.append(1, LABELS[1:])  # A temperature needs a mistake.
QUIET = {"verbose": 0}
EAGER = {"run_eagerly": True, "jit_compile": False}  # Tracing would take most of the time.


def classifier(length=6):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = keras_hub.tokenizers.BertTokenizer(vocabulary)
    backbone = keras_hub.models.BertBackbone(20_000, 1, 2, 8, 8, max_sequence_length=8)
    generator = np.random.default_rng(0)
    for weight in backbone.weights:  # With BERT's own small values, all texts give one answer.
        if len(weight.shape) > 1:
            weight.assign(generator.normal(0, 0.4, weight.shape).astype("float32"))
    backbone.enable_lora(2)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, length)
    model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor)
    model.compile(keras.optimizers.Adam(0.05), **EAGER)
    return model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    keras.utils.set_random_seed(0)
    model, run = classifier(), tmp_path_factory.mktemp("run")
    model.fit(TEXTS, LABELS, 8, epochs=16, callbacks=[checkpoint(run, 2)], **QUIET)
    return model, ks.SnapshotEnsemble.from_directory(run), run


def test_hub_text_comes_in_any_form(trained):
    model, ensemble, run = trained
    each = ensemble.predict_members(TEXTS, **QUIET)
    assert_close(each[-1], model.predict(TEXTS, **QUIET))
    expected = np.log(np.exp(logs(each)).mean(axis=0))
    forms = [list(TEXTS), pd.Series(TEXTS), np.char.encode(TEXTS), model.preprocessor(list(TEXTS))]
    if CAN_EXPORT:
        import tensorflow as tf

        forms.append(tf.data.Dataset.from_tensor_slices(TEXTS).batch(8))
    for texts in forms:
        assert_close(ensemble.predict(texts, **QUIET), expected)
    assert_close(ensemble.predict_on_batch(TEXTS), expected)
    loss = -expected[np.arange(16), LABELS].mean()
    assert ensemble.evaluate(TEXTS, list(LABELS), **QUIET)[0] == pytest.approx(loss, abs=1e-5)
    assert ks.report(ensemble, TEXTS, LABELS).to_dict()["ensemble"]["log_loss"] == pytest.approx(
        loss
    )
    again = ks.SnapshotEnsemble.from_directory(run, model=classifier())
    assert_close(again.predict(TEXTS, **QUIET), expected)
    for wrong, message in ("good", "Pass a list"), (["good", None], "must be a string"):
        with pytest.raises(ValueError, match=message):
            ensemble.predict(wrong)
    with pytest.raises(ValueError, match="preprocessors differ"):
        ks.SnapshotEnsemble([classifier(length=5), model])


def test_hub_text_is_tuned(trained):
    model, ensemble, _ = trained
    for tune in ks.select_members, ks.calibrate:
        tuned = tune(ensemble, TEXTS, NOISY)
        before, after = (one.evaluate(TEXTS, NOISY, **QUIET)[0] for one in (ensemble, tuned))
        assert after <= before + 1e-6
    for network in (
        ks.average_weights(tuned, TEXTS),
        ks.distill(tuned, TEXTS, LABELS, epochs=1, validation_data=(TEXTS, LABELS), **QUIET),
    ):
        assert type(network) is type(model)
        assert network.predict(TEXTS, **QUIET).shape == (16, 2)
    cascade = ks.build_cascade(ensemble, np.tile(TEXTS, 40), tolerance=0.02, batch_size=640)
    assert cascade.count_members(TEXTS, **QUIET).shape == cascade.predict(TEXTS, **QUIET).shape[:1]
    assert ensemble.with_uncertainty().predict(TEXTS, **QUIET)["entropy"].shape == (16,)


def test_hub_text_is_saved_and_served(trained, tmp_path):
    model, ensemble, _ = trained
    expected = ensemble.predict(TEXTS, **QUIET)
    ensemble.save(tmp_path / "e.keras")
    reloaded = keras.saving.load_model(tmp_path / "e.keras")
    assert_close(reloaded.predict(TEXTS, **QUIET), expected)
    assert reloaded.count_params() < 1.01 * model.count_params()
    ensemble.save_member(-1, tmp_path / "m.keras")
    with pytest.warns(UserWarning, match="optimizer"):  # A task compiles itself as it loads.
        member = keras.saving.load_model(tmp_path / "m.keras")
    assert_close(member.predict(TEXTS, **QUIET), model.predict(TEXTS, **QUIET))
    if CAN_EXPORT:
        import tensorflow as tf

        ensemble.export(tmp_path / "served", verbose=False)
        served = tf.saved_model.load(str(tmp_path / "served"))
        assert_close(
            served.signatures["serving_default"](text=tf.constant(TEXTS))["logits"], expected
        )


@pytest.mark.backends("tensorflow")
def test_hub_tokens_are_served_where_the_tokenizer_runs_python(tmp_path, monkeypatch):
    import tensorflow as tf

    model, call = classifier(), keras_hub.models.BertTextClassifierPreprocessor.call
    ensemble = ks.SnapshotEnsemble([model])
    tokens, expected = model.preprocessor(list(TEXTS)), ensemble.predict(TEXTS, **QUIET)

    def through_python(self, x, y=None, sample_weight=None):
        texts = tf.ensure_shape(tf.py_function(tf.strings.lower, [x], tf.string), [None])
        return call(self, texts, y, sample_weight)

    monkeypatch.setattr(type(model.preprocessor), "call", through_python)
    with pytest.warns(UserWarning, match="takes tokens.*runs Python code"):
        ensemble.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    tokens = {name: tf.cast(tokens[name], one.dtype) for name, one in model.input.items()}
    assert_close(served.serve(tokens), expected)


def test_hub_language_models_score_text_and_their_average_generates(run, tmp_path):
    tokens = ["!", "<|endoftext|>", "a", "b", "ab", "Ġ"]
    tokenizer = keras_hub.tokenizers.GPT2Tokenizer({t: i for i, t in enumerate(tokens)}, ["a b"])
    backbone = keras_hub.models.GPT2Backbone(10_000, 1, 2, 8, 8, max_sequence_length=8)
    backbone.enable_lora(2)
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, 6)
    model, texts = keras_hub.models.GPT2CausalLM(backbone, preprocessor), ["ab a", "b ab b"] * 4
    model.compile(keras.optimizers.Adam(0.05), sampler="greedy", **EAGER)
    model.fit(
        texts, batch_size=4, epochs=2, callbacks=[keeper(run, validation_data=texts)], **QUIET
    )
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    assert ensemble.evaluate(texts, **QUIET)[0] <= model.evaluate(texts, **QUIET)[0] + 1e-5
    labels, counted = map(keras.ops.convert_to_numpy, preprocessor(texts)[1:])
    of_labels = np.take_along_axis(logs(ensemble.predict(texts, **QUIET)), labels[..., None], -1)
    loss = ks.report(ensemble, texts).to_dict()["ensemble"]["log_loss"]
    assert loss == pytest.approx(-of_labels[counted > 0].mean(), abs=1e-4)
    averaged = ks.average_weights(ks.SnapshotEnsemble([model, model]), texts)
    assert type(averaged) is type(model)
    assert averaged.generate("ab", max_length=5) == model.generate("ab", max_length=5)
    if CAN_EXPORT:
        import tensorflow as tf

        ensemble.export(tmp_path / "served", verbose=False)
        served = tf.saved_model.load(str(tmp_path / "served"))
        assert_close(served.serve(tf.constant(texts)), ensemble.predict(texts, **QUIET), atol=1e-4)
