import math

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_snapshot as ks
from tests.helpers import cosines, distance, drive, equation_2, odometer


def compiled(function):
    backend = keras.backend.backend()
    if backend == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=True)
    if backend == "jax":
        import jax

        return jax.jit(function)
    return function


def rates(schedule, steps):
    tensor = keras.ops.convert_to_tensor(np.array(list(steps), "int32"))
    return keras.ops.convert_to_numpy(compiled(schedule)(tensor))


@keras.saving.register_keras_serializable("tests")
class LinearCycles(ks.CyclicSchedule):
    def anneal(self, position, length):
        return 1 - position / length


def test_compiled_cosine_is_equation_2_for_every_cycle_length():
    schedules = [ks.CosineCycles(0.2, 3 * length, 3) for length in range(1, 101)]
    found = rates(lambda steps: keras.ops.stack([one(steps) for one in schedules]), range(300))
    for length, row in enumerate(found, 1):
        np.testing.assert_allclose(row[: 3 * length], equation_2(0.2, 3 * length, 3), rtol=2e-6)


@given(total=st.integers(1, 300), cycles=st.integers(1, 12))
def test_a_plan_is_equation_2_or_an_error(total, cycles):
    length = math.ceil(total / cycles)
    ends = sorted({*range(length, total, length), total})
    if len(ends) < cycles:
        with pytest.raises(ValueError, match=f"{total} steps cannot hold {cycles} cycles"):
            ks.CosineCycles(0.1, total, cycles)
        return
    schedule = ks.CosineCycles(0.1, total, cycles)
    assert list(schedule.cycle_ends) == ends
    found = keras.ops.convert_to_numpy(schedule(np.arange(300)))[:total]
    np.testing.assert_allclose(found, equation_2(0.1, total, cycles), rtol=2e-6)


