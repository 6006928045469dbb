import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_snapshot as ks
from tests.helpers import CrashError, blobs, classifier, crash_after
from tests.momentum.common import by_batch, cv, echo, measure, replay

RANDOM = np.random.default_rng(0)
LOSSES = RANDOM.exponential(size=40)
FROZEN = {"learning_rate": 0.0}


def assert_cvs(history, expected, rtol=1e-4):
    np.testing.assert_allclose(history["loss_cv"], expected, rtol=rtol)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_cv_matches_numpy_without_penalties_in_any_precision(policy):
    keras.config.set_dtype_policy(policy)
    penalties = {"kernel_regularizer": keras.regularizers.L2(1.0)}
    if policy == "float32":  # Keras on TensorFlow cannot add this one up in lower precision.
        penalties["activity_regularizer"] = keras.regularizers.L1(1.0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, **penalties)])
    optimizer = keras.optimizers.Adam(**FROZEN, gradient_accumulation_steps=2)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x, y = blobs(29)
    logits = ops.convert_to_numpy(ops.cast(model(x), "float32"))
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(29), y]
    assert_cvs(measure(model, x, y, 8), by_batch(losses, 8), 1e-4 if policy == "float32" else 1e-2)


def test_logs_have_each_batchs_value_and_the_epochs_mean_whatever_the_order():
    batches, epochs = [], []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batches.append(logs["loss_cv"]),
        on_epoch_end=lambda epoch, logs: epochs.append(dict(logs)),
    )
    held_out = (np.ones((2, 1)), np.ones((2, 1)))
    history = replay(echo(), LOSSES, 16, watch, epochs=2, validation_data=held_out)
    expected = by_batch(LOSSES, 16)
    np.testing.assert_allclose(batches, expected * 2, rtol=1e-5)
    logs = {"loss": LOSSES.mean(), "loss_cv": np.mean(expected), "val_loss": 1}
    assert epochs == [pytest.approx(logs, rel=1e-5)] * 2
    assert history["epoch"] == [0, 0, 0, 1, 1, 1]
    assert history["mean_loss"][2] == pytest.approx(LOSSES[32:].mean())


def test_every_batch_is_kept_under_steps_per_execution(monkeypatch):
    monkeypatch.setattr("keras_snapshot.momentum.loss_variation._BATCHES_BETWEEN_READS", 7)
    history = replay(echo(steps_per_execution=3), LOSSES, 2, epochs=2)
    assert_cvs(history, by_batch(LOSSES, 2) * 2)


def test_weights_scale_losses_and_a_weight_of_zero_drops_a_sample():
    weights = RANDOM.uniform(0.5, 2, 40) * (np.arange(40) % 5 > 0)
    weights[30:] = 0
    model = echo()
    history = replay(model, LOSSES, 10, sample_weight=weights)
    expected = by_batch((LOSSES * weights)[weights > 0], 8)
    assert_cvs(history, [*expected, 0])
    assert model.history.history["loss_cv"] == [pytest.approx(np.mean(expected), rel=1e-5)]


@pytest.mark.parametrize("how", ["mask_zero", "ignore_class", "weights"])
def test_padding_is_left_out(how):
    lengths = np.array([4, 1, 0, 3, 2, 4])
    present = np.arange(4) < lengths[:, None]
    tokens, labels = RANDOM.integers(1, 5, (6, 4)) * present, RANDOM.integers(0, 3, (6, 4))
    embedding = layers.Embedding(5, 3, "random_normal", mask_zero=how == "mask_zero")
    model = keras.Sequential([keras.Input((4,), dtype="int32"), embedding])
    model.set_weights([table := RANDOM.normal(size=(5, 3))])
    ignored = -1 if how == "ignore_class" else None
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=ignored)
    model.compile(keras.optimizers.SGD(**FROZEN), loss)
    each = np.log(np.exp(table[tokens]).sum(axis=-1)) - table[tokens, labels]
    expected = (each * present).sum(axis=1)[lengths > 0] / lengths[lengths > 0]
    y = np.where(present, labels, -1) if ignored else labels
    weights = present.astype("float32") if how == "weights" else None
    assert_cvs(measure(model, tokens, y, 6, sample_weight=weights), [cv(expected)])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_outputs_add_up_as_they_do_in_the_loss(reduction):
    inputs = keras.Input((3, 2))
    outputs = {"a": layers.Dense(1)(layers.Flatten()(inputs)), "b": layers.Dense(2)(inputs)}
    model = keras.Model(inputs, outputs)
    losses = {"a": "mse", "b": keras.losses.MeanAbsoluteError(reduction)}
    model.compile(keras.optimizers.SGD(**FROZEN), losses, loss_weights={"a": 2.0, "b": 0.1})
    x = RANDOM.normal(size=(8, 3, 2)).astype("float32")
    y = {"a": RANDOM.normal(size=(8, 1)), "b": RANDOM.normal(size=(8, 3, 2))}
    weights = {"a": RANDOM.uniform(size=8), "b": np.ones((8, 3))}
    found = model.predict(x, verbose=0)
    a = weights["a"] * (found["a"] - y["a"])[:, 0] ** 2
    b = np.abs(found["b"] - y["b"]).mean(axis=(1, 2)) * (8 * 3 if reduction == "sum" else 1)
    assert_cvs(measure(model, x, y, 8, sample_weight=weights), [cv(2 * a + 0.1 * b)])
    assert model.history.history["loss"] == [pytest.approx(np.mean(2 * a + 0.1 * b), rel=1e-5)]


