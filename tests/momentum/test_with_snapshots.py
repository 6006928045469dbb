import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.helpers import (
    CrashError,
    blobs,
    checkpoint,
    classifier,
    cosines,
    crash_after,
    distance,
    odometer,
    opened,
    saved,
)
from tests.momentum.common import with_cv

RATES = cosines(0.1, [8, 8])
MOMENTA = 1 - 0.1 ** np.minimum(cosines(2, [8, 8]), 1)  # Noise alone would leave none.


def fit(model, *callbacks):
    """Sixteen noisy batches in four epochs, each with a gradient of 1."""
    y = with_cv(9.0, 16)[:, None]
    options = {"epochs": 4, "shuffle": False, "verbose": 0, "callbacks": list(callbacks)}
    return model.fit(np.ones_like(y), y, 4, **options).history


def distances(redraw=False):
    weight, velocity, ends = 0, 0, []
    for step, (rate, beta) in enumerate(zip(RATES, MOMENTA, strict=True), 1):
        velocity = beta * velocity + 1
        weight += rate * velocity
        if step % 8 == 0:
            ends.append(weight)
            weight, velocity = (0, 0) if redraw else (weight, velocity)
    return pytest.approx(ends, rel=1e-5)


@pytest.mark.parametrize(
    ("own_schedule", "order", "redraw"), [(False, 1, True), (False, -1, False), (True, 1, False)]
)
def test_momentum_comes_back_in_each_cycle(run, own_schedule, order, redraw):
    model = odometer(ks.RolloffSGD(ks.CosineCycles(0.1, 16, 2) if own_schedule else 0.1))
    variation = ks.LossVariation(keep_history=True)
    snapshots = checkpoint(run, 2, reinitialize="all" if redraw else None)
    history = fit(model, *[variation, snapshots][::order])
    np.testing.assert_allclose(variation.history["momentum"], MOMENTA, atol=1e-5)
    np.testing.assert_allclose(history["momentum"], MOMENTA[3::4], atol=1e-5)
    assert list(map(distance, opened(run))) == distances(redraw)
    assert saved(run, "metrics")[-1]["loss_cv"] == pytest.approx(history["loss_cv"][-1])
    assert not {"train_step", "make_train_function"} & set(vars(model))


@pytest.mark.parametrize("order", [1, -1])
def test_a_backup_resumes_in_mid_descent(run, tmp_path, order):
    def callbacks():
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        return [backup, ks.LossVariation(), checkpoint(run, 2)][::order]

    with pytest.raises(CrashError):
        fit(odometer(ks.RolloffSGD(0.1)), *callbacks(), crash_after(14))
    history = fit(odometer(ks.RolloffSGD(0.1)), *callbacks())
    assert history["momentum"] == [pytest.approx(MOMENTA[-1], abs=1e-5)]
    assert list(map(distance, opened(run))) == distances()


def test_fits_after_an_interruption_start_clean(run):
    model, variation = odometer(ks.RolloffSGD(0.1)), ks.LossVariation(keep_history=True)
    with pytest.raises(CrashError):
        fit(model, variation, checkpoint(run, 2), crash_after(7))
    fit(model, variation)  # The float rate is back: a rise, and no cycles.
    assert variation.history["momentum"] == pytest.approx([0.9] + [0] * 15, abs=1e-5)
    with pytest.raises(CrashError):
        fit(model, checkpoint(run, 2), variation, crash_after(1))
    with pytest.raises(ValueError, match="RolloffSGD got no losses"):
        fit(model)
    assert not {"train_step", "make_train_function"} & set(vars(model))


@keras.saving.register_keras_serializable("rolloff_tests")
class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.head = keras.layers.Dense(3, "softmax")

    def build(self, shape):
        self.head.build(shape)

    def call(self, x):
        return self.head(x)


@pytest.mark.parametrize("weights_only", [False, True])
def test_snapshots_of_a_subclassed_model_hold_nothing_of_the_hook(run, weights_only):
    model, (x, y) = Subclassed(), blobs()
    model.compile(ks.RolloffSGD(0.1), "sparse_categorical_crossentropy")
    callbacks = [ks.LossVariation(), checkpoint(run, 2, save_weights_only=weights_only)]
    model.fit(x, y, 8, 2, verbose=0, callbacks=callbacks)
    last = ks.SnapshotEnsemble.from_directory(run, last=1, model=model if weights_only else None)
    np.testing.assert_allclose(last.predict(x, verbose=0), model.predict(x, verbose=0), atol=1e-6)


def test_a_first_cycle_at_a_lower_rate_has_whole_momentum(run):
    model, variation = classifier(), ks.LossVariation(keep_history=True)
    model.compile(ks.RolloffSGD(0.1), "sparse_categorical_crossentropy")
    model.fit(*blobs(), batch_size=2, epochs=2, verbose=0, callbacks=[variation])
    model.optimizer.learning_rate = 0.01
    model.fit(*blobs(), batch_size=2, verbose=0, callbacks=[variation, checkpoint(run, 2)])
    assert variation.history["momentum"][:2] == pytest.approx([0.9, 0.9])
