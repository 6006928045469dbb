"""A member is the model that was trained: from a run, from a saved ensemble, and as a copy."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_snapshot as ks
from keras_snapshot.utils import trials
from tests.ensemble.zoo import X, Y, sequential
from tests.helpers import ROOT, assert_close, checkpoint, classifier, python, saved, train

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*cannot be built automatically", "ignore:`build..` was called"
)

load = ks.SnapshotEnsemble.from_directory
registered = keras.saving.register_keras_serializable("tests")
TARGETS = X[:, :1]


@dataclasses.dataclass
class Options:
    offset: float = 0.0


@registered
class Net(keras.Model):
    """It has no `get_config`, and keeps no argument under its own name."""

    def __init__(
        self, widths=(), y_scale=1.0, options=None, shift=None, start="glorot_uniform", **kwargs
    ):
        super().__init__(**kwargs)
        self.late = None
        self.stack = [layers.Dense(width, "tanh") for width in widths]
        self.head = layers.Dense(1, kernel_initializer=start)
        self._inverse, self.cfg = 1 / y_scale, options or Options()
        self.mean = np.zeros(4, "float32") if shift is None else shift

    def build(self, input_shape):
        self.late = layers.Dense(4)
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        x = self.late(x - self.mean)
        for layer in self.stack:
            x = layer(x)
        return self.head(x) * self.gain / self._inverse + self.cfg.offset


@registered
class Forgetful(layers.Layer):
    def __init__(self, units=2, activation=None, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(units, activation)

    def call(self, x):
        return self.dense(x)

    def get_config(self):
        return super().get_config()


@registered
class Gain(layers.Layer):
    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self._gain = gain

    def call(self, x):
        return x * self._gain


@registered
class Wired(keras.Model):
    def __init__(self, width=2, factor=1.0):
        inputs, head = keras.Input((4,)), layers.Dense(1)
        super().__init__(inputs, head(layers.Dense(width, "tanh")(inputs)))
        self.head, self.factor = head, factor

    def call(self, x, training=None):
        return super().call(x) * self.factor + self.head.bias


@registered
class Stack(keras.Sequential):
    def __init__(self, width):
        super().__init__([keras.Input((4,)), layers.Dense(width), layers.Dense(1)])


@registered
class Louder(layers.Dense):
    def __init__(self, units, volume=1.0, **kwargs):
        super().__init__(units, **kwargs)
        self.volume = volume

    def call(self, x):
        return super().call(x) * self.volume


@registered
class Block(layers.Layer):
    def __init__(self, units=2, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(units)

    def call(self, x):
        return self.dense(x)


@registered
class OfBlocks(keras.Model):
    def __init__(self, width=2, **kwargs):
        super().__init__(**kwargs)
        self.first, self.last = Block(width), Block(1)

    def call(self, x):
        return self.last(self.first(x))


@registered
class WithEncoder(keras.Model):
    def __init__(self, width=2):
        code = layers.Dense(width, "tanh")(inputs := keras.Input((4,)))
        super().__init__(inputs, layers.Dense(1)(code))
        self.encoder = keras.Model(inputs, code)


@registered
class Transposed(layers.Layer):
    def __init__(self, dense):
        super().__init__()
        self.dense = dense

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.dense.kernel))


def tied():
    inputs, dense = keras.Input((4,)), layers.Dense(3)
    return keras.Model(inputs, layers.Dense(1)(Transposed(dense)(dense(inputs))))


def shared_with_an_inner_model():
    shared, inner, outer = layers.Dense(4), keras.Input((4,)), keras.Input((4,))
    return keras.Model(outer, layers.Dense(1)(shared(keras.Model(inner, shared(inner))(outer))))


def out(model):
    return model.predict(X, verbose=0).astype(float)


def everywhere(ensemble, folder):
    """`ensemble` of one member, the same from a file, and one network made of it, from a file."""
    ensemble.save(folder / "e.keras")
    network = ks.average_weights(ensemble, X)
    network.save(folder / "n.keras")
    reloaded = (keras.saving.load_model(folder / name) for name in ("e.keras", "n.keras"))
    return [ensemble, network, *reloaded]


BUILDS = {
    "a number": lambda: Net(y_scale=100.0),
    "layers": lambda: Net(widths=(4, 4, 3)),
    "an object": lambda: Net(options=Options(offset=5.0)),
    "an array": lambda: Net(shift=np.arange(4, dtype="float32")),
    "within a graph": lambda: sequential((4,), Net(widths=(2,), y_scale=3.0)),
    "left out of a config": lambda: sequential((4,), Forgetful(5, "tanh"), layers.Dense(1)),
    "a functional subclass": lambda: Wired(5, 3.0),
    "a Sequential subclass": lambda: Stack(5),
    "a subclass of a layer": lambda: sequential((4,), Louder(1, 4.0)),
    "layers with defaults": lambda: OfBlocks(5),
    "a part of its own graph": lambda: WithEncoder(5),
    "a tied layer": tied,
    "a shared layer": shared_with_an_inner_model,
}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_what_keras_would_reload_wrongly_comes_back_as_it_was(run, tmp_path, build):
    train(model := build(), run, X, TARGETS, "mse")
    for found in [*everywhere(load(run, last=1), tmp_path), load(run, last=1, model=build)]:
        assert_close(out(found), out(model), atol=1e-4)
    ensemble = ks.SnapshotEnsemble([*load(run).members, model, model])
    ensemble.save(tmp_path / "e.keras")
    assert_close(out(keras.saving.load_model(tmp_path / "e.keras")), out(ensemble), atol=1e-4)


def test_an_argument_that_shows_only_after_training(run):
    train(model := sequential((4,), Net(y_scale=9.0, start="zeros")), run, X, TARGETS, "mse")
    assert_close(out(load(run, last=1)), out(model))


def test_a_model_that_keras_reloads_rightly_needs_no_package(run):
    train(Net(), run, X, TARGETS, "mse")
    assert b"keras_snapshot" not in (run / saved(run, "file")[0]).read_bytes()


@pytest.mark.slow
def test_a_model_in_full_opens_in_another_process(run):
    train(model := Net(widths=(3,), y_scale=7.0), run, X, TARGETS, "mse")
    program = "from tests.ensemble.test_as_trained import *; print(out(load(%r, last=1)).sum())"
    found = python("-c", program % str(run), cwd=ROOT)
    assert float(found) == pytest.approx(out(model).sum(), rel=1e-4)


@registered
class Closure(keras.Model):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.head, self.scale = layers.Dense(1), lambda x: x * factor

    def call(self, x):
        return self.scale(self.head(x))


def test_what_no_file_can_hold_is_refused_before_the_first_step(run, tmp_path):
    (model := Closure(3.0))(X)
    with pytest.raises(ValueError, match=r"save_weights_only=True.*other outputs"):
        train(model, run, X, TARGETS, "mse")
    assert int(model.optimizer.iterations) == 0
    train(model, run, X, TARGETS, "mse", save_weights_only=True)
    assert_close(out(ensemble := load(run, last=1, model=model)), out(model))
    with pytest.raises(ValueError, match="would not load as it is"):
        ensemble.save(tmp_path / "e.keras")
    assert not (tmp_path / "e.keras").exists()


def test_the_trial_leaves_a_seeded_run_as_it_is(run):
    def weights(*callbacks):
        keras.utils.set_random_seed(0)
        model = sequential((4,), Forgetful(5), layers.Dropout(0.5), layers.Dense(1))
        model.compile("sgd", "mse")
        model.fit(X, TARGETS, 8, 2, 0, list(callbacks))
        return [*model.get_weights(), *classifier().get_weights()]

    assert_close(weights(checkpoint(run, save_at_steps=[3, 6])), weights(), atol=0)


class Config:
    def __init__(self, **fields):
        vars(self).update(fields)


@registered
class WithConfig(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.config = Config(log=print, output=Config(gain=1.0))

    def call(self, x):
        return x * self.config.output.gain


def test_a_setting_within_a_plain_object(run):
    model = sequential((4,), layers.Dense(1), layer := WithConfig())
    model.compile("sgd", "mse", run_eagerly=True)
    grow = keras.callbacks.LambdaCallback(
        lambda at, _: setattr(layer.config.output, "gain", at + 2)
    )
    model.fit(X, TARGETS, 8, 2, 0, [checkpoint(run, 2), grow])
    assert [member.layers[1].config.output.gain for member in load(run).members] == [2, 3]
    assert_close(out(load(run, last=1)), out(model))


@pytest.mark.parametrize("source", ["files", "model", "weights"])
def test_settings_that_change_in_mid_run(run, tmp_path, source):
    (norm := layers.Normalization()).adapt(X)
    model = sequential(
        (4,), norm, Gain(), layers.Rescaling(1.0), layers.Dense(4), Gain(), layers.Dense(1)
    )
    expected = []

    def vary(epoch, logs):
        model.layers[1]._gain, model.layers[2].scale, model.layers[4]._gain = (
            1 + epoch,
            2.0 - epoch / 2,
            0.5**epoch,
        )

    def note(*_):
        expected.append(ops.convert_to_numpy(model(X)))

    model.compile("sgd", "mse")
    snapshots = checkpoint(run, 3, save_weights_only=source == "weights")
    model.fit(X, TARGETS, 8, 3, 0, [snapshots, keras.callbacks.LambdaCallback(vary, note)])
    options = {} if source == "files" else {"model": model}
    load(run, **options).save(tmp_path / "e.keras")
    for ensemble in load(run, **options), keras.saving.load_model(tmp_path / "e.keras"):
        assert_close(ensemble.predict_members(X, verbose=0), np.array(expected), atol=1e-4)
    network = ks.average_weights(load(run, last=1, **options), X)
    assert_close(out(network), expected[-1], atol=1e-4)


@registered
class Scheduled(Net):
    factor = 1.0

    def call(self, x):
        return super().call(x) * self.factor + getattr(self, "extra", 0.0)


@pytest.mark.parametrize("name", ["factor", "extra", "offset"])
def test_a_setting_of_the_class_a_new_one_and_one_in_a_dataclass(run, name):
    model, expected = Scheduled(), []

    def vary(epoch, logs):
        if epoch:
            setattr(model.cfg if name == "offset" else model, name, 3.0)

    note = lambda *_: expected.append(ops.convert_to_numpy(model(X)))  # noqa: E731
    model.compile("sgd", "mse")
    model.fit(X, TARGETS, 8, 2, 0, [checkpoint(run, 2), keras.callbacks.LambdaCallback(vary, note)])
    assert_close(load(run).predict_members(X, verbose=0), np.array(expected), atol=1e-4)


POLICIES = ["float16", "bfloat16", "float64", "mixed_float16", "mixed_bfloat16"]


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize("policy", POLICIES)
def test_any_dtype_policy_whatever_the_global_one_is_later(run, tmp_path, policy):
    keras.config.set_dtype_policy(policy)
    model = sequential((4,), Forgetful(), layers.Dense(3, "softmax"))
    model.compile(
        keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", auto_scale_loss=False
    )
    model.fit(X, Y, 8, 2, 0, [checkpoint(run, 2)])
    plain = [classifier(), classifier()]
    keras.config.set_dtype_policy("float32")
    for found in [*everywhere(load(run, last=1), tmp_path)[:3], load(run, last=1, model=model)]:
        member = getattr(found, "members", [found])[0]
        assert member.layers[0].dense.dtype_policy.name == policy
        assert_close(out(found), out(model), atol=0.01)
    for execution in "sequential", "stacked":
        ensemble = ks.SnapshotEnsemble(plain, execution=execution)
        assert_close(out(ensemble), np.mean(list(map(out, plain)), axis=0), atol=0.01)
    assert np.isfinite(ks.report(load(run), X, Y).to_dict()["ensemble"]["log_loss"])


@registered
class AlwaysOn(layers.Dropout):
    def call(self, inputs):
        return super().call(inputs, training=True)


def told_to_train():
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dense(3)(layers.Dropout(0.5)(inputs, training=True)))


def in_a_lambda():
    drop = layers.Lambda(lambda x: keras.random.dropout(x, 0.5), (4,))
    return sequential((4,), drop, layers.Dense(3))


@pytest.mark.parametrize("execution", ["auto", "stacked"])
@pytest.mark.parametrize(
    "build",
    [
        told_to_train,
        lambda: sequential((4,), AlwaysOn(0.5), layers.Dense(3)),
        pytest.param(in_a_lambda, marks=pytest.mark.backends("tensorflow", "torch")),
    ],
)
def test_dropout_that_stays_on_gives_each_member_and_call_its_own_draws(build, execution):
    model = build()
    if np.array_equal(out(model), out(model)):
        pytest.skip("this release of Keras overrules `training=True`")
    ensemble = ks.SnapshotEnsemble([model] * 3, execution=execution)
    draws = np.concatenate([ensemble.predict_members(X, verbose=0) for _ in range(2)])
    assert len(np.unique(draws, axis=0)) == 6


@pytest.mark.parametrize("options", [{"rate": 0.02}, {"rate": 0.02, "noise_shape": (1, 1)}])
def test_rare_dropout_is_noticed(options):
    for seed in range(5):
        keras.utils.set_random_seed(seed)
        assert trials.is_random(AlwaysOn(**options), [keras.KerasTensor((None, 4))], {})


@pytest.mark.parametrize("last", [1, 2])
def test_members_whose_dropout_stays_on_can_be_averaged(run, last):
    train(sequential((4,), layers.Dense(8), AlwaysOn(0.5), layers.Dense(1)), run, X, TARGETS, "mse")
    ensemble = load(run, last=last)
    expected = np.mean([member.get_weights()[0] for member in ensemble.members], axis=0)
    assert_close(ks.average_weights(ensemble, np.tile(X, (20, 1))).get_weights()[0], expected)


def test_snapshots_do_not_share_the_draws_of_a_first_layer(run):
    model = sequential((4,), AlwaysOn(0.5), layers.Dense(1, use_bias=False))
    train(model, run, X, TARGETS, "mse")
    older, newer = load(run).predict_members(np.eye(4)[[0] * 64], verbose=0) == 0
    assert (older != newer).any()