def test_extreme_losses():
    alike = np.float32(1e6) + np.arange(4, dtype="float32")
    batches = [[0, 0, 0, 0], [-1, 1, -1, 1], [-1, -3, -1, -3], alike]
    assert_cvs(replay(echo(), np.concatenate(batches), 4), [0, 1e6, 0.5, cv(alike)])


def test_batches_of_one_use_running_moments():
    losses = np.random.default_rng(0).gamma(9, size=300)
    history = replay(echo(steps_per_execution=10), losses, 1)
    assert history["loss_cv"][0] == 0
    assert np.mean(history["loss_cv"][20:]) == pytest.approx(cv(losses), rel=0.1)


def test_a_steep_descent_at_batch_one_is_not_taken_for_noise():
    assert max(replay(echo(), 0.95 ** np.arange(60), 1)["loss_cv"]) < 0.04


def test_a_last_batch_of_one_takes_after_the_others():
    history = replay(echo(), [1, 3] * 20 + [2], 4)
    assert history["loss_cv"][-1] == pytest.approx(0.5, rel=0.1)


def test_there_is_one_forward_pass_and_one_call_of_the_loss():
    calls = []

    def counted(name, result):
        calls.append(name)
        return result

    layer = layers.Lambda(lambda x: counted("model", x), output_shape=(1,))
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1), layer])
    model.compile("sgd", lambda y, found: counted("loss", (y - found) ** 2), run_eagerly=True)
    replay(
        model, LOSSES, 20, keras.callbacks.LambdaCallback(on_train_begin=lambda _: calls.clear())
    )
    assert calls == ["model", "loss"] * 2


def test_training_is_the_same_and_the_model_is_left_as_it_was(tmp_path):
    x, y = blobs()
    options = {"batch_size": 8, "shuffle": False, "verbose": 0, "validation_data": (x, y)}
    plain, model = classifier(), classifier()
    model.set_weights(plain.get_weights())
    for one in (plain, model):
        one.compile("adam", keras.losses.SparseCategoricalCrossentropy(), metrics=["accuracy"])
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "during.keras")
    model.fit(x, y, callbacks=[ks.LossVariation(), saver], **options)
    plain.fit(x, y, **options)
    for one, other in [
        (model, plain),
        (model.loss, plain.loss),
        (model.optimizer, plain.optimizer),
    ]:
        assert set(vars(one)) == set(vars(other))
    assert model.metrics_names == plain.metrics_names
    saved = keras.saving.load_model(tmp_path / "during.keras")
    assert saved.evaluate(x, y, verbose=0) == pytest.approx(plain.evaluate(x, y, verbose=0))

    with pytest.raises(CrashError):
        model.fit(x, y, callbacks=[ks.LossVariation(), crash_after(3)], **options)
    plain.fit(x, y, **options)
    expected = plain.fit(x, y, **options).history
    found = model.fit(x, y, **options).history
    assert found == {name: pytest.approx(values, rel=1e-5) for name, values in expected.items()}
    assert set(vars(model)) == set(vars(plain))


class Delegating(keras.Sequential):
    def train_step(self, *arguments):
        return super().train_step(*arguments)

    def compute_loss(self, *arguments, **options):
        return super().compute_loss(*arguments, **options) + 5.0


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(y * y_pred)


class Twice(keras.Sequential):
    def compute_loss(self, *arguments, **options):
        once = super().compute_loss
        return once(*arguments, **options) + once(*arguments, **options)


class Idle(keras.Sequential):
    def train_step(self, *arguments):
        return ({}, arguments[0]) if arguments[1:] else {}


def test_a_step_of_ones_own_is_measured_if_it_uses_the_compiled_loss():
    assert_cvs(replay(echo(kind=Delegating), LOSSES, 20), by_batch(LOSSES, 20))


@pytest.mark.parametrize(
    ("kind", "rolloff", "cause"),
    [
        (OwnLoss, False, "goes round the compiled loss"),
        (OwnLoss, True, "updates before any loss was seen"),
        (Twice, False, "more than once"),
        (Idle, False, "goes round the compiled loss"),
    ],
)
def test_a_step_that_cannot_be_measured_is_refused(kind, rolloff, cause):
    model = echo(ks.RolloffSGD(0.0, rolloff=rolloff), kind)
    with pytest.raises(ValueError, match=f"LossVariation cannot measure this model: .*{cause}"):
        replay(model, LOSSES, 20)
    assert model.get_weights() == [1]


def test_other_mistakes_are_named():
    model = echo()
    with pytest.raises(ValueError, match="only one LossVariation"):
        replay(model, LOSSES, 20, ks.LossVariation())
    model.compile("sgd", lambda y, found: ops.mean(y * found))
    with pytest.raises(ValueError, match="one number for the whole batch"):
        replay(model, LOSSES, 20)
    model = OwnLoss([keras.Input((1,)), layers.Dense(1)])
    model.compile("sgd")
    with pytest.raises(ValueError, match="compiled without a loss"):
        replay(model, LOSSES, 20)
