"""Each snapshot holds the weights right after its cycle's last update."""

import itertools
import re

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.helpers import (
    ROOT,
    assert_snapshots,
    blobs,
    checkpoint,
    classifier,
    cosines,
    distance,
    drive,
    equation_2,
    odometer,
    ones,
    opened,
    python,
    saved,
)

SGD = keras.optimizers.SGD


def lengths(steps):
    return np.diff([0, *steps]).tolist()


@pytest.mark.parametrize(
    ("batches", "epochs", "count", "steps", "in_epochs"),
    [
        (4, 3, 3, [4, 8, 12], [1, 2, 3]),
        (10, 2, 4, [5, 10, 15, 20], [1, 1, 2, 2]),
        (7, 2, 3, [5, 10, 14], [1, 2, 2]),
        (3, 1, 3, [1, 2, 3], [1, 1, 1]),
        (5, 1, 1, [5], [1]),
    ],
)
def test_a_float_rate_becomes_equation_2(run, batches, epochs, count, steps, in_epochs):
    drive(odometer(), batches, epochs, checkpoint(run, count))
    assert_snapshots(run, equation_2(0.1, batches * epochs, count), steps)
    assert saved(run, "epoch") == in_epochs


def test_five_snapshots_by_default_from_a_callback_outside_a_list(run):
    odometer().fit(ones(20), ones(20), batch_size=1, verbose=0, callbacks=checkpoint(run))
    assert_snapshots(run, equation_2(0.1, 20, 5), [4, 8, 12, 16, 20])


def test_the_plan_covers_only_the_epochs_that_run(run):
    drive(odometer(), 4, 5, checkpoint(run, 2), initial_epoch=3)
    assert_snapshots(run, equation_2(0.1, 8, 2), [4, 8])
    assert saved(run, "epoch") == [4, 5]


def test_the_users_schedule_is_followed(run):
    drive(odometer(ks.CosineCycles(0.1, cycle_lengths=[7, 2, 3])), 6, 2, checkpoint(run))
    assert_snapshots(run, cosines(0.1, [7, 2, 3]), [7, 9, 12])


def test_named_steps_leave_another_schedule_alone(run):
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([4], [0.1, 0.01])
    drive(odometer(schedule), 5, 2, checkpoint(run, save_at_steps=[10, 3, 7]))
    assert_snapshots(run, [0.1] * 5 + [0.01] * 5, [3, 7, 10])


def test_named_steps_leave_a_float_rate_to_other_callbacks(run):
    halve = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / 2**epoch)
    drive(odometer(), 3, 2, checkpoint(run, save_at_steps=range(2, 7, 2)), halve)
    assert_snapshots(run, [0.1] * 3 + [0.05] * 3, [2, 4, 6])


def test_under_accumulation_the_cosine_runs_over_updates(run):
    drive(odometer(SGD(0.1, gradient_accumulation_steps=3)), 10, 2, checkpoint(run, 2))
    assert_snapshots(run, equation_2(0.1, 6, 2), [3, 6])


def test_under_accumulation_the_users_schedule_counts_batches(run):
    optimizer = SGD(ks.CosineCycles(0.1, 20, 2), gradient_accumulation_steps=3)
    drive(odometer(optimizer), 10, 2, checkpoint(run))
    assert_snapshots(run, equation_2(0.1, 20, 2)[2::3], [3, 6])


@pytest.mark.parametrize(
    ("group", "accumulation", "steps"),
    [
        (5, None, [10, 20, 30]),
        (4, None, [10, 20, 30]),
        (16, None, [10, 20, 30]),
        (4, 5, [2, 4, 6]),
    ],
)
def test_cycles_that_fit_steps_per_execution(run, group, accumulation, steps):
    optimizer = SGD(0.1, gradient_accumulation_steps=accumulation)
    drive(odometer(optimizer, steps_per_execution=group), 10, 3, checkpoint(run, 3))
    assert_snapshots(run, cosines(0.1, lengths(steps)), steps)


