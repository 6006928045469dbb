"""A run's learning rates and logs, as curves."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground.probabilities import Array

Curve = tuple[Array, Array]

_POINTS = 300
_POINTS_PER_CYCLE = 12


def of_run(run: dict[str, Any], schedule: Any) -> tuple[list[Curve], list[int]]:
    """The rates of each optimizer, or of `schedule` if it is given, and the members' steps."""
    parts: dict[int, list[Curve]] = {}
    marks, cycles, end = [], 0, 0
    for plan in [*run["earlier_plans"], run["plan"]]:
        before, cycles = cycles, cycles + len(plan["snapshot_steps"])
        steps = [one["step"] for one in run["snapshots"] if before < one["cycle"] <= cycles]
        schedules = map(_rebuilt, plan["schedules"]) if schedule is None else [schedule]
        curves = [_rates(one, plan, steps) for one in schedules]
        shift = max(end - plan["first_batch"], 0)  # An extension may have had a new optimizer.
        for place, (counts, values) in enumerate(curves):
            new = counts + shift > end
            parts.setdefault(place, []).append((counts[new] + shift, values[new]))
        marks += [step + shift for step in steps]
        end = int(curves[0][0][-1]) + shift
    joined: list[Array] = [np.concatenate(own, axis=1) for own in parts.values()]
    return [(counts, values) for counts, values in joined], marks


def _rebuilt(described: dict[str, Any] | None) -> Callable[[int], Any]:
    """The schedule with this class name and config, among Keras's own and those registered."""
    base = keras.optimizers.schedules.LearningRateSchedule
    known = [
        *keras.saving.get_custom_objects().values(),
        *vars(keras.optimizers.schedules).values(),
    ]
    if described and described["config"] is not None:
        for kind in known:
            named = isinstance(kind, type) and kind.__name__ == described["class_name"]
            if named and issubclass(kind, base):
                schedule: Callable[[int], Any] = kind.from_config(described["config"])
                return schedule
    what = f"schedule {described['class_name']}" if described else "learning rate"
    raise ValueError(
        f"The run's {what} cannot be rebuilt from its manifest. Pass the schedule, or the fixed "
        "rate, as `schedule=`."
    )


def _rates(schedule: Any, plan: dict[str, Any], marks: list[int]) -> Curve:
    """Counts of updates through the run, `marks` among them, and the rate of each one's last."""
    ends = plan["snapshot_steps"]
    cycle_ends = getattr(schedule, "cycle_ends", ends)
    # Under gradient accumulation a user's schedule counts batches, and the plan counts updates.
    scale = max(1, cycle_ends[-1] // ends[-1])
    if [end // scale for end in cycle_ends] != ends:
        scale = 1
    if not hasattr(schedule, "cycle_ends"):
        scale = plan.get("batches_per_update", 1)
    first = getattr(schedule, "start_step", plan["first_batch"]) // scale
    last = max([ends[-1], *marks])
    even = np.linspace(min(first + 1, last), last, max(_POINTS, _POINTS_PER_CYCLE * len(ends)))
    restarts = [end + 1 for end in ends[:-1]]
    counts = np.unique([*even.astype(int), *ends, *restarts, *marks])
    values = [schedule(int(n) * scale - 1) if callable(schedule) else schedule for n in counts]
    return counts, np.array([float(rate) for rate in values])


def logged(history: Any, run: dict[str, Any] | None, metric: str) -> dict[str, Curve]:
    """Epochs and values of `metric`, by title: from `history`, or else the snapshots' records."""
    if history is None:
        snapshots = run["snapshots"] if run else []
        names = {name for snapshot in snapshots for name in snapshot["metrics"]}
        logs = {name: [one["metrics"].get(name) for one in snapshots] for name in names}
        epochs = [snapshot["epoch"] for snapshot in snapshots]
    elif isinstance(history, keras.callbacks.History):
        logs, epochs = history.history, [epoch + 1 for epoch in history.epoch]
    else:
        logs, first = dict(history), run["plan"]["first_epoch"] + 1 if run else 1
        epochs = list(range(first, first + max(map(len, logs.values()), default=0)))
    if metric not in logs:
        raise ValueError(f"`metric` must be one of {sorted(logs)}. Received: {metric!r}.")
    curves = {}
    for name in (metric, f"val_{metric}"):
        if name in logs:
            values = np.array(logs[name], float)
            own = _epochs_of(name, len(values), np.array(epochs))
            known = np.isfinite(values)
            curves["Validation" if name.startswith("val_") else "Training"] = (
                own[known],
                values[known],
            )
    return curves


def _epochs_of(name: str, count: int, epochs: Array) -> Array:
    """The epochs of `count` values. Keras does not record `validation_freq`, so infer it."""
    for period in range(1, epochs.max() + 1):
        if len(own := epochs[epochs % period == 0]) == count:
            if period == 1 or np.count_nonzero(epochs % (period + 1) == 0) != count:
                return np.asarray(own)
            break
    raise ValueError(
        f"'{name}' has {count} values for {len(epochs)} epochs, and which epochs they are for is "
        "not clear. Pass a dict without it, or with None for each epoch that has no value."
    )
