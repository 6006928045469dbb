"""Deciding the steps at which a run saves, and checking that a `fit` call can reach them."""

import dataclasses
import itertools
import json
import warnings
from typing import Any, Self

import keras

from keras_snapshot.callbacks import reinitialize
from keras_snapshot.compat import trainer_utils
from keras_snapshot.schedules import CosineCycles, CyclicSchedule, cycle_ends
from keras_snapshot.scoring.signature import check_kinds
from keras_snapshot.store.manifest import Plan
from keras_snapshot.utils import arguments, optimizers
from keras_snapshot.utils.arguments import MAX_SNAPSHOTS, ceil_divide

DEFAULT_NUM_SNAPSHOTS = 5


@dataclasses.dataclass
class Options:
    """The arguments of `SnapshotCheckpoint`, checked."""

    num_snapshots: int | None
    overwrite: bool
    save_weights_only: bool
    save_at_steps: Any
    output_kinds: Any
    reinitialize: Any
    first_cycle: float | None
    member_weights: str

    def __post_init__(self) -> None:
        if not (isinstance(self.member_weights, str) and self.member_weights in ("auto", "equal")):
            raise ValueError(
                '`member_weights` must be "auto" or "equal". Pass numbers to `from_directory`. '
                f"Received: {self.member_weights!r}."
            )
        check_kinds(self.output_kinds)
        if self.reinitialize is not None:
            self.reinitialize = reinitialize.checked_choice(self.reinitialize)
        if self.first_cycle is not None:
            self.first_cycle = arguments.non_negative("first_cycle", self.first_cycle)
            if not 0 < self.first_cycle < 1 or self.num_snapshots == 1:
                raise ValueError(
                    "`first_cycle` is the share of the run that the first of several cycles takes, "
                    f"between 0 and 1. Received: {self.first_cycle}."
                )
        if self.num_snapshots is not None:
            self.num_snapshots = arguments.whole_number(
                "num_snapshots", self.num_snapshots, maximum=MAX_SNAPSHOTS
            )
        if self.save_at_steps is not None:
            entries = arguments.sequence("save_at_steps", self.save_at_steps)
            steps = sorted(arguments.whole_number("save_at_steps", entry) for entry in entries)
            if len(set(steps)) < len(steps):
                raise ValueError(f"`save_at_steps` must name each step once. Received: {steps}.")
            if self.num_snapshots not in (None, len(steps)):
                raise ValueError(
                    f"num_snapshots={self.num_snapshots}, but `save_at_steps` names {len(steps)} "
                    "steps. Leave num_snapshots out."
                )
            self.save_at_steps = steps