def test_cycles_end_where_the_callback_gets_control(run):
    drive(odometer(steps_per_execution=4), 10, 2, checkpoint(run, 3))
    assert_snapshots(run, cosines(0.1, [8, 6, 6]), [8, 14, 20])


def test_the_users_schedule_is_refused_with_numbers_that_work(run):
    model = odometer(ks.CosineCycles(0.1, 20, 3), steps_per_execution=4)
    with pytest.raises(ValueError, match="cannot save after step 7") as refusal:
        drive(model, 10, 2, checkpoint(run))
    assert distance(model) == 0
    assert not run.exists()

    advice = re.search(r"cycle_lengths=\[(.*)\]", str(refusal.value))[1]
    advice = [int(length) for length in advice.split(",")]
    model = odometer(ks.CosineCycles(0.1, cycle_lengths=advice), steps_per_execution=4)
    drive(model, 10, 2, checkpoint(run))
    assert_snapshots(run, cosines(0.1, advice), [8, 14, 20])


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return ones(2), ones(2)


def endless():
    return ((ones(2), ones(2)) for _ in itertools.count())


def tf_data():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((ones(12), ones(12))).batch(2)


def data_loader():
    import torch

    tensors = torch.utils.data.TensorDataset(torch.ones(12, 1), torch.ones(12, 1))
    return torch.utils.data.DataLoader(tensors, batch_size=2)


def on(backend, *values):
    return pytest.param(*values, marks=pytest.mark.backends(backend))


@pytest.mark.parametrize(
    ("data", "steps_per_epoch"),
    [
        (Batches, None),
        (endless, 6),
        on("tensorflow", tf_data, None),
        on("tensorflow", tf_data, 6),
        on("tensorflow", lambda: tf_data().repeat(), 6),
        on("torch", data_loader, None),
    ],
)
def test_every_kind_of_input(run, data, steps_per_epoch):
    options = {"steps_per_epoch": steps_per_epoch, "shuffle": False, "verbose": 0}
    odometer().fit(data(), epochs=2, callbacks=[checkpoint(run, 3)], **options)
    assert_snapshots(run, equation_2(0.1, 12, 3), [4, 8, 12])


def test_endless_data_is_rounded_up_to_whole_executions(run):
    model = odometer(steps_per_execution=4)
    options = {"steps_per_epoch": 6, "shuffle": False, "verbose": 0}
    model.fit(endless(), epochs=2, callbacks=[checkpoint(run, 2)], **options)
    assert_snapshots(run, equation_2(0.1, 16, 2), [8, 16])


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_epochs_that_the_end_of_the_data_cuts_short(run):
    drive(odometer(), 5, 4, checkpoint(run, 2), steps_per_epoch=4)  # Keras runs 4, 1, 4, 1.
    assert_snapshots(run, equation_2(0.1, 10, 2), [5, 10])


def test_unknown_length_is_fine_under_the_users_schedule(run):
    model = odometer(ks.CosineCycles(0.1, 6, 2))
    model.fit(
        (b for b, _ in zip(endless(), range(6), strict=False)),
        shuffle=False,
        verbose=0,
        callbacks=[checkpoint(run)],
    )
    assert_snapshots(run, equation_2(0.1, 6, 2), [3, 6])


def overflowing(batches, at):
    """Targets whose gradient is infinite in the batches `at`, which loss scaling skips."""
    targets = ones(batches)
    targets[at] = np.inf
    return targets


@pytest.mark.parametrize("own_schedule", [False, True])
def test_skipped_steps_delay_snapshots_and_the_last_comes_at_the_end(run, own_schedule):
    inner = SGD(ks.CosineCycles(0.1, 12, 3) if own_schedule else 0.1)
    model = odometer(keras.optimizers.LossScaleOptimizer(inner))
    drive(model, 12, 1, checkpoint(run, 3), y=overflowing(12, [1, 6]))
    assert_snapshots(run, equation_2(0.1, 12, 3), [4, 8, 10])


