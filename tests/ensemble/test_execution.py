"""However the members are run, the ensemble gives what they give one by one."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_snapshot as ks
from keras_snapshot.compat import backend
from tests.ensemble.zoo import PIXELS, TOKENS, X, adapted, every_case, sequential
from tests.helpers import CAN_EXPORT, assert_close, classifier, train

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

needs_export = pytest.mark.skipif(not CAN_EXPORT, reason="needs TensorFlow")


def mean_of(members, x):
    return np.mean([keras.ops.convert_to_numpy(member(x)) for member in members], axis=0)


def convnet():
    stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5)]
    model = sequential((5, 5, 4), *stack, layers.Flatten(), layers.Dense(3, "softmax"))
    model.set_weights([w + np.random.uniform(0, 0.2, w.shape) for w in model.get_weights()])
    return model


def transformer():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(5, 4, mask_zero=True, embeddings_initializer="he_normal")(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    return keras.Model(tokens, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))


def stacks(ensemble, rows):
    return (
        ensemble.core.runner().stack_for("auto", rows, keras.backend.backend() != "torch")
        is not None
    )


@every_case
def test_stacked_members_predict_and_evaluate_as_others_do(run, case):
    train(case.build(), run, case.x, case.y, case.loss, case.metrics)
    plain, stacked = (
        ks.SnapshotEnsemble.from_directory(run, execution=how) for how in ("sequential", "stacked")
    )
    assert_close(stacked.predict(case.x, 10, verbose=0), plain.predict(case.x, verbose=0))
    if not any(layer.activity_regularizer for layer in plain.members[0].layers):
        assert_close(*(one.evaluate(case.x, case.y, verbose=0) for one in (stacked, plain)))


@pytest.mark.parametrize("how", ["auto", "stacked", "sequential"])
@pytest.mark.parametrize(("build", "x"), [(convnet, PIXELS), (transformer, TOKENS)])
def test_a_call_is_the_mean_of_the_members_as_they_are_now(build, x, how):
    members = [build() for _ in range(3)]
    ensemble = ks.SnapshotEnsemble(members, execution=how)
    assert_close(ensemble(x), mean_of(members, x))
    members[0].set_weights(build().get_weights())
    assert_close(ensemble.predict(x, verbose=0), mean_of(members, x))
    assert ensemble.count_params() == 3 * members[0].count_params()


@pytest.mark.parametrize("one_model", [False, True])
def test_views_are_stacked_too(one_model):
    members = [convnet()] * 3 if one_model else [convnet() for _ in range(3)]
    views = ks.ImageView.spread(3)
    expected = [mean_of([m], view(PIXELS)) for m, view in zip(members, views, strict=True)]
    ensemble = ks.SnapshotEnsemble(members, views=views, execution="stacked")
    assert_close(ensemble.predict(PIXELS, verbose=0), np.mean(expected, axis=0))


def with_own_normalization(data):
    return sequential((4,), adapted(layers.Normalization(), data), layers.Dense(3, "softmax"))


@pytest.mark.parametrize(
    "build",
    [
        lambda: [classifier(), classifier(hidden="tanh")],
        lambda: [with_own_normalization(X), with_own_normalization(3 * X)],
        lambda: [sequential((4,), layers.Rescaling(k), classifier()) for k in (1, 2)],
        lambda: [keras.Model(x := keras.Input((4,)), classifier()(x + k)) for k in (1, 2)],
        lambda: [
            sequential((4,), layers.Lambda(lambda x, k=k: x * k), classifier()) for k in (1, 2)
        ],
    ],
    ids=["activation", "adapted", "setting", "constant", "lambda"],
)
def test_members_that_differ_in_more_than_weights_are_neither_stacked_nor_shared(build):
    members = build()
    assert_close(ks.SnapshotEnsemble(members).predict(X[:1], verbose=0), mean_of(members, X[:1]))
    with pytest.raises(ValueError, match="cannot be stacked"):
        ks.SnapshotEnsemble(members, execution="stacked")


def test_the_default_goes_by_the_hardware_the_model_and_the_batch(monkeypatch):
    convnets = ks.SnapshotEnsemble([convnet(), convnet()])
    recurrent = ks.SnapshotEnsemble([sequential((3, 2), layers.GRU(2)) for _ in range(2)])
    dense = ks.SnapshotEnsemble([classifier(), classifier()])
    assert not any([stacks(convnets, 1), stacks(dense, 10**6)])
    assert stacks(dense, 1) == (keras.backend.backend() == "torch")
    monkeypatch.setattr(backend, "on_accelerator", lambda: True)
    convnets = ks.SnapshotEnsemble(convnets.members)
    assert stacks(dense, 1024)
    assert stacks(convnets, 1024) == (keras.backend.backend() != "tensorflow")
    assert not any([stacks(recurrent, 1), stacks(dense, 10**9)])


@pytest.mark.backends("torch")
def test_the_device_for_shapes_is_no_accelerator():
    backend.on_accelerator.cache_clear()
    with keras.device("meta"):
        assert not backend.on_accelerator()


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match="`execution` must be one of"):
        ks.SnapshotEnsemble([classifier()], execution="fast")


def test_the_choice_is_saved(tmp_path):
    ensemble = ks.SnapshotEnsemble([convnet(), convnet()], execution="stacked")
    ensemble.save(tmp_path / "e.keras")
    reloaded = keras.saving.load_model(tmp_path / "e.keras")
    assert reloaded.execution == "stacked"
    assert_close(reloaded(PIXELS), mean_of(ensemble.members, PIXELS))


@needs_export
@pytest.mark.parametrize("how", ["stacked", "sequential"])
@pytest.mark.parametrize(("build", "x"), [(convnet, PIXELS), (transformer, TOKENS)])
def test_an_export_holds_each_weight_once_in_the_form_that_it_runs(tmp_path, build, x, how):
    import tensorflow as tf

    ensemble = ks.SnapshotEnsemble([build() for _ in range(3)])
    ensemble.export(tmp_path, verbose=False, execution=how)
    served = tf.saved_model.load(str(tmp_path))
    assert_close(served.serve(x).numpy(), mean_of(ensemble.members, x))
    weights = [one for one in served.variables if one.dtype.is_floating]
    assert sum(one.shape.num_elements() for one in weights) == ensemble.count_params()
    assert len(weights) == len(ensemble.weights) // (3 if how == "stacked" else 1)


class Subspace(layers.Layer):
    """It keeps its one setting where no config shows it."""

    def __init__(self, index):
        super().__init__()
        self._kept = np.arange(4) != index

    def call(self, inputs):
        return inputs * keras.ops.convert_to_tensor(self._kept, "float32")


def leaky(slope):
    def activation(x):
        return keras.ops.leaky_relu(x, slope)

    return activation


class Summed(layers.Layer):
    def call(self, inputs):
        return inputs["name"] + inputs["seed"]


def with_named_arguments(_):
    x = keras.Input((4,))
    return keras.Model(x, Summed()({"name": layers.Dense(4)(x), "seed": x}))


@pytest.mark.parametrize(
    "build",
    [
        lambda k: sequential((4,), Subspace(k), classifier()),
        lambda k: classifier(hidden=leaky(k / 2)),
        lambda k: sequential((4,), layers.Activation(leaky(k / 2)), classifier()),
        with_named_arguments,
        lambda k: keras.Model(x := keras.Input((4,)), keras.ops.roll(x, np.int64(k), axis=1)),
    ],
    ids=["private setting", "activation", "activation layer", "argument names", "no config"],
)
def test_code_of_the_users_is_not_taken_for_the_same(build):
    members = [build(k) for k in range(3)]
    ensemble = ks.SnapshotEnsemble(members)
    assert_close(ensemble(X), mean_of(members, X))
    assert_close(ensemble.predict(X, verbose=0), mean_of(members, X))


@pytest.mark.parametrize("how", ["auto", "stacked"])
def test_a_float32_layer_keeps_its_precision_under_a_mixed_policy(how):
    keras.config.set_dtype_policy("mixed_bfloat16")
    bias = keras.initializers.Constant(1001.9)
    options = {"kernel_initializer": "zeros", "bias_initializer": bias, "dtype": "float32"}
    members = [sequential((4,), layers.Dense(1, **options)) for _ in range(2)]
    found = ks.SnapshotEnsemble(members, execution=how).predict(X, verbose=0)
    assert_close(found, np.full((24, 1), 1001.9))
