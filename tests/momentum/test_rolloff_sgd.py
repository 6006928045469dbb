import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import schedules

import keras_snapshot as ks
from tests.helpers import blobs, classifier, cosines, distance, drive, odometer
from tests.momentum.common import echo, measure, number, replay, rolled_off, with_cv

TINY = 1e-12  # A rate that leaves an `echo` model's weight at 1.


def momenta(optimizer, batches):
    """The momentum of each update in a loop of one's own, given each batch's losses."""
    weight, found = keras.Variable([1.0]), []
    for losses in batches:
        optimizer.observe_losses(losses)
        optimizer.apply([ops.ones(1)], [weight])
        found.append(number(optimizer.current_momentum))
    return np.array(found)


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("scheduled", [False, True])
def test_the_update_is_the_papers_and_needs_no_measurement(nesterov, scheduled):
    betas = [0.9] * 3 + [0.5 if scheduled else 0.9] * 5
    momentum = schedules.PiecewiseConstantDecay([2], [0.9, 0.5]) if scheduled else 0.9
    options = {"l2": 0.1, "clipvalue": 0.5, "rolloff": None if scheduled else False}
    model = odometer(ks.RolloffSGD(ks.CosineCycles(0.1, 8, 2), momentum, nesterov, **options))
    drive(model, 8, 1)
    weight = velocity = 0
    for rate, beta in zip(cosines(0.1, [4, 4]), betas, strict=True):
        gradient = 0.5 + 0.1 * weight
        velocity = beta * velocity + gradient
        weight -= rate * (gradient + beta * velocity if nesterov else velocity)
    assert distance(model) == pytest.approx(-weight, rel=1e-5)
    assert number(model.optimizer.current_momentum) == pytest.approx(betas[-1])


def test_at_a_constant_rate_it_is_keras_sgd_with_sparse_gradients_and_its_options():
    options = {"weight_decay": 0.1, "use_ema": True, "gradient_accumulation_steps": 2}
    tokens, weights = np.array([[1, 1], [2, 1], [0, 0], [3, 3]] * 4), []
    for optimizer in (
        keras.optimizers.SGD(0.1, 0.9, True, **options),
        ks.RolloffSGD(0.1, 0.9, True, rolloff=False, **options),
    ):
        embedding = layers.Embedding(5, 1, "ones")
        model = keras.Sequential([keras.Input((2,), dtype="int32"), embedding, layers.Flatten()])
        model.compile(optimizer, "mse")
        model.fit(tokens, tokens * 2.0, 2, shuffle=False, verbose=0)
        weights.append(model.get_weights()[0])
    np.testing.assert_allclose(*weights, rtol=1e-5)


def test_l2_leaves_out_excluded_weights():
    kernel, bias = keras.Variable([1.0], name="kernel"), keras.Variable([1.0], name="bias")
    optimizer = ks.RolloffSGD(1.0, 0.0, l2=0.25)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.apply([ops.zeros(1)] * 2, [kernel, bias])
    assert (kernel.numpy(), bias.numpy()) == (0.75, 1)


def test_momentum_follows_the_smoothed_noise_and_only_falls():
    cvs = [0.1] * 5 + [0.8] * 15 + [0.1] * 5 + [3.0] * 6
    smoothed = [0.0]
    for value in cvs[1:]:
        smoothed.append(0.9 * smoothed[-1] + 0.1 * value)
    expected = rolled_off(np.maximum.accumulate(smoothed) / 10)
    assert (expected[0], expected[-1]) == (0.9, 0)
    batches = list(map(with_cv, cvs))
    model = echo(ks.RolloffSGD(TINY), steps_per_execution=4)
    history = replay(model, np.concatenate(batches), 100)
    np.testing.assert_allclose(history["momentum"], expected, atol=1e-5)
    assert model.history.history["momentum"] == [0]
    np.testing.assert_allclose(momenta(ks.RolloffSGD(0.1), batches), expected, atol=1e-5)


