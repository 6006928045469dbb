"""A run's learning rates and logs, as curves."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_snapshot.analysis.formatting import PERCENTAGES, compared, short_names, title
from keras_snapshot.analysis.intervals import CONFIDENCE, PairedMeans, wilson
from keras_snapshot.utils.arguments import MAX_SNAPSHOTS
from keras_snapshot.utils.batches import Array

Curve = tuple[Array, Array]

_POINTS = 300
_POINTS_PER_CYCLE = 12

_MOST_ANNOTATED_MEMBERS = 10
_MARK = {"linestyle": "none", "marker": "o", "color": "C3", "zorder": 3, "clip_on": False}


def rate_curves(run: dict[str, Any], schedule: Any) -> tuple[list[Curve], list[int]]:
    """The rates of each optimizer, or of `schedule` if it is given, and the members' steps."""
    parts: dict[int, list[Curve]] = {}
    marks, cycles, end = [], 0, 0
    saved = sorted(max(one["step"], 1) for one in run["snapshots"])
    unplanned: dict[str, Any] = {"first_batch": 0, "snapshot_steps": saved, "schedules": [None]}
    for plan in [*run["earlier_plans"], run["plan"] or unplanned]:
        before, cycles = (
            cycles,
            cycles + (len(plan["snapshot_steps"]) if run["plan"] else MAX_SNAPSHOTS),
        )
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


def logged_curves(history: Any, run: dict[str, Any] | None, metric: str) -> dict[str, Curve]:
    """Epochs and values of `metric`, by title: from `history`, or else the snapshots' records."""
    if history is None:
        snapshots = run["snapshots"] if run else []
        names = {name for snapshot in snapshots for name in snapshot["metrics"]}
        logs = {name: [one["metrics"].get(name) for one in snapshots] for name in names}
        epochs = [snapshot[unit_of(run)] for snapshot in snapshots]
    elif isinstance(history, keras.callbacks.History):
        logs, epochs = history.history, [epoch + 1 for epoch in history.epoch]
    else:
        logs, first = dict(history), run["plan"]["first_epoch"] + 1 if run and run["plan"] else 1
        epochs = list(range(first, first + max(map(len, logs.values()), default=0)))
    if metric not in logs:
        raise ValueError(f"`metric` must be one of {sorted(logs)}. Received: {metric!r}.")
    curves = {}
    for name in (metric, f"val_{metric}"):
        if name in logs:
            values = np.array(logs[name], float)
            own = np.array(epochs)
            own = own if history is None else _epochs_of(name, len(values), own)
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


def unit_of(run: dict[str, Any] | None) -> str:
    """What places a run's snapshots. A loop of the user's need not record epochs."""
    return "step" if run and any(one["epoch"] is None for one in run["snapshots"]) else "epoch"


