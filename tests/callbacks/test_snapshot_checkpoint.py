"""What the callback reports, what it refuses, and how it sits beside other callbacks."""

import copy
import csv

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.helpers import (
    CrashError,
    assert_snapshots,
    checkpoint,
    crash_after,
    distance,
    drive,
    equation_2,
    odometer,
    ones,
    opened,
    saved,
)

SGD = keras.optimizers.SGD


def test_it_prints_a_line_for_each_snapshot(run, capsys):
    drive(odometer(), 3, 2, ks.SnapshotCheckpoint(run, 2))
    first, second = saved(run, "file")
    assert capsys.readouterr().out.splitlines() == [
        f"Snapshot 1/2 at step 3 (epoch 1): {run / first}",
        f"Snapshot 2/2 at step 6 (epoch 2): {run / second}",
    ]


def test_the_rate_shows_in_history_and_in_earlier_loggers(run, tmp_path):
    logger = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    callbacks = [logger, checkpoint(run, 2)]
    history = odometer().fit(ones(2), ones(2), 1, epochs=6, verbose=0, callbacks=callbacks).history
    rates = equation_2(0.1, 12, 2)
    expected = [*rates[2::2], rates[-1]]
    np.testing.assert_allclose(history["learning_rate"], expected, rtol=1e-5)
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    np.testing.assert_allclose([float(row["learning_rate"]) for row in rows], expected, rtol=1e-5)
    assert callbacks[0] is logger


@pytest.mark.backends("tensorflow")
def test_the_rate_shows_in_tensorboard(run, tmp_path):
    import tensorflow as tf
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    history = drive(odometer(), 2, 4, keras.callbacks.TensorBoard(tmp_path), checkpoint(run, 2))
    events = EventAccumulator(str(tmp_path / "train")).Reload().Tensors("epoch_learning_rate")
    logged = [tf.make_ndarray(event.tensor_proto) for event in events]
    np.testing.assert_allclose(logged, history.history["learning_rate"])


def test_a_snapshot_records_the_metrics_known_then(run):
    history = drive(odometer(), 4, 1, checkpoint(run, 2), validation_data=(ones(1), ones(1)))
    halfway, end = saved(run, "metrics")
    assert halfway == {"loss": pytest.approx(-0.05)}
    assert end == {"loss": history.history["loss"][0], "val_loss": pytest.approx(-0.3)}


def test_a_crash_right_after_a_cycle_loses_nothing(run):
    with pytest.raises(CrashError):
        drive(odometer(), 5, 2, crash_after(4), checkpoint(run, 5))
    assert_snapshots(run, equation_2(0.1, 10, 5), [2, 4])