@dataclasses.dataclass(frozen=True)
class FitCall:
    """The shape of one `fit` call.

    Keras runs batches in executions of `steps_per_execution`, and calls callbacks between them.
    An execution is short only where the data ends. So an epoch of endless data is rounded up to
    whole executions, and an epoch that meets the end of the data stops there.
    """

    first_epoch: int
    epochs: int
    first_batch: int  # The batches that the optimizer has seen before this call.
    steps_per_epoch: int | None
    data_batches: int | None  # `None` for data that is endless or of unknown length.
    steps_per_execution: int
    batches_per_update: int
    skipped: int = 0  # The executions of the first epoch that a resume passes over.

    @property
    def first_step(self) -> int:
        return self.step_after(0)

    @property
    def executions(self) -> int | None:
        """The executions of the whole call, or `None` if the data's length is unknown."""
        if not self.steps_per_epoch:
            return None
        epochs = max(self.epochs - self.first_epoch, 0)
        if not self.data_batches:
            return epochs * self._per_epoch - self.skipped
        passes, more_epochs = divmod(epochs, ceil_divide(self._per_pass, self._per_epoch))
        return passes * self._per_pass + more_epochs * self._per_epoch - self.skipped

    @property
    def last_step(self) -> int | None:
        """`optimizer.iterations` when the call completes, if that is known."""
        return None if self.executions is None else self.step_after(self.executions)

    def batches_in(self, executions: int) -> int:
        """The batches that the first `executions` executions run."""
        if not self.data_batches:
            return executions * self.steps_per_execution
        passes, more = divmod(executions + self.skipped, self._per_pass)
        return passes * self.data_batches + (more - self.skipped) * self.steps_per_execution

    def step_after(self, executions: int) -> int:
        """`optimizer.iterations` after so many executions, if no step is skipped."""
        return (self.first_batch + self.batches_in(executions)) // self.batches_per_update

    def executions_to(self, step: int) -> int:
        """The fewest executions after which `optimizer.iterations` is at least `step`."""
        return self._executions_to_batch(step * self.batches_per_update)

    def from_batch(self, batch: int, place: tuple[int, int] | None = None) -> Self | None:
        """What is left of this call once the optimizer has seen `batch` batches.

        That is `None` unless the epochs are of one known length, and an execution ends there.
        If steps were skipped, `place` gives the epoch and those of its executions that have run.
        """
        if not self.steps_per_epoch or self.data_batches not in (None, self.steps_per_epoch):
            return None
        done = self._executions_to_batch(batch)
        if place:
            done = (place[0] - self.first_epoch) * self._per_epoch + place[1] - self.skipped
        elif self.first_batch + self.batches_in(done) != batch:
            return None
        if not 0 <= done <= (self.executions or 0):
            return None
        epochs, skipped = divmod(done + self.skipped, self._per_epoch)
        return dataclasses.replace(
            self, first_epoch=self.first_epoch + epochs, first_batch=batch, skipped=skipped
        )

    def stops_at(self, step: int) -> bool:
        """Whether a callback gets control while `optimizer.iterations` is `step`."""
        return self.step_after(self.executions_to(step)) == step

    def nearest_stops(self, steps: list[int]) -> list[int] | None:
        """Distinct steps near `steps` at which a callback gets control, or `None` if too few."""
        limit = self.executions_to(steps[-1])
        stops, previous = [], self.first_step
        for later_ones, step in zip(range(len(steps) - 1, -1, -1), steps, strict=True):
            after = self.executions_to(step)
            nearest = min(after, after - 1, key=lambda n: abs(self.step_after(n) - step))
            executions = max(min(nearest, limit - later_ones), self.executions_to(previous + 1))
            if executions > limit:
                return None
            previous = self.step_after(executions)
            stops.append(previous)
        return stops

    def _executions_to_batch(self, batch: int) -> int:
        batches = max(batch - self.first_batch, 0)
        if not self.data_batches:
            return ceil_divide(batches, self.steps_per_execution)
        passes, more = divmod(batches + self.skipped * self.steps_per_execution, self.data_batches)
        return passes * self._per_pass + ceil_divide(more, self.steps_per_execution) - self.skipped

    @property
    def _per_epoch(self) -> int:
        return ceil_divide(self.steps_per_epoch or 0, self.steps_per_execution)

    @property
    def _per_pass(self) -> int:
        return ceil_divide(self.data_batches or 0, self.steps_per_execution)


def unknown_length(task: str) -> ValueError:
    """The error for a `task` that needs `FitCall.executions`."""
    return ValueError(
        f"SnapshotCheckpoint cannot {task}: the dataset's length is unknown. Pass steps_per_epoch "
        "to fit() with data that repeats, or call assert_cardinality on the dataset. "
        "EnsembleCheckpoint needs no length."
    )


