"""The schedules and the correlation matrices of several runs, side by side."""

import sys

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_snapshot as ks
from examples.snapshot_paper.results import by_seed

MOST_RUNS = 8
SCHEDULES = {
    kind.__name__: kind
    for kind in (
        ks.CosineCycles,
        ks.TriangularCycles,
        ks.WarmupStableDecay,
        keras.optimizers.schedules.PiecewiseConstantDecay,
    )
}


def save(results, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    draw(results).savefig(path, dpi=80)


def draw(results):
    """A column for each ensemble. Of runs that differ only by seed, the first stands for all."""
    runs = [same[0] for same in by_seed(result for result in results if "correlation" in result)]
    if not 0 < len(runs) <= MOST_RUNS:
        sys.exit(
            f"--figure draws 1 to {MOST_RUNS} ensembles, and these results hold {len(runs)} with "
            "correlations. Name the files of a nocycle run and a snapshot run, for example."
        )
    figure = Figure((3.3 * len(runs) + 1, 5.4), layout="constrained")
    axes = figure.subplots(2, len(runs), squeeze=False, height_ratios=(1, 1.7))
    # One scale, so that colours compare.
    lowest = min(np.nanmin(np.array(run["correlation"], float), initial=0.99) for run in runs)
    for run, (above, below) in zip(runs, axes.T, strict=True):
        settings = run["settings"]
        title = (
            f"{settings['method']}: {run['error']:.2f}%\n{settings['network']}, {settings['data']}"
        )
        above.set_title(title, parse_math=False)
        _schedule(above, run)
        image = _correlation(below, run, lowest)
    axes[0, 0].set_ylabel("Learning rate")
    axes[1, 0].set_ylabel("Snapshot, and its error")
    figure.colorbar(image, ax=axes[1], label="Correlation of softmax outputs", shrink=0.8)
    return figure


def _schedule(ax, run):
    schedule = SCHEDULES[run["schedule"]["class_name"]].from_config(run["schedule"]["config"])
    ends = np.array(run["snapshot_steps"])
    total = getattr(schedule, "total_steps", ends[-1])
    steps = np.unique([*np.linspace(0, total - 1, 200, dtype=int), *ends - 1, *ends[ends < total]])
    rates = np.array([float(schedule(int(step))) for step in steps])
    epochs = (steps + 1) * run["settings"]["epochs"] / total
    saved = np.isin(steps, ends - 1)
    ax.plot(epochs, rates)
    ax.plot(epochs[saved], rates[saved], "o", color="C3", clip_on=False)
    ax.set(xlabel="Epoch", ylim=(0, None))


def _correlation(ax, run, lowest):
    matrix = np.array(run["correlation"], float)
    image = ax.imshow(matrix, vmin=lowest, vmax=1)
    for (row, column), value in np.ndenumerate(matrix):
        color = "black" if image.norm(value) > 0.5 else "white"
        ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=color, size=9)
    places = range(len(matrix))
    ax.set_xticks(places, [place + 1 for place in places])
    ax.set_yticks(places, [f"{i}: {one['error']:.1f}%" for i, one in enumerate(run["members"], 1)])
    return image