def axis(ax: Any) -> Any:
    """`ax`, or that of a new figure."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Run `pip install matplotlib`.") from error
    return pyplot.subplots(layout="constrained")[1]


def schedule(ax: Any, curves: list[Curve], marks: list[int]) -> None:
    for index, (counts, rates) in enumerate(curves):
        ax.plot(counts, rates, label=f"Optimizer {index}" if len(curves) > 1 else "Schedule")
    ax.plot(marks, np.interp(marks, *curves[0]), label="Snapshots", **_MARK)
    ax.set(xlabel="Step", ylabel="Learning rate")
    ax.set_ylim(0, 1.2 * max(rates.max() for _, rates in curves) or None)  # Room for the legend.
    ax.legend(loc="upper right", ncols=2)


def training(ax: Any, curves: dict[str, Curve], marks: list[int], metric: str, unit: str) -> None:
    for name, curve in curves.items():
        ax.plot(*curve, marker=".", label=name)
    for index, epoch in enumerate(marks):
        ax.axvline(epoch, color="C3", linestyle=":", label=None if index else "Snapshots")
    ax.set_xlabel(unit.title())
    ax.set_ylabel(metric, parse_math=False)
    ax.locator_params(axis="x", integer=True)
    ax.legend()


def correlation(ax: Any, figures: dict[str, Any]) -> None:
    matrix = np.array(figures["correlation"], float)
    image = ax.imshow(matrix, cmap="viridis", vmin=np.nanmin(matrix, initial=0.99), vmax=1)
    ax.figure.colorbar(image, ax=ax, label=f"Correlation of {compared(figures)}")
    if len(matrix) <= _MOST_ANNOTATED_MEMBERS:
        names = short_names(figures["member_names"])
        slant = {"rotation": 30, "ha": "right"} if max(map(len, names)) > 4 else {}
        ax.set_xticks(range(len(matrix)), names, **slant)
        ax.set_yticks(range(len(matrix)), figures["member_names"])
        for row, column in np.argwhere(np.isfinite(matrix)):
            value = matrix[row, column]
            color = "black" if image.norm(value) > 0.5 else "white"
            ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=color)
    else:
        ax.set(xlabel="Member, oldest first", ylabel="Member, oldest first")


def ensemble_size(ax: Any, figures: dict[str, Any], metric: str) -> None:
    values = [row[metric] for row in figures["last"]]
    ax.plot(sizes := range(1, len(values) + 1), values, marker="o", label="Mean of the last m")
    if metric in figures["gain"]:
        best = min(row[metric] for row in figures["members"])
        ax.axhline(best, color="gray", linestyle="--", label="Best member")
        _noise(ax, sizes, values, figures["last_margins"][metric], "best member")
    if "model" in figures:
        ax.axhline(figures["model"][metric], color="C1", linestyle=":", label="Your model")
    shares = figures["member_weights"]
    if len(set(shares)) > 1 or figures["temperature"] != 1:
        ax.plot(np.count_nonzero(shares), figures["ensemble"][metric], label="Ensemble", **_MARK)
    ax.set_xlabel("Members, m")
    ax.locator_params(axis="x", integer=True)
    _score_axis(ax, metric, has_noise=metric in figures["gain"])


def reliability(ax: Any, figures: dict[str, Any]) -> None:
    best = figures["gain"]["error"]["best_member"]
    curves = figures["reliability"]
    ax.plot([0, 1], [0, 1], color="gray", linestyle="--", label="Calibrated")
    for name, curve, row in (
        (figures["member_names"][best], curves["members"][best], figures["members"][best]),
        ("Ensemble", curves["ensemble"], figures["ensemble"]),
    ):
        label = f"{name}: off by {row['calibration_error']:.1%}"
        (line,) = ax.plot(curve["confidence"], curve["accuracy"], label=label)
        ends = wilson(np.array(curve["accuracy"]), np.array(curve["samples"]))
        ax.vlines(curve["confidence"], *ends, color=line.get_color(), alpha=0.4)
        areas = 6 + 300 * np.array(curve["share"])  # A bin with few samples says little.
        ax.scatter(curve["confidence"], curve["accuracy"], areas, color=line.get_color())
    ax.set(xlabel="Confidence", ylabel=f"Accuracy, with its {CONFIDENCE:.0%} interval")
    ax.legend(loc="lower right", fontsize="small")


def line(ax: Any, ends: list[str], positions: Array, scores: PairedMeans, metric: str) -> None:
    ax.plot(positions, values := scores.means, marker="o", label=f"{ends[0]} to {ends[1]}")
    lower = 0 if values[0] < values[-1] else -1
    ax.axhline(values[lower], color="gray", linestyle="--")
    margins = [scores.margin(index, lower) for index in range(len(positions))]
    _noise(ax, positions, values, margins, ends[lower])
    ax.set_xlabel("Share of the way between the members' weights")
    _score_axis(ax, metric, has_noise=True)


def _noise(ax: Any, places: Any, values: Any, margins: list[float | None], rival: str) -> None:
    """A bar that crosses the dashed line of `rival` is within noise of it."""
    label, half = f"{CONFIDENCE:.0%} interval vs {rival}", np.array(margins, float)
    ax.vlines(places, values - half, values + half, color="C0", alpha=0.3, linewidth=6, label=label)


def _score_axis(ax: Any, metric: str, has_noise: bool) -> None:
    from matplotlib import ticker

    ax.set_ylabel(title(metric) + ("" if has_noise else ", with unknown noise"), parse_math=False)
    low, high = ax.get_ylim()
    rows = len(ax.legend(loc="upper center", fontsize="small").get_texts())
    ax.set_ylim(low, high + 0.1 * rows * (high - low))  # Room for the legend.
    if metric in PERCENTAGES:
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(xmax=1))