def make_plan(
    options: Options, optimizer: keras.Optimizer, call: FitCall, cycles_before: int = 0
) -> tuple[Plan, list[CyclicSchedule]]:
    """The plan that begins with `call`, and the schedules to install for it, if any.

    `cycles_before` is the number of cycles of a finished run that the plan extends.
    """
    rates = [trainer_utils.rate_source(leaf) for leaf in optimizers.leaves(optimizer)]
    to_install: list[CyclicSchedule] = []
    floats = all(isinstance(rate, keras.Variable) for rate in rates)
    if options.first_cycle and (options.save_at_steps or not floats):
        raise ValueError(
            "`first_cycle` shapes the cycles that the callback builds from a float rate. Leave it "
            "out when you give a schedule or `save_at_steps`."
        )
    if options.save_at_steps is not None:
        steps = options.save_at_steps
    elif floats:
        count, first = options.num_snapshots or DEFAULT_NUM_SNAPSHOTS, options.first_cycle
        if cycles_before:
            count, first = (options.num_snapshots or 0) - cycles_before, None
        to_install = [_cosine_for(call, _users_rate(rate), count, first) for rate in rates]
        rates = to_install
        steps = list(to_install[0].cycle_ends)
    else:
        steps = _steps_of_own_schedules(rates, call)
    if cycles_before:
        steps = [step for step in steps if step > call.first_step]
    if not steps:
        raise ValueError(
            f"The run cannot be extended: no cycle ends after step {call.first_step}, where the "
            "optimizer stands. Give it a longer schedule, or a float rate."
        )
    if not options.save_at_steps and options.num_snapshots not in (
        None,
        cycles_before + len(steps),
    ):
        raise ValueError(
            f"num_snapshots={options.num_snapshots}, but the optimizer's schedule has "
            f"{cycles_before + len(steps)} cycles. Leave num_snapshots out: there is one snapshot "
            "for each cycle."
        )
    schedules = list(map(_describe, rates))
    start = call.first_epoch, call.first_batch
    return Plan(*start, steps, schedules, options.reinitialize, call.batches_per_update), to_install


def _cosine_for(call: FitCall, peak: float, count: int, first: float | None) -> CosineCycles:
    if call.last_step is None:
        raise unknown_length(f"place {count} snapshots")
    start, total = call.first_step, call.last_step - call.first_step
    shares = [(cycle + 1) / count for cycle in range(count)]
    if first:
        shares = [first + (1 - first) * cycle / (count - 1) for cycle in range(count)]
    else:
        try:
            schedule = CosineCycles(peak, total, count, start_step=start)
        except ValueError as error:
            raise ValueError(f"SnapshotCheckpoint cannot plan {count} cycles. {error}") from None
        if all(map(call.stops_at, schedule.cycle_ends)):
            return schedule
    ends = call.nearest_stops([start + round(total * share) for share in shares])
    if ends is None:
        raise ValueError(
            f"SnapshotCheckpoint cannot place {count} snapshots: it gets control after too few of "
            f"the {total} updates. Lower steps_per_execution or num_snapshots, or train for longer."
        )
    lengths = [end - begin for begin, end in itertools.pairwise([start, *ends])]
    return CosineCycles(peak, cycle_lengths=lengths, start_step=start)


