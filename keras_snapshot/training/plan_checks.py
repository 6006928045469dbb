"""Checks, before the first step, that a `fit` call can carry out a plan."""

import itertools
import warnings

from keras_snapshot.training.fit_call import FitCall, unknown_length
from keras_snapshot.training.request import Request


def check_control(request: Request, steps: list[int], fit: FitCall) -> None:
    """Refuse `steps` if Keras would run past one of them without calling the callback."""
    steps = [step for step in steps if step > fit.first_step]
    if fit.steps_per_execution == 1 or not steps:
        return
    if fit.executions is None:
        raise unknown_length("tell where it gets control under steps_per_execution")
    missed = [step for step in steps if not fit.stops_at(step)]
    if not missed:
        return
    advice = "Compile with steps_per_execution=1"
    if stops := fit.nearest_stops(steps):
        batches = [fit.first_batch, *(stop * fit.batches_per_update for stop in stops)]
        lengths = [end - start for start, end in itertools.pairwise(batches)]
        start = f", start_step={fit.first_batch}" if fit.first_batch else ""
        if request.save_at_steps is not None:
            advice += f", or pass save_at_steps={stops}"
        else:
            advice += f", or give the schedule cycle_lengths={lengths}{start}"
    raise ValueError(
        f"SnapshotCheckpoint cannot save after step {missed[0]}: with steps_per_execution="
        f"{fit.steps_per_execution}, Keras calls no callback there. {advice}."
    )


def check_new_run(request: Request, steps: list[int], fit: FitCall) -> None:
    """Make every check of a run that begins with `fit`."""
    _check_range(request, steps, fit)
    check_control(request, steps, fit)
    _warn_of_mismatch(request, steps, fit)


def _check_range(request: Request, steps: list[int], fit: FitCall) -> None:
    """Refuse a run whose steps lie behind the optimizer, or that has mistaken their unit."""
    now, end, last = fit.first_step, steps[-1], fit.last_step
    if request.save_at_steps is not None:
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
            f"schedule with start_step={fit.first_batch}."
        )
    if last is not None and 1 < fit.batches_per_update <= (last - now) / (end - now):
        raise ValueError(
            f"The schedule would end after {end - now} of this fit's {last - now} updates. Under "
            "gradient accumulation Keras calls a schedule with the count of batches, so multiply "
            f"its steps by {fit.batches_per_update}."
        )


def _warn_of_mismatch(request: Request, steps: list[int], fit: FitCall) -> None:
    """Say so if a new run's plan and its `fit` call cover different steps.

    This is no error, since a plan may be spread over several calls.
    """
    now, last = fit.first_step, fit.last_step
    if steps[0] <= now:
        problem = (
            f"the optimizer is already at step {now}, and the first cycle ends at {steps[0]}. "
            f"For all {len(steps)} snapshots, give the schedule start_step={fit.first_batch}"
        )
    elif last is None:
        return
    elif last < steps[-1]:
        problem = (
            f"this fit ends at step {last}, with {sum(step <= last for step in steps)} of "
            f"{len(steps)} snapshots. For the rest, go on training to step {steps[-1]}"
        )
    elif request.save_at_steps is None and (
        (last - steps[-1]) * fit.batches_per_update >= (fit.steps_per_epoch or 0)
    ):
        problem = (
            f"the last cycle ends at step {steps[-1]}, and this fit goes on to step {last} at that "
            "cycle's last rate. Lengthen the schedule, or train for fewer epochs"
        )
    else:
        return
    warnings.warn(f"SnapshotCheckpoint: {problem}.", stacklevel=2)
