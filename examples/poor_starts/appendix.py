"""The paper's appendix: minimize (θ - x)², where x is 1 or -1 at even odds. Draws OUT/appendix.png.

The expected loss is θ² + 1, so the optimum is at 0.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_snapshot as ks

START, RATE, BATCH_SIZE = 300.0, 0.003, 32
METHODS = {"plain": {"momentum": 0.0}, "constant": {"rolloff": False}, "rolloff": {}}


def coin_flips(seed, *shape):
    return np.random.default_rng(seed).choice([-1.0, 1.0], shape)


def multiplier(weight, optimizer, **options):
    """A model that multiplies its input by one weight."""
    start = keras.initializers.Constant(weight)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=start)
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(optimizer, "mean_squared_error", **options)
    return model


def measured_cv(thetas, batch_size, seed):
    """What `LossVariation` finds in one batch at each θ."""
    variation = ks.LossVariation(keep_history=True)
    inputs = np.repeat(thetas, batch_size)[:, None]
    model = multiplier(1.0, keras.optimizers.SGD(0.0))
    flips = coin_flips(seed, len(inputs), 1)
    model.fit(inputs, flips, batch_size, shuffle=False, verbose=0, callbacks=[variation])
    return np.array(variation.history["loss_cv"])


def descend(optimizer, steps, seed, batch_size=BATCH_SIZE):
    """θ after each step of a `fit` from `START`, and the momentum of that step."""
    model, thetas = multiplier(START, optimizer), []
    variation = ks.LossVariation(keep_history=True)
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: thetas.append(watch.model.get_weights()[0].item())
    )
    flips = coin_flips(seed, steps * batch_size, 1)
    model.fit(
        np.ones_like(flips),
        flips,
        batch_size,
        shuffle=False,
        verbose=0,
        callbacks=[variation, watch],
    )
    return np.array(thetas), np.array(variation.history["momentum"])


def secant_step(older, newer, older_x, newer_x):
    """Where the line through two samples of the gradient crosses zero; `newer` if it is level."""
    rise = newer - newer_x - older + older_x
    return np.divide(newer * older_x - older * newer_x, rise, out=newer.copy(), where=rise != 0)


def iterate(start, flips, hand_over_at):
    """θ by step and run: secant steps until |θ| <= `hand_over_at`, and Robbins-Monro from there."""
    thetas = np.full(flips.shape, float(start))
    thetas[1] = start / 2  # The secant needs two points; every method is given the second.
    averaged = np.zeros(flips.shape[1])  # The Robbins-Monro steps that each run has taken.
    for i in range(2, len(flips)):
        theta, x = thetas[i - 1], flips[i - 1]
        averaged += (averaged > 0) | (np.abs(theta) <= hand_over_at)
        robbins_monro = theta - 0.3 / np.maximum(averaged, 1) * 2 * (theta - x)
        secant = secant_step(thetas[i - 2], theta, flips[i - 2], x)
        thetas[i] = np.where(averaged > 0, robbins_monro, secant)
    return thetas


def draw(steps, seed):
    figure = Figure((10, 6.4), layout="constrained")
    (gauge, methods), (losses, momenta) = figure.subplots(2, 2)

    thetas = np.geomspace(0.01, 100, 200)
    gauge.semilogx(thetas, measured_cv(thetas, 100, seed), ".", label="measured, batch 100")
    gauge.semilogx(thetas, 2 * thetas / (thetas**2 + 1), "k", label="2|θ| / (θ² + 1)")
    gauge.set(xlabel="θ", ylabel="CV", title="The coefficient of variation")

    flips, count = coin_flips(seed, steps, 200), np.arange(1, steps + 1)
    hand_overs = {"Robbins-Monro, rate 0.3/t": np.inf, "secant": -1, "handover at |θ| ≤ 2": 2}
    for color, (name, size) in enumerate(hand_overs.items()):
        for start, style in ((1e6, "-"), (1e3, ":")):
            typical = np.median(np.abs(iterate(start, flips, size)), axis=1)
            methods.loglog(count, typical, f"C{color}{style}", label=name if style == "-" else None)
    methods.set(xlabel="step", ylabel="median |θ| of 200 runs", ylim=(5e-3, 1e8))
    methods.set_title("From θ = 10⁶ (solid) and θ = 10³ (dotted)")

    for name, options in METHODS.items():
        thetas, momentum = descend(ks.RolloffSGD(RATE, **options), steps, seed)
        losses.semilogy(count, thetas**2, linewidth=0.8, label=name)
        momenta.semilogx(count, momentum, label=name)
    title = f"RolloffSGD from θ = {START:g}: batch {BATCH_SIZE}, rate {RATE}"
    losses.set(xlabel="step", ylabel="excess loss, θ²", ylim=(1e-6, 2 * START**2), title=title)
    momenta.set(xlabel="step", ylabel="momentum", title="The momentum of those runs")
    for panel in figure.axes:
        panel.legend(fontsize="small")
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m examples.poor_starts.appendix", description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    draw(options.steps, options.seed).savefig(options.out / "appendix.png", dpi=80)
    print(options.out / "appendix.png")


if __name__ == "__main__":
    main()
