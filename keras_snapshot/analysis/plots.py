"""Drawing. matplotlib is imported only when something is drawn."""

from typing import Any

import numpy as np

from keras_snapshot.analysis.run_curves import Curve
from keras_snapshot.analysis.tables import PERCENTAGES, TITLES
from keras_snapshot.ground.probabilities import Array

_MOST_ANNOTATED_MEMBERS = 10
_MARK = {"linestyle": "none", "marker": "o", "color": "C3", "zorder": 3, "clip_on": False}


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
    ax.margins(y=0.15)
    ax.set_ylim(bottom=0)
    ax.legend(loc="upper right", ncols=2)


def training(ax: Any, curves: dict[str, Curve], marks: list[int], metric: str) -> None:
    for title, curve in curves.items():
        ax.plot(*curve, marker=".", label=title)
    for index, epoch in enumerate(marks):
        ax.axvline(epoch, color="C3", linestyle=":", label=None if index else "Snapshots")
    ax.set_xlabel("Epoch")
    ax.set_ylabel(metric, parse_math=False)
    ax.locator_params(axis="x", integer=True)
    ax.legend()


def correlation(ax: Any, figures: dict[str, Any]) -> None:
    matrix = np.array(figures["correlation"], float)
    image = ax.imshow(matrix, cmap="viridis", vmin=np.nanmin(matrix, initial=0.99), vmax=1)
    compared = "probabilities" if "reliability" in figures else "residuals"
    ax.figure.colorbar(image, ax=ax, label=f"Correlation of {compared}")
    if len(matrix) <= _MOST_ANNOTATED_MEMBERS:
        ax.set(xticks=range(len(matrix)), yticks=range(len(matrix)))
        for row, column in np.argwhere(np.isfinite(matrix)):
            value = matrix[row, column]
            color = "black" if image.norm(value) > 0.5 else "white"
            ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=color)
    ax.set(xlabel="Member", ylabel="Member")


def ensemble_size(ax: Any, figures: dict[str, Any], metric: str) -> None:
    values = [row[metric] for row in figures["last"]]
    ax.plot(range(1, len(values) + 1), values, marker="o", label="Mean of the last m")
    best = min(row[metric] for row in figures["members"])
    ax.axhline(best, color="gray", linestyle="--", label="Best member")
    shares = figures["member_weights"]
    if len(set(shares)) > 1 or figures["temperature"] != 1:
        ax.plot(np.count_nonzero(shares), figures["ensemble"][metric], label="Ensemble", **_MARK)
    ax.set_xlabel("Members, m")
    ax.locator_params(axis="x", integer=True)
    _score_axis(ax, metric)
    ax.legend()


def reliability(ax: Any, figures: dict[str, Any]) -> None:
    best = figures["gain"]["error"]["best_member"]
    curves = figures["reliability"]
    ax.plot([0, 1], [0, 1], color="gray", linestyle="--", label="Calibrated")
    for title, curve, row in (
        (f"Member {best}", curves["members"][best], figures["members"][best]),
        ("Ensemble", curves["ensemble"], figures["ensemble"]),
    ):
        label = f"{title}: off by {row['calibration_error']:.1%}"
        (line,) = ax.plot(curve["confidence"], curve["accuracy"], label=label)
        areas = 6 + 300 * np.array(curve["share"])  # A bin with few samples says little.
        ax.scatter(curve["confidence"], curve["accuracy"], areas, color=line.get_color())
    ax.set(xlabel="Confidence", ylabel="Accuracy")
    ax.legend(loc="upper left")


def interpolation(ax: Any, ends: list[int], positions: Array, values: Array, metric: str) -> None:
    ax.plot(positions, values, marker="o", label=f"Member {ends[0]} to member {ends[1]}")
    ax.set_xlabel("Share of the way between the members' weights")
    _score_axis(ax, metric)
    ax.legend()


def _score_axis(ax: Any, metric: str) -> None:
    from matplotlib import ticker

    ax.set_ylabel(TITLES[metric])
    if metric in PERCENTAGES:
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(xmax=1))
