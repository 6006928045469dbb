"""The members' own `predict_step`, `test_step`, `compute_loss` and metrics carry over."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import softmax

import keras_snapshot as ks
from tests.ensemble.zoo import X, Y
from tests.helpers import assert_close, checkpoint
from tests.tuning.test_distill import first_loss

load = ks.SnapshotEnsemble.from_directory
registered = keras.saving.register_keras_serializable("tests")
FROM_LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
IS_JAX = keras.backend.backend() == "jax"


class Plain(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = layers.Dense(3)

    def build(self, input_shape):
        self.head.build(input_shape)

    def call(self, x):
        return self.head(x)


def then(function, result):
    """Apply `function` to what a step gives, which on JAX comes with the state."""
    return (function(result[0]), *result[1:]) if IS_JAX else function(result)


@registered
class InLogs(Plain):
    def predict_step(self, *arguments):
        return then(ops.exp, super().predict_step(*arguments))


@registered
class Probabilities(Plain):
    def predict_step(self, *arguments):
        return then(lambda z: {"p": ops.softmax(z)}, super().predict_step(*arguments))


@registered
class Weighted(Plain):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.largest = keras.metrics.Mean(name="largest")

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        self.largest.update_state(ops.max(y_pred, axis=-1))
        return ops.mean(ops.square(x[:, :1] * (y - y_pred)))


@registered
class Twice(Plain):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return 2 * super().compute_loss(x, y, y_pred, sample_weight, training)


@registered
class Negated(Plain):
    def test_step(self, *arguments):
        x, y = arguments[-1]
        return super().test_step(*arguments[:-1], (x, -y))

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return super().compute_metrics(x, y + 1, y_pred, sample_weight)


@registered
class Configured(Plain):
    """What its methods need comes from its constructor and from `compile`."""

    def __init__(self, delta=1.0, squash="relu", **kwargs):
        super().__init__(**kwargs)
        self.huber, self.squash = keras.losses.Huber(delta), getattr(ops, squash)

    def compile(self, optimizer, factor):
        super().compile(optimizer)
        self.factor = factor

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return self.factor * self.huber(y, y_pred)

    def predict_step(self, *arguments):
        return then(self.squash, super().predict_step(*arguments))


def trained(kind, run, y=X[:, :3], loss="mse", **options):
    model = kind()
    model.compile(keras.optimizers.SGD(0.3), loss, **options)
    model.fit(X, y, 8, 3, 0, [checkpoint(run, 3)])
    each = np.array([ops.convert_to_numpy(member(X)) for member in load(run).members])
    return model, each


def test_real_values_are_the_mean_of_each_members_prediction(run, tmp_path):
    _, each = trained(InLogs, run)
    load(run).save(tmp_path / "e.keras")
    for ensemble in load(run), keras.saving.load_model(tmp_path / "e.keras"):
        assert_close(ensemble.predict(X, 7, verbose=0), np.exp(each).mean(axis=0))
        assert_close(ensemble.predict_members(X, verbose=0), np.exp(each))
        assert_close(ensemble(X), each.mean(axis=0))
    student = ks.distill(load(run), X, epochs=1, verbose=0)
    assert_close(student.predict(X, verbose=0), np.exp(each[-1]), atol=0.1)


def test_a_step_for_classes_gets_the_tuned_ensemble(run):
    _, each = trained(Probabilities, run, Y, FROM_LOGITS)
    mean = softmax(each, -1).mean(axis=0)
    assert_close(load(run).predict(X, 7, verbose=0), {"p": mean})
    tuned = ks.calibrate(load(run), X, np.where(np.arange(24) % 6, Y, 0))
    expected = softmax(np.log(mean) / tuned.temperature, -1)
    assert tuned.temperature != 1
    assert_close(tuned.predict(X, verbose=0), {"p": expected})


def test_a_loss_and_a_metric_of_the_models_own(run):
    _, each = trained(Weighted, run, loss=None)
    mean = each.mean(axis=0)
    expected = {
        "loss": np.square(X[:, :1] * (X[:, :3] - mean)).mean(),
        "largest": mean.max(1).mean(),
    }
    for _ in range(2):
        found = load(run).evaluate(X, X[:, :3], 8, verbose=0, return_dict=True)
        assert found == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_builds_on_the_compiled_one_evaluates_and_distils(run):
    _, each = trained(Twice, run)
    expected = 2 * np.square(X[:, :3] - each.mean(axis=0)).mean()
    assert load(run).evaluate(X, X[:, :3], verbose=0) == pytest.approx(expected, rel=1e-5)
    found = first_loss(load(run), X, X[:, :3], label_weight=1)
    assert found == pytest.approx(2 * np.square(X[:, :3] - each[-1]).mean(), rel=1e-4)


def test_what_only_those_methods_read_carries_over(run):
    model, _ = trained(lambda: Configured(0.1, "tanh"), run, loss=3.0)
    ensemble, data = load(run, last=1), (X, X[:, :3])
    for found in ensemble, ks.average_weights(ensemble, X):
        assert_close(found.predict(X, verbose=0), model.predict(X, verbose=0))
        assert found.evaluate(*data, verbose=0) == pytest.approx(
            model.evaluate(*data, verbose=0), 1e-5
        )
    with pytest.raises(ValueError, match="`student` has none"):
        ks.distill(ensemble, X, student=Plain())


def test_a_plain_student_learns_from_the_members_own_loss(run):
    trained(Weighted, run, loss=None)
    (student := Plain())(X)
    expected = np.square(X[:, :1] * (X[:, :3] - ops.convert_to_numpy(student(X)))).mean()
    found = first_loss(load(run), X, X[:, :3], student=student, label_weight=1)
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_test_step_and_metrics_of_the_models_own(run):
    _, each = trained(Negated, run, metrics=["mae"])
    residuals = each.mean(axis=0) + X[:, :3]
    expected = [np.square(residuals).mean(), abs(residuals - 1).mean()]
    assert load(run).evaluate(X, X[:, :3], 8, verbose=0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.backends("tensorflow", "torch")
def test_steps_that_go_round_the_models_call():
    class Direct(Plain):
        def predict_step(self, data):
            return 2 * self.head(keras.utils.unpack_x_y_sample_weight(data)[0])

        def test_step(self, data):
            return {"loss": ops.mean(self.head(data[0]))}

    members = [Direct(), Direct()]
    mean = np.mean([ops.convert_to_numpy(member(X)) for member in members], axis=0)
    members[-1].compile("sgd")
    ensemble = ks.SnapshotEnsemble(members, output_kinds="values")
    assert_close(ensemble.predict(X, verbose=0), 2 * mean)
    with pytest.raises(ValueError, match="`compile` on the ensemble with a loss"):
        ensemble.evaluate(X, X[:, :3], verbose=0)
    ensemble.compile(loss="mse")
    assert ensemble.evaluate(X, 0 * mean, verbose=0) == pytest.approx(np.square(mean).mean(), 1e-5)


def test_stacked_members_keep_their_penalties_in_the_loss():
    members = [
        keras.Sequential([keras.Input((4,)), layers.Dense(3, activity_regularizer="l2")])
        for _ in "ab"
    ]
    members[-1].compile(loss="mse")
    stacked, plain = (
        ks.SnapshotEnsemble(members, execution=how) for how in ("stacked", "sequential")
    )
    assert stacked.evaluate(X, X[:, :3], verbose=0) == pytest.approx(
        plain.evaluate(X, X[:, :3], verbose=0)
    )


class Masked(Plain):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.square(y["values"] - y_pred) * y["mask"])


def test_labels_in_a_form_of_the_losss_own_distil():
    (member := Masked())(X)
    member.compile("sgd")
    y = {"values": X[:, :3], "mask": (X[:, 1:] > 0).astype("float32")}
    expected = np.mean(np.square(y["values"] - member.predict(X, verbose=0)) * y["mask"])
    found = first_loss(ks.SnapshotEnsemble([member]), X, y, label_weight=1)
    assert found == pytest.approx(expected, rel=1e-4)
