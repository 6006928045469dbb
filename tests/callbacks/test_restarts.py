"""Layers that are drawn afresh, and a first cycle of its own length."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.callbacks.test_snapshot_steps import OPTIMIZERS
from tests.ensemble.zoo import Subclassed
from tests.helpers import (
    CrashError,
    assert_close,
    assert_snapshots,
    blobs,
    checkpoint,
    cosines,
    crash_after,
    drive,
    odometer,
    opened,
)


def network(optimizer="sgd", seed=0):
    keras.utils.set_random_seed(seed)
    block = keras.Sequential(
        [layers.Dense(5, name="b"), layers.BatchNormalization(name="c")], name="block"
    )
    seeded = keras.initializers.GlorotUniform(seed=1)
    stack = [layers.Dense(5, name="a"), block, layers.Dense(3, kernel_initializer=seeded, name="d")]
    model = keras.Sequential([keras.Input((4,)), *stack])
    return compiled(model, optimizer)


def compiled(model, optimizer="sgd"):
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


class Watch(keras.callbacks.Callback):
    """Records the state after each epoch, and before the next one's first step."""

    def __init__(self):
        super().__init__()
        self.ends, self.starts = [], []

    def state(self):
        variables = [*self.model.weights, *self.model.optimizer.variables]
        return [(variable.path, np.array(variable.numpy())) for variable in variables]

    def on_epoch_end(self, epoch, logs=None):
        self.ends.append(self.state())

    def on_train_batch_begin(self, batch, logs=None):
        if batch == 0 and self.ends:
            self.starts.append(self.state())

    def changed(self):
        pairs = zip(self.ends[0], self.starts[0], strict=True)
        return {path for (path, end), (_, start) in pairs if not np.array_equal(end, start)}


def fit(model, run, choice, *callbacks):
    watch = Watch()
    callbacks = [watch, checkpoint(run, 3, reinitialize=choice), *callbacks]
    model.fit(*blobs(), batch_size=8, epochs=3, shuffle=False, verbose=0, callbacks=callbacks)
    return watch


def layers_of(paths):
    return "".join(sorted({path.split("/")[-2] for path in paths}))


@pytest.mark.parametrize(
    ("choice", "expected"), [("all", "abcd"), (2, "cd"), ("a", "a"), (["block", "d"], "bcd")]
)
def test_the_chosen_layers_are_redrawn_after_the_snapshot(run, choice, expected):
    model = network()
    watch = fit(model, run, choice)
    assert layers_of(watch.changed()) == expected
    for snapshot, end in zip(opened(run), watch.ends, strict=True):
        assert_close(snapshot.get_weights(), [value for _, value in end[: len(model.weights)]])
    assert_close(model.get_weights(), opened(run)[-1].get_weights())


def test_frozen_layers_are_left_alone(run):
    model = network()
    model.get_layer("block").trainable = False
    assert layers_of(fit(compiled(model), run, 2).changed()) == "ad"


def test_a_model_that_fit_builds(run):
    model = compiled(Subclassed(None))
    assert layers_of(fit(model, run, 1).changed()) == model.head.name


def test_draws_differ_between_cycles_and_repeat_under_a_seed(tmp_path):
    def kernels(name, seed):
        starts = fit(network(seed=seed), tmp_path / name, "d").starts
        return [value for state in starts for path, value in state if path.endswith("d/kernel")]

    first, again, other = kernels("first", 0), kernels("again", 0), kernels("other", 1)
    assert_close(first, again)
    assert not np.allclose(first[0], first[1])
    assert not np.allclose(first[0], other[0])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_optimizer_starts_afresh_for_those_layers_alone(run, name):
    def optimizer():
        return getattr(keras.optimizers, name)(0.01, use_ema=True)

    model = network(optimizer())
    watch = fit(model, run, "b")
    count = len(model.weights)
    model.set_weights([value for _, value in watch.starts[0][:count]])
    new = optimizer()
    new.build(model.trainable_weights)
    states = zip(watch.ends[0][count:], watch.starts[0][count:], new.variables, strict=True)
    weights = {w.path.replace("/", "_"): w for w in model.get_layer("block").get_layer("b").weights}
    for (path, end), (_, start), initial in states:
        if path.split("/")[-1] in ("kernel", "bias"):  # Adafactor does not say whose these are.
            assert np.array_equal(start, end) or not start.any()
            continue
        owner = next((w for prefix, w in weights.items() if prefix in path), None)
        expected = end if owner is None else (owner if "average" in path else initial).numpy()
        np.testing.assert_array_equal(start, expected, err_msg=path)


def test_a_resumed_run_draws_the_same_weights(run, tmp_path):
    unbroken = network()
    fit(unbroken, tmp_path / "unbroken", 2)
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    with pytest.raises(CrashError):
        fit(network(), run, 2, backup, crash_after(5))
    resumed = network(seed=7)
    fit(resumed, run, 2, backup)
    assert_close(resumed.get_weights(), unbroken.get_weights())


@pytest.mark.parametrize(
    ("choice", "message"),
    [("e", "no such layer"), (5, "has 4 layers"), (0.5, "whole number"), (True, 'must be "all"')],
)
def test_a_bad_choice_is_refused_before_the_first_step(run, choice, message):
    with pytest.raises(ValueError, match=message):
        fit(network(), run, choice)
    assert not run.exists()


def test_the_first_cycle_takes_its_share(run):
    drive(odometer(), 10, 2, checkpoint(run, 3, first_cycle=0.6))
    assert_snapshots(run, cosines(0.1, [12, 4, 4]), [12, 16, 20])


def test_the_first_cycles_share_is_checked(run):
    with pytest.raises(ValueError, match="between 0 and 1"):
        checkpoint(run, first_cycle=30)
    with pytest.raises(ValueError, match="Leave it out"):
        drive(odometer(), 10, 1, checkpoint(run, first_cycle=0.5, save_at_steps=[10]))