@pytest.mark.parametrize("length", [2**24 + 1, 10_000_019, 700_000_001])
def test_restarts_are_exact_past_float32s_integers(length):
    schedule = ks.CosineCycles(1.0, 3 * length, 3)
    before, at, middle = rates(schedule, [2 * length - 1, 2 * length, 2 * length + length // 2])
    assert before < 1e-12
    assert at == pytest.approx(1.0, rel=1e-6)
    assert middle == pytest.approx(0.5, rel=1e-5)


def test_a_counter_gives_the_same_rate_as_an_array_of_steps():
    schedule = ks.CosineCycles(0.1, 10_000, 3)
    for step in [0, 3333, 3334, 4095, 4096, 9000, 5, 20_000]:
        counter = keras.Variable(step, dtype="int32", trainable=False)
        assert float(schedule(counter)) == pytest.approx(rates(schedule, [step])[0], rel=1e-6)


def test_the_end_of_a_long_cycle_keeps_its_precision():
    exact = math.sin(math.pi / 2 / 100_000) ** 2
    assert float(ks.CosineCycles(1.0, 100_000, 1)(99_999)) == pytest.approx(exact, rel=1e-5)


def test_the_rate_holds_past_the_end():
    schedule = ks.CosineCycles(0.1, 10, 3)
    last = equation_2(0.1, 10, 3)[-1]
    np.testing.assert_allclose(rates(schedule, [9, 10, 12, 2**31 - 1]), last, rtol=1e-6)
    assert float(schedule(10**12)) == pytest.approx(last)


OPTIONS = {
    "lengths": ({"cycle_lengths": [5, 2, 3]}, cosines(0.1, [5, 2, 3])),
    "peaks": (
        {"initial_learning_rate": [0.4, 0.1], "total_steps": 6, "num_cycles": 2},
        cosines(0.4, [3]) + cosines(0.1, [3]),
    ),
    "floor": (
        {"total_steps": 6, "num_cycles": 2, "min_learning_rate": 0.02},
        [0.02 + rate for rate in cosines(0.08, [3, 3])],
    ),
    "warm-up": (
        {"total_steps": 12, "num_cycles": 2, "warmup_steps": 3},
        [0.025, 0.05, 0.075, *cosines(0.1, [3, 6])],
    ),
    "warm-ups": (
        {"cycle_lengths": [3, 4], "warmup_steps": [0, 1]},
        [*cosines(0.1, [3]), 0.05, *cosines(0.1, [3])],
    ),
    "start": (
        {"total_steps": 6, "num_cycles": 2, "start_step": 2},
        [0.1, 0.1, *cosines(0.1, [3, 3])],
    ),
}


@pytest.mark.parametrize(("options", "expected"), OPTIONS.values(), ids=OPTIONS)
def test_options_shape_the_rate_and_survive_a_saved_model(options, expected, tmp_path):
    schedule = ks.CosineCycles(**{"initial_learning_rate": 0.1, **options})
    np.testing.assert_allclose(rates(schedule, range(len(expected))), expected, rtol=2e-6)
    model = odometer(schedule)
    drive(model, 2, 1)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    drive(model, len(expected) - 2, 1)
    assert distance(model) == pytest.approx(sum(expected), rel=1e-5)


def test_a_subclass_gives_equation_1_for_its_own_function():
    config = keras.optimizers.schedules.serialize(LinearCycles(1.0, 8, 2))
    schedule = keras.optimizers.schedules.deserialize(config)
    np.testing.assert_allclose(rates(schedule, range(8)), [1, 0.75, 0.5, 0.25] * 2)


def test_numbers_may_come_from_numpy():
    schedule = ks.CosineCycles(np.float32(0.5), np.ceil(19.5), np.int64(2))
    assert schedule.cycle_ends == (10, 20)
    assert ks.CosineCycles(np.array([0.2, 0.1]), cycle_lengths=np.array([3, 4])).cycle_ends == (
        3,
        7,
    )


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((0.1, 10, 6), {}, "10 steps cannot hold 6 cycles"),
        ((0.1, 10.5, 2), {}, "`total_steps` must be a whole number"),
        ((0.1, 10, 0), {}, "`num_cycles` must be a whole number"),
        ((0.1, 10, True), {}, "`num_cycles` must be a whole number"),
        ((0.1, 2**31, 2), {}, "to 2,147,483,647"),
        ((0.1, 2**30, 2), {"start_step": 2**30}, "to 2,147,483,647"),
        ((-0.1, 10, 2), {}, "`initial_learning_rate` must be a finite number"),
        ((math.nan, 10, 2), {}, "`initial_learning_rate` must be a finite number"),
        (([0.1] * 3, 10, 2), {}, "one for each of the 2 cycles"),
        ((0.1, 10, 2), {"min_learning_rate": 0.2}, "above the floor"),
        ((0.1, 10, 2), {"warmup_steps": 5}, "fewer than the steps of the cycle"),
        ((0.1, 10, 2), {"cycle_lengths": [3, 3]}, "Leave those two out"),
        ((0.1,), {"cycle_lengths": []}, "from 1 to 10,000 entries"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ks.CosineCycles(*arguments, **options)


def test_the_base_class_needs_a_function():
    with pytest.raises(TypeError, match="must define `anneal`"):
        ks.CyclicSchedule(0.1, 10, 2)


def test_triangular_cycles_rise_and_fall_in_lines():
    schedule = ks.TriangularCycles(1.0, cycle_lengths=[7, 3], min_learning_rate=0.2)
    schedule = keras.optimizers.schedules.deserialize(
        keras.optimizers.schedules.serialize(schedule)
    )
    expected = [0.4, 0.6, 0.8, 1, 0.8, 0.6, 0.4, 0.6, 1, 0.6]
    np.testing.assert_allclose(rates(schedule, range(10)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"total_steps": 10}, [1] * 7 + [0.75, 0.5, 0.25]),
        ({"total_steps": 5, "warmup_steps": 1, "decay_share": 1}, [0.5, 1, 0.75, 0.5, 0.25]),
        ({"cycle_lengths": [4, 2], "decay_share": 0.5}, [1, 1, 1, 0.5, 1, 1]),
    ],
)
def test_a_stable_rate_is_held_and_then_falls_in_a_line(options, expected):
    saved = keras.optimizers.schedules.serialize(ks.WarmupStableDecay(1.0, **options))
    schedule = keras.optimizers.schedules.deserialize(saved)
    np.testing.assert_allclose(rates(schedule, range(len(expected))), expected, rtol=1e-6)


@pytest.mark.parametrize("share", [0, 40, -0.1])
def test_a_decay_share_out_of_range_is_refused(share):
    with pytest.raises(ValueError, match="`decay_share` must be"):
        ks.WarmupStableDecay(0.1, 10, decay_share=share)