def test_a_crash_in_validation_loses_nothing(run):
    class Fails(keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            raise CrashError

    with pytest.raises(CrashError):
        drive(odometer(), 4, 2, Fails(), checkpoint(run, 2), validation_data=(ones(1), ones(1)))
    assert_snapshots(run, equation_2(0.1, 8, 2), [4])


def test_weights_that_are_not_finite_are_not_saved(run):
    targets = ones(9)
    targets[7] = np.nan
    with pytest.warns(UserWarning, match="Snapshot 3 was not saved: at step 9 .*kernel.*finite"):
        drive(odometer(), 9, 1, checkpoint(run, 3), y=targets)
    assert_snapshots(run, equation_2(0.1, 9, 3), [3, 6])


def test_a_loss_that_is_not_finite_is_recorded_as_null(run):
    model = odometer(keras.optimizers.LossScaleOptimizer(SGD(0.1)))
    drive(model, 4, 1, checkpoint(run, 1), y=np.array([[np.nan], [1], [1], [1]], "float32"))
    assert saved(run, "metrics") == [{"loss": None}]


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_data_that_runs_out_is_reported(run):
    batches = ((ones(1), ones(1)) for _ in range(7))
    options = {"steps_per_epoch": 9, "shuffle": False, "verbose": 0}
    with pytest.warns(UserWarning, match=r"did not reach snapshots \[3\] of 3: the data ran out"):
        odometer().fit(batches, callbacks=[checkpoint(run, 3)], **options)
    assert_snapshots(run, equation_2(0.1, 9, 3), [3, 6])


def test_a_schedule_much_shorter_than_the_fit_is_reported(run):
    with pytest.warns(UserWarning, match="ends at step 4, and this fit goes on to step 8"):
        drive(odometer(ks.CosineCycles(0.1, 4, 2)), 4, 2, checkpoint(run))
    assert_snapshots(run, equation_2(0.1, 4, 2), [2, 4])


def test_the_optimizer_is_read_only_near_a_cycles_end(run):
    class Counting(ks.SnapshotCheckpoint):
        reads = 0

        @property
        def model(self):
            self.reads += 1
            return super().model

    callback = Counting(run, 2, verbose=0)
    drive(odometer(), 200, 1, callback)
    assert callback.reads < 15


def test_a_copy_of_the_callback_works(run):
    drive(odometer(), 4, 1, copy.deepcopy(checkpoint(run, 2)))
    assert len(opened(run)) == 2


REFUSALS = {
    "another schedule": (
        lambda: odometer(keras.optimizers.schedules.CosineDecay(0.1, 5)),
        {},
        "under CosineDecay.*EnsembleCheckpoint.*save_at_steps",
    ),
    "a function": (lambda: odometer(lambda: 0.1), {}, "save_at_steps"),
    "too many": (odometer, {"num_snapshots": 6}, "10 steps cannot hold 6 cycles"),
    "two counts": (
        lambda: odometer(ks.CosineCycles(0.1, 10, 2)),
        {"num_snapshots": 5},
        "schedule has 2 cycles",
    ),
    "no control": (
        lambda: odometer(steps_per_execution=5),
        {"num_snapshots": 5},
        "Lower steps_per_execution",
    ),
    "named steps, no control": (
        lambda: odometer(steps_per_execution=5),
        {"save_at_steps": [4, 10]},
        r"save_at_steps=\[5, 10\]",
    ),
    "updates for batches": (
        lambda: odometer(SGD(ks.CosineCycles(0.1, 5, 1), gradient_accumulation_steps=2)),
        {},
        "multiply its steps by 2",
    ),
    "no update in a cycle": (
        lambda: odometer(SGD(ks.CosineCycles(0.1, 10, 5), gradient_accumulation_steps=4)),
        {},
        "holds no update",
    ),
    "no such output": (odometer, {"output_kinds": {"nope": "values"}}, "whose outputs are"),
}


@pytest.mark.parametrize(("build", "options", "message"), REFUSALS.values(), ids=REFUSALS)
def test_what_cannot_work_fails_before_the_first_step(run, build, options, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        drive(model, 10, 1, checkpoint(run, **options))
    assert distance(model) == 0
    assert not run.exists()


def test_data_of_unknown_length_is_refused(run):
    batches = ((ones(1), ones(1)) for _ in range(10))
    with pytest.raises(ValueError, match=r"length is unknown.*steps_per_epoch"):
        odometer().fit(batches, shuffle=False, callbacks=[checkpoint(run)])


@pytest.mark.parametrize(
    "other",
    [
        keras.callbacks.ReduceLROnPlateau("loss"),
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1),
        checkpoint("elsewhere"),
    ],
    ids=lambda other: type(other).__name__,
)
def test_callbacks_that_would_fight_over_the_rate_are_refused(run, other):
    model = odometer()
    with pytest.raises(ValueError, match=type(other).__name__):
        drive(model, 10, 1, checkpoint(run), other)
    assert distance(model) == 0


def test_setting_the_rate_in_mid_run_is_an_error(run):
    class Sets(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.learning_rate = 0.5

    with pytest.raises(ValueError, match="cannot be set while SnapshotCheckpoint"):
        drive(odometer(), 5, 2, checkpoint(run), Sets())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_snapshots": 0}, "`num_snapshots` must be a whole number"),
        ({"num_snapshots": "5"}, "`num_snapshots` must be a whole number"),
        ({"num_snapshots": 10**6}, "to 10,000"),
        ({"save_at_steps": 5}, "must be a list"),
        ({"save_at_steps": [3, 3]}, "each step once"),
        ({"save_at_steps": [3], "num_snapshots": 2}, "names 1 steps"),
        ({"output_kinds": "logits"}, "softmax_logits"),
        ({"directory": ""}, "must be a path"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ks.SnapshotCheckpoint(**{"directory": "run", **options})


def test_a_constant_mask_may_be_infinite(run):
    mask = keras.layers.Dense(
        1, kernel_initializer=keras.initializers.Constant(-np.inf), trainable=False
    )
    model = keras.Sequential([keras.Input((1,)), mask, keras.layers.ReLU(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    drive(model, 5, 1, checkpoint(run, save_weights_only=True))
    assert len(saved(run, "file")) == 5


def test_an_optimizer_that_never_steps_is_reported_at_once(run):
    model = odometer()
    on_jax = keras.backend.backend() == "jax"
    model.train_step = (lambda state, data: ({}, state)) if on_jax else (lambda data: {})
    with pytest.raises(ValueError, match="`train_step` does not use"):
        drive(model, 500, 1, checkpoint(run), crash_after(3))