def test_the_logged_momentum_is_the_one_that_moves_the_weights():
    model = odometer(ks.RolloffSGD(0.1))
    history = replay(model, np.tile(with_cv(0.5, 10), 12), 10)
    weight = velocity = 0
    for beta in history["momentum"]:
        velocity = beta * velocity + 1
        weight += 0.1 * velocity
    assert history["momentum"][-1] < 0.5
    assert distance(model) == pytest.approx(weight, rel=1e-5)


def test_accumulated_batches_count_as_one():
    losses = np.tile([0.9, 0.9, 1.1, 1.1], 3)  # No batch varies within itself.
    optimizer = ks.RolloffSGD(TINY, smoothing=0.0, gradient_accumulation_steps=2)
    history = replay(echo(optimizer), losses, 2)
    assert history["loss_cv"] == [0] * 6
    assert history["momentum"] == pytest.approx([0.9] * 3 + [rolled_off(0.1 / 2)] * 3, abs=1e-5)


def test_short_and_broken_batches_do_not_end_momentum():
    steady = [with_cv(0.2)] * 3
    odd = [[5.0], [0.1, 9.0], [1.0, np.nan], [1.0, np.inf]]
    batches = [batch for one in odd for batch in (*steady, np.float32(one))]
    assert momenta(ks.RolloffSGD(0.1), batches) == pytest.approx(0.9)
    assert momenta(ks.RolloffSGD(0.1), batches + [with_cv(5.0)] * 5)[-1] == 0


def test_momentum_comes_back_when_the_rate_rises_and_not_when_it_falls():
    rate = schedules.PiecewiseConstantDecay([4, 7], [0.1, 0.01, 0.1])
    found = momenta(ks.RolloffSGD(rate), [with_cv(5.0)] * 13)
    assert found[[0, 4, 7, 8, 12]] == pytest.approx([0.9, 0, 0, 0.9, 0])


@pytest.mark.parametrize(
    "rate", [ks.CosineCycles(0.1, 16, 2), schedules.CosineDecayRestarts(0.1, 8, t_mul=1.0)]
)
def test_under_cycles_momentum_falls_no_sooner_than_the_rate(rate):
    noisy = [with_cv(9.0)] * 16
    expected = 1 - 0.1 ** np.minimum(cosines(2, [8, 8]), 1)
    np.testing.assert_allclose(momenta(ks.RolloffSGD(rate), noisy), expected, atol=1e-5)
    assert momenta(ks.RolloffSGD(rate, cyclic=False), noisy)[3] == 0


def test_without_a_measurement_it_raises_and_the_model_survives():
    model, losses = echo(ks.RolloffSGD(TINY)), with_cv(0.5, 8)
    for _ in range(2):  # Before a measured fit, and after one.
        with pytest.raises(ValueError, match=r"callbacks=\[keras_snapshot.LossVariation"):
            model.fit(np.ones((8, 1)), losses, verbose=0)
        assert replay(model, losses, 8)["loss_cv"] == [0.5]
    optimizer, weight = ks.RolloffSGD(0.1), keras.Variable([1.0])
    optimizer.observe_losses(losses)
    optimizer.apply([ops.ones(1)], [weight])
    with pytest.raises(ValueError, match="observe_losses"):
        optimizer.apply([ops.ones(1)], [weight])
    with pytest.raises(ValueError, match="one number for the whole batch"):
        optimizer.observe_losses(losses.mean())


@pytest.mark.backends("tensorflow")
def test_a_compiled_tensorflow_loop():
    import tensorflow as tf

    optimizer, weight = ks.RolloffSGD(0.1, smoothing=0.0), keras.Variable([1.0])

    @tf.function(jit_compile=True)
    def step(losses, mask):
        optimizer.observe_losses(losses, mask)
        optimizer.apply([tf.ones(1)], [weight])

    for _ in range(2):
        step(np.append(with_cv(0.5), np.float32(99)), np.arange(101) < 100)
    assert number(optimizer.current_momentum) == pytest.approx(rolled_off(0.05), rel=1e-5)


