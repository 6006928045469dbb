"""Subclassed models, in the styles that people write them."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_snapshot as ks
from tests.ensemble.zoo import SPARSE, TOKENS, X, Y
from tests.helpers import assert_close, checkpoint, predictions, train

load = ks.SnapshotEnsemble.from_directory
registered = keras.saving.register_keras_serializable("tests")


class WithHead(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dropout, self.head = layers.Dropout(0.5), layers.Dense(3, "softmax")


@registered
class NamesItsInput(WithHead):
    def call(self, x):
        return self.head(x)


@registered
class RequiresTraining(WithHead):
    def call(self, x, training):
        return self.head(self.dropout(x, training=training))


@registered
class TrainsByDefault(WithHead):
    def call(self, x, training=True):
        return self.head(self.dropout(x, training=training))


@registered
class AddsALoss(WithHead):
    def call(self, x):
        self.add_loss(ops.mean(x * x))
        return self.head(x)


@registered
class NeedsIntegers(WithHead):
    def call(self, tokens):
        return self.head(ops.mean(ops.take(ops.eye(5), tokens, axis=0), axis=1))


@registered
class FunctionalWithOwnCall(keras.Model):
    def __init__(self, **kwargs):
        inputs = keras.Input((4,))
        super().__init__(inputs, layers.Dense(3, "softmax")(inputs), **kwargs)
        self.factor = 3

    def call(self, inputs, training=None):
        return super().call(inputs * self.factor)

    def get_config(self):
        return {}


@pytest.mark.filterwarnings("ignore:.*cannot be built automatically", "ignore:`build..` was called")
@pytest.mark.parametrize(
    "kind",
    [
        NamesItsInput,
        RequiresTraining,
        TrainsByDefault,
        AddsALoss,
        NeedsIntegers,
        FunctionalWithOwnCall,
    ],
)
def test_from_a_directory_from_memory_and_from_a_file(kind, run, tmp_path):
    x = TOKENS if kind is NeedsIntegers else X
    model = kind()
    members = predictions(model, train(model, run, x, Y), x)
    load(run).save(tmp_path / "ensemble.keras")
    reloaded = keras.saving.load_model(tmp_path / "ensemble.keras")
    for ensemble in load(run), load(run, model=model), reloaded:
        assert_close(ensemble.predict(x, verbose=0), members.mean(axis=0))
    assert_close(reloaded.predict_members(x, verbose=0), members)
    assert_close(ks.SnapshotEnsemble([model]).predict(x, verbose=0), members[-1])


def test_the_users_own_save_is_unaffected(run, tmp_path):
    model = NamesItsInput()
    train(model, run, X, Y)
    model.save(tmp_path / "model.keras")
    assert_close(
        keras.saving.load_model(tmp_path / "model.keras").get_weights(), model.get_weights()
    )


def test_a_wrong_output_name_fails_before_the_first_update(run):
    model = NamesItsInput()
    with pytest.raises(ValueError, match="whose outputs are"):
        train(model, run, X, Y, output_kinds={"nope": "softmax"})
    assert not (run / "manifest.json").exists()


class Peeks(WithHead):
    def call(self, x):
        return self.head(self.dropout(x) + 0 * float(ops.max(x)))


@pytest.mark.backends("tensorflow")
def test_a_model_that_must_run_eagerly(run):
    model = Peeks()
    model(X)
    model.compile("sgd", SPARSE, run_eagerly=True)
    model.fit(X, Y, epochs=2, verbose=0, callbacks=[checkpoint(run, 2)])
    ensemble = load(run, last=1, model=model)
    assert_close(ensemble.predict(X, verbose=0), model.predict(X, verbose=0))
    assert_close(ensemble.predict_members(X, verbose=0)[0], model.predict(X, verbose=0))


@pytest.mark.backends("jax")
def test_a_model_that_must_not_be_compiled_by_jax():
    model = Peeks()
    expected = np.array(model(X))
    model.compile("sgd", SPARSE, jit_compile=False)
    ensemble = ks.SnapshotEnsemble([model])
    assert_close(ensemble.predict(X, verbose=0), expected)
    assert_close(ensemble.predict_members(X, verbose=0)[0], expected)
