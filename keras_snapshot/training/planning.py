"""Deciding the steps at which a run saves, and the schedule that leads to them."""

import itertools
import json
from typing import Any

import keras

from keras_snapshot.ground import internals
from keras_snapshot.store.manifest import Plan
from keras_snapshot.training import optimizers
from keras_snapshot.training.cosine_cycles import CosineCycles
from keras_snapshot.training.cyclic_schedule import CyclicSchedule
from keras_snapshot.training.fit_call import FitCall, unknown_length
from keras_snapshot.training.request import Request

DEFAULT_NUM_SNAPSHOTS = 5


def make_plan(
    request: Request, optimizer: keras.Optimizer, fit: FitCall, cycles_before: int = 0
) -> tuple[Plan, list[CyclicSchedule]]:
    """The plan that begins with `fit`, and the schedules to install for it, if any.

    `cycles_before` is the number of cycles of a finished run that the plan extends.
    """
    rates = [internals.rate_source(leaf) for leaf in optimizers.leaves(optimizer)]
    to_install: list[CyclicSchedule] = []
    floats = all(isinstance(rate, keras.Variable) for rate in rates)
    if request.first_cycle and (request.save_at_steps or not floats):
        raise ValueError(
            "`first_cycle` shapes the cycles that the callback builds from a float rate. Leave it "
            "out when you give a schedule or `save_at_steps`."
        )
    if request.save_at_steps is not None:
        steps = request.save_at_steps
    elif floats:
        count, first = request.num_snapshots or DEFAULT_NUM_SNAPSHOTS, request.first_cycle
        if cycles_before:
            count, first = (request.num_snapshots or 0) - cycles_before, None
        to_install = [_cosine_for(fit, _users_rate(rate), count, first) for rate in rates]
        rates = to_install
        steps = list(to_install[0].cycle_ends)
    else:
        steps = _steps_of_own_schedules(rates, fit)
    if cycles_before:
        steps = [step for step in steps if step > fit.first_step]
    if not steps:
        raise ValueError(
            f"The run cannot be extended: no cycle ends after step {fit.first_step}, where the "
            "optimizer stands. Give it a longer schedule, or a float rate."
        )
    if not request.save_at_steps and request.num_snapshots not in (
        None,
        cycles_before + len(steps),
    ):
        raise ValueError(
            f"num_snapshots={request.num_snapshots}, but the optimizer's schedule has "
            f"{cycles_before + len(steps)} cycles. Leave num_snapshots out: there is one snapshot "
            "for each cycle."
        )
    schedules = list(map(_describe, rates))
    start = fit.first_epoch, fit.first_batch
    return Plan(*start, steps, schedules, request.reinitialize, fit.batches_per_update), to_install


def _cosine_for(fit: FitCall, peak: float, count: int, first: float | None) -> CosineCycles:
    if fit.last_step is None:
        raise unknown_length(f"place {count} snapshots")
    start, total = fit.first_step, fit.last_step - fit.first_step
    shares = [(cycle + 1) / count for cycle in range(count)]
    if first:
        shares = [first + (1 - first) * cycle / (count - 1) for cycle in range(count)]
    else:
        try:
            schedule = CosineCycles(peak, total, count, start_step=start)
        except ValueError as error:
            raise ValueError(f"SnapshotCheckpoint cannot plan {count} cycles. {error}") from None
        if all(map(fit.stops_at, schedule.cycle_ends)):
            return schedule
    ends = fit.nearest_stops([start + round(total * share) for share in shares])
    if ends is None:
        raise ValueError(
            f"SnapshotCheckpoint cannot place {count} snapshots: it gets control after too few of "
            f"the {total} updates. Lower steps_per_execution or num_snapshots, or train for longer."
        )
    lengths = [end - begin for begin, end in itertools.pairwise([start, *ends])]
    return CosineCycles(peak, cycle_lengths=lengths, start_step=start)


def _steps_of_own_schedules(rates: list[Any], fit: FitCall) -> list[int]:
    for rate in rates:
        if not isinstance(rate, CyclicSchedule):
            what = "a float rate beside a schedule" if isinstance(rate, keras.Variable) else None
            raise ValueError(
                f"SnapshotCheckpoint cannot tell where cycles end under {what or _name(rate)}. "
                "Give the optimizer a float rate or `keras_snapshot.CosineCycles`, or name the "
                "steps with `save_at_steps`."
            )
    ends = rates[0].cycle_ends
    if any(rate.cycle_ends != ends for rate in rates):
        raise ValueError(
            "The optimizers' schedules end their cycles at different steps. Align them."
        )
    # Keras calls the user's schedule with batches, and a cycle's last update may come earlier.
    steps = [end // fit.batches_per_update for end in ends]
    if len({rates[0].start_step // fit.batches_per_update, *steps}) <= len(steps):
        raise ValueError(
            f"With gradient_accumulation_steps={fit.batches_per_update}, a cycle of the schedule "
            f"holds no update. Make each cycle at least {fit.batches_per_update} steps long."
        )
    return steps


def _users_rate(variable: keras.Variable) -> float:
    return float(str(variable.numpy()))  # 0.1, and not float32's 0.10000000149.


def _name(rate: Any) -> str:
    return getattr(rate, "__name__", type(rate).__name__)


def _describe(rate: Any) -> Any:
    if isinstance(rate, keras.Variable):
        return None
    try:
        config = json.loads(json.dumps(rate.get_config(), allow_nan=False))
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        config = None
    return {"class_name": _name(rate), "config": config}