def _steps_of_own_schedules(rates: list[Any], call: FitCall) -> list[int]:
    ends, *others = (_ends_of(rate, call) for rate in rates)
    if any(own != ends for own in others):
        raise ValueError(
            "The optimizers' schedules end their cycles at different steps. Align them."
        )
    # Keras calls the user's schedule with batches, and a cycle's last update may come earlier.
    steps = [end // call.batches_per_update for end in ends]
    start = getattr(rates[0], "start_step", 0) // call.batches_per_update
    if len({start, *steps}) <= len(steps):
        raise ValueError(
            f"With gradient_accumulation_steps={call.batches_per_update}, a cycle of the schedule "
            f"holds no update. Make each cycle at least {call.batches_per_update} steps long."
        )
    return steps


def _ends_of(rate: Any, call: FitCall) -> list[int]:
    """The counts of batches at which the cycles of a user's schedule end."""
    if isinstance(rate, CyclicSchedule):
        return list(rate.cycle_ends)
    if (ends := cycle_ends(rate)) is None:
        what = "a float rate beside a schedule" if isinstance(rate, keras.Variable) else _name(rate)
        raise ValueError(
            f"SnapshotCheckpoint cannot tell where cycles end under {what}. Use "
            "EnsembleCheckpoint, which works with any schedule. Or give the optimizer a float rate "
            "or `keras_snapshot.CosineCycles`, or name the steps with `save_at_steps`."
        )
    if call.last_step is None:  # Keras's schedule restarts for ever.
        raise unknown_length("tell how many cycles the fit has")
    last = call.last_step * call.batches_per_update
    if not (within := [end for end in ends if call.first_batch < end <= last]):
        raise ValueError(
            f"No cycle of {_name(rate)} ends within this fit, whose last step is {last}. Shorten "
            "`first_decay_steps`, train for longer, or use EnsembleCheckpoint."
        )
    return within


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


def check_control(options: Options, steps: list[int], call: FitCall) -> None:
    """Refuse `steps` if Keras would run past one of them without calling the callback."""
    steps = [step for step in steps if step > call.first_step]
    if call.steps_per_execution == 1 or not steps:
        return
    if call.executions is None:
        raise unknown_length("tell where it gets control under steps_per_execution")
    missed = [step for step in steps if not call.stops_at(step)]
    if not missed:
        return
    advice = "Compile with steps_per_execution=1"
    if stops := call.nearest_stops(steps):
        batches = [call.first_batch, *(stop * call.batches_per_update for stop in stops)]
        lengths = [end - start for start, end in itertools.pairwise(batches)]
        start = f", start_step={call.first_batch}" if call.first_batch else ""
        if options.save_at_steps is not None:
            advice += f", or pass save_at_steps={stops}"
        else:
            advice += f", or give the schedule cycle_lengths={lengths}{start}"
    raise ValueError(
        f"SnapshotCheckpoint cannot save after step {missed[0]}: with steps_per_execution="
        f"{call.steps_per_execution}, Keras calls no callback there. {advice}."
    )


def check_new_run(options: Options, steps: list[int], call: FitCall) -> None:
    """Make every check of a run that begins with `call`."""
    _check_range(options, steps, call)
    check_control(options, steps, call)
    _warn_of_mismatch(options, steps, call)


def _check_range(options: Options, steps: list[int], call: FitCall) -> None:
    """Refuse a run whose steps lie behind the optimizer, or that has mistaken their unit."""
    now, end, last = call.first_step, steps[-1], call.last_step
    if options.save_at_steps is not None:
        if steps[0] <= now:
            raise ValueError(
                f"`save_at_steps` begins at {steps[0]}, but the optimizer has already taken {now} "
                f"steps. Add {now} to each, or compile with a new optimizer."
            )
        return
    # Loss scaling leaves a finished run a few steps short, so "nearly" counts as used up.
    nearly = last is not None and end - now < min(now, last - end)
    if now >= end or nearly:
        raise ValueError(
            f"The optimizer's schedule is used up: it ends at step {end}, and the optimizer has "
            f"taken {now}, so this fit would hardly learn. Compile with a new optimizer, or set a "
            f"schedule with start_step={call.first_batch}."
        )
    if last is not None and 1 < call.batches_per_update <= (last - now) / (end - now):
        raise ValueError(
            f"The schedule would end after {end - now} of this fit's {last - now} updates. Under "
            "gradient accumulation Keras calls a schedule with the count of batches, so multiply "
            f"its steps by {call.batches_per_update}."
        )


def _warn_of_mismatch(options: Options, steps: list[int], call: FitCall) -> None:
    """Say so if a new run's plan and its `fit` call cover different steps.

    This is no error, since a plan may be spread over several calls.
    """
    now, last = call.first_step, call.last_step
    if steps[0] <= now:
        problem = (
            f"the optimizer is already at step {now}, and the first cycle ends at {steps[0]}. "
            f"For all {len(steps)} snapshots, give the schedule start_step={call.first_batch}"
        )
    elif last is None:
        return
    elif last < steps[-1]:
        problem = (
            f"this fit ends at step {last}, with {sum(step <= last for step in steps)} of "
            f"{len(steps)} snapshots. For the rest, go on training to step {steps[-1]}"
        )
    elif options.save_at_steps is None and (
        (last - steps[-1]) * call.batches_per_update >= (call.steps_per_epoch or 0)
    ):
        problem = (
            f"the last cycle ends at step {steps[-1]}, and this fit goes on to step {last} with "
            "no further snapshot. Make the cycles end with the fit, or train for fewer epochs"
        )
    else:
        return
    warnings.warn(f"SnapshotCheckpoint: {problem}.", stacklevel=2)
