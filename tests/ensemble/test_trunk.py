"""Layers that are identical in all members are held once and run once."""

import gc

import keras
import pytest
from keras import layers

import keras_snapshot as ks
from tests.ensemble.zoo import X, Y, sequential
from tests.helpers import CAN_EXPORT, assert_close, predictions, train


@keras.saving.register_keras_serializable("tests")
class Counted(layers.Dense):
    calls = 0

    def call(self, inputs):
        Counted.calls += 1
        return super().call(inputs)


def transfer(frozen=2, nested=True, name="counted"):
    """The same pretrained backbone, with its first layers frozen, under a new head."""
    stack = [
        Counted(50, "tanh", kernel_initializer=keras.initializers.HeNormal(n), name=f"{name}_{n}")
        for n in (1, 2)
    ]
    for layer in stack[:frozen]:
        layer.trainable = False
    inputs = keras.Input((4,))
    x = layers.Rescaling(0.5)(inputs)
    x = sequential((4,), *stack)(x, training=False) if nested else stack[1](stack[0](x))
    return keras.Model(inputs, layers.Dense(3, "softmax")(layers.Dropout(0.1)(x)))


def calls_of(model):
    Counted.calls = 0
    model(X)
    return Counted.calls


def size(model):
    return sum(int(keras.ops.size(weight)) for weight in model.weights)


@pytest.mark.parametrize("by_model", [False, True])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("frozen", "shared"), [(2, 250 + 2550), (1, 250)])
def test_a_frozen_backbone_of_a_run(run, tmp_path, frozen, shared, nested, by_model):
    model = transfer(frozen, nested)
    expected = predictions(model, train(model, run, X, Y), X).mean(axis=0)
    loaded = ks.SnapshotEnsemble.from_directory(run, model=model if by_model else None)
    loaded.save(tmp_path / "e.keras")
    for ensemble in (loaded, keras.saving.load_model(tmp_path / "e.keras")):
        assert_close(ensemble.predict(X, verbose=0), expected)
        assert size(ensemble) == 2 * size(model) - shared
        assert calls_of(ensemble) == 4 - frozen


def test_the_other_copies_are_freed(run, tmp_path):
    def alive():
        gc.collect()
        return sum(type(one) is Counted and one.name.startswith("ours") for one in gc.get_objects())

    train(model := transfer(name="ours"), run, X, Y)
    before = alive()
    assert before == len(model.layers[2].layers)
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    assert alive() == before + 2
    ensemble.save(tmp_path / "e.keras")
    reloaded = keras.saving.load_model(tmp_path / "e.keras")
    assert alive() == before + 4
    assert len(reloaded.members) == 2


@pytest.mark.parametrize("how", ["sequential", "stacked"])
def test_models_in_memory_share_what_is_frozen_and_are_left_as_they_were(how):
    models = [transfer(1) for _ in range(3)]
    expected = sum(model.predict(X, verbose=0) for model in models) / 3
    ensemble = ks.SnapshotEnsemble(models, execution=how)
    assert_close(ensemble.predict(X, verbose=0), expected)
    assert size(ensemble) == 3 * size(models[0]) - 2 * 250
    assert ensemble.members[-1] is models[-1]
    assert_close(sum(model.predict(X, verbose=0) for model in models) / 3, expected)
    assert len({id(weight) for model in models for weight in model.weights}) == 18


def test_frozen_layers_that_differ_stay_apart_also_in_a_file(tmp_path):
    models = [transfer(), transfer()]
    bias = models[0].weights[1]
    bias.assign(bias + 1e-6)
    ks.SnapshotEnsemble(models).save(tmp_path / "e.keras")
    reloaded = keras.saving.load_model(tmp_path / "e.keras")
    assert size(reloaded) == 2 * size(models[0]) - 2550
    assert calls_of(reloaded) == 4


@pytest.mark.skipif(not CAN_EXPORT, reason="needs TensorFlow")
@pytest.mark.parametrize("how", ["sequential", "stacked"])
def test_an_export_holds_the_backbone_once(tmp_path, how):
    import tensorflow as tf

    ensemble = ks.SnapshotEnsemble([transfer() for _ in range(3)], execution=how)
    ensemble.export(tmp_path, verbose=False)
    served = tf.saved_model.load(str(tmp_path))
    assert_close(served.serve(X).numpy(), ensemble.predict(X, verbose=0))
    assert sum(one.shape == (50, 50) for one in served.variables) == 1


def test_layers_that_have_yet_to_be_adapted_are_not_tied():
    models = [sequential((4,), layers.Normalization(), layers.Dense(1)) for _ in range(2)]
    ensemble = ks.SnapshotEnsemble(models)
    for scale, model in enumerate(models, 1):
        model.layers[0].adapt(scale * X)
    assert_close(ensemble(X), sum(model.predict(X, verbose=0) for model in models) / 2)


class Extra(layers.Layer):
    def call(self, inputs, extra=None):
        return inputs if extra is None else inputs + extra


def test_an_optional_input_stays_optional():
    def build():
        inputs = {"a": keras.Input((4,), name="a"), "b": keras.Input((4,), name="b", optional=True)}
        frozen = layers.Dense(2, kernel_initializer="ones", trainable=False)
        return keras.Model(inputs, layers.Dense(1)(frozen(Extra()(inputs["a"], inputs["b"]))))

    models, x = [build(), build()], {"a": X, "b": None}
    assert_close(
        ks.SnapshotEnsemble(models)(x), sum(model.predict(x, verbose=0) for model in models) / 2
    )


@keras.saving.register_keras_serializable("tests")
class Doubled(layers.Layer):
    def call(self, inputs):
        return 2 * inputs


def test_a_runs_own_stateless_layer_does_not_end_the_trunk(run):
    train(sequential((4,), Doubled(), transfer()), run, X, Y)
    assert calls_of(ks.SnapshotEnsemble.from_directory(run)) == 2