@pytest.mark.backends("jax")
def test_a_compiled_jax_loop():
    import jax

    optimizer, weight = ks.RolloffSGD(0.1, smoothing=0.0), keras.Variable([1.0])
    optimizer.build([weight])

    @jax.jit
    def step(weights, state, losses):
        state = optimizer.stateless_observe_losses(state, losses)
        return optimizer.stateless_apply(state, [ops.ones(1)], weights)

    weights, state = [weight.value], [variable.value for variable in optimizer.variables]
    for _ in range(2):
        weights, state = step(weights, state, with_cv(0.5))
    assert number(weights[0][0]) == pytest.approx(0.8 - 0.1 * rolled_off(0.05), rel=1e-5)
    optimizer.observe_losses(with_cv(0.5))
    with pytest.raises(ValueError, match="stateless_observe_losses"):
        optimizer.stateless_apply(state, [ops.ones(1)], weights)


@pytest.mark.slow
@pytest.mark.backends("torch")
@pytest.mark.filterwarnings("ignore:Dynamo detected a call")  # To a cache in Keras.
def test_torch_compile_gives_what_eager_torch_does():
    import torch

    losses = np.tile(with_cv(0.5, 10), 6)
    eager = replay(odometer(ks.RolloffSGD(0.1)), losses, 10)
    with torch.compiler.set_stance(force_backend="eager"):  # Traced, but with no C++ compiler.
        compiled = replay(odometer(ks.RolloffSGD(0.1), jit_compile=True), losses, 10)
    assert compiled == {name: pytest.approx(values, abs=1e-5) for name, values in eager.items()}


def test_steps_that_loss_scaling_skips_do_no_harm():
    optimizer = keras.optimizers.LossScaleOptimizer(ks.RolloffSGD(TINY, smoothing=0.0))
    losses = np.concatenate([with_cv(0.5), np.full(100, np.inf), with_cv(0.5)])
    history = replay(echo(optimizer), losses, 100)
    assert history["momentum"] == pytest.approx([0.9, 0.9, rolled_off(0.05)], rel=1e-5)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="needs a newer Keras")
def test_each_of_several_optimizers_is_fed():
    head, rest = (ks.RolloffSGD(0.1, beta, name=name) for name, beta in [("a", 0.8), ("b", 0.5)])
    model = classifier()
    choice = keras.optimizers.OptimizerMap(rest, {".*label.*": head})
    model.compile(keras.optimizers.MultiOptimizer(choice), "sparse_categorical_crossentropy")
    history = measure(model, *blobs(), 4, epochs=3)
    assert (history["momentum_a"][0], history["momentum_b"][0]) == pytest.approx((0.8, 0.5))
    assert history["momentum_b"][-1] == history["momentum_a"][-1] == 0


def test_a_saved_model_goes_on_where_it_was(tmp_path):
    momentum = schedules.PolynomialDecay(0.9, 20, 0.7)
    options = {"rolloff": True, "noise_range": (0.01, 0.5), "smoothing": 0.8, "l2": 0.01}
    model, (x, y) = classifier(), blobs()
    model.compile(ks.RolloffSGD(0.1, momentum, True, **options), "sparse_categorical_crossentropy")
    measure(model, x, y, 8)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.get_config() == model.optimizer.get_config()
    assert measure(loaded, x, y, 8) == measure(model, x, y, 8)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 1.0},
        {"momentum": -0.1},
        {"momentum": "0.9"},
        {"momentum": schedules.PolynomialDecay(9.0, 10)},
        {"rolloff": (0.1, 0.2)},
        {"noise_range": (0.2, 0.1)},
        {"noise_range": (1, 2)},
        {"noise_range": 0.1},
        {"smoothing": 1},
        {"cyclic": "yes"},
        {"l2": float("nan")},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        ks.RolloffSGD(0.1, **options)