def test_skipped_steps_under_steps_per_execution_save_at_the_last_chance(run):
    model = odometer(keras.optimizers.LossScaleOptimizer(SGD(0.1)), steps_per_execution=3)
    drive(model, 18, 1, checkpoint(run, 3), y=overflowing(18, [1]))
    assert_snapshots(run, equation_2(0.1, 18, 3), [5, 11, 17])


def test_mixed_float16_gives_every_snapshot(run):
    keras.config.set_dtype_policy("mixed_float16")
    model = classifier()
    model.compile(SGD(0.1), "sparse_categorical_crossentropy")
    x, y = blobs(64)
    model.fit(x * 20, y, batch_size=4, epochs=6, verbose=0, callbacks=[checkpoint(run, 3)])
    taken = int(model.optimizer.iterations.numpy())
    assert taken < 96
    assert saved(run, "step") == [32, 64, taken]


@pytest.mark.parametrize("swap", [False, True])
def test_with_ema_a_snapshot_is_what_fit_would_leave(run, swap):
    def with_ema(rate):
        return odometer(SGD(rate, use_ema=True, ema_momentum=0.5))

    model = with_ema(0.1)
    neighbours = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)] if swap else []
    drive(model, 4, 3, *neighbours, checkpoint(run, 3), validation_data=(ones(1), ones(1)))
    for snapshot, steps in zip(opened(run), [4, 8, 12], strict=True):
        stopped = with_ema(ks.CosineCycles(0.1, 12, 3))
        drive(stopped, steps, 1)
        assert distance(snapshot) == pytest.approx(distance(stopped), rel=1e-5)
    assert distance(model) == pytest.approx(distance(stopped), rel=1e-5)


def noisy_model(optimizer):
    keras.utils.set_random_seed(1)
    layers = keras.layers
    hidden = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(3, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


OPTIMIZERS = [
    name
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type) and issubclass(kind, keras.Optimizer) and "Optimizer" not in name
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_seeded_run_is_the_same_as_without_the_callback(run, name):
    def final_weights(rate, *callbacks):
        model = noisy_model(getattr(keras.optimizers, name)(rate, weight_decay=0.01))
        model.fit(*blobs(), batch_size=4, epochs=2, verbose=0, callbacks=list(callbacks))
        return model.get_weights()

    # At this rate Adafactor would cap a float, and it does not cap a schedule.
    with_callback = final_weights(0.5, checkpoint(run, 3))
    without = final_weights(ks.CosineCycles(0.5, 12, 3))
    for weights in with_callback, opened(run)[-1].get_weights():
        for one, other in zip(weights, without, strict=True):
            np.testing.assert_array_equal(one, other)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="a newer Keras has it")
def test_each_of_several_optimizers_cycles_from_its_own_rate(run):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    rates = keras.optimizers.OptimizerMap(SGD(0.1, name="a"), {".*bias": SGD(0.01, name="b")})
    model.compile(keras.optimizers.MultiOptimizer(rates), odometer().loss)
    history = drive(model, 4, 2, checkpoint(run, 2)).history
    assert_snapshots(run, equation_2(0.1, 8, 2), [4, 8])
    assert -model.get_weights()[1].item() == pytest.approx(sum(equation_2(0.01, 8, 2)))
    assert history["learning_rate_b"][0] == pytest.approx(0.01)


@pytest.mark.slow
@pytest.mark.backends("tensorflow")
def test_replicas_that_trace_in_their_own_threads_follow_the_cycles(run):
    program = """
import sys
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from tests.helpers import checkpoint, odometer, ones
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = odometer()
model.fit(ones(16), ones(16), 4, epochs=2, verbose=0, callbacks=[checkpoint(sys.argv[1], 2)])
"""
    python("-c", program, run, cwd=ROOT)
    assert_snapshots(run, equation_2(0.1, 8, 2), [4, 8])
