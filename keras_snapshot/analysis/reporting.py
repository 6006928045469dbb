"""What an ensemble gained over its members."""

import copy
import dataclasses
import html
import itertools
from typing import Any

import numpy as np

from keras_snapshot.analysis import interpolation, plots
from keras_snapshot.analysis.accumulators import CONFIDENCE, Accumulator
from keras_snapshot.analysis.plots import PERCENTAGES, TITLES
from keras_snapshot.ensemble.member_outputs import batches_for, outputs_of_members
from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.scoring.predictions import predictions_of
from keras_snapshot.utils import arguments


def report(
    ensemble: SnapshotEnsemble,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    output: str | int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: Any = "auto",
) -> "Report":
    """Score each member, the mean of the last m for each m, and the ensemble.

    The data is read once and scored batch by batch, so its size is not limited.

    Args:
        ensemble: The ensemble. Its own row has its weights and its temperature.
        x, y, sample_weight, batch_size, steps: Labelled data, as for `evaluate`.
        output: The name or index of the output to score, if there are several.
        verbose: `"auto"` shows progress on a long pass, 1 always, and 0 never.

    Returns:
        A `Report`.

    Raises:
        ValueError: If the data has no labels, or they do not fit the output, or if there are
            several outputs and `output` names none.

    Example:
        ```python
        result = ks.report(ensemble, x_test, y_test)
        print(result)
        result.plot_correlation()
        ```
    """
    batches = batches_for(ensemble, x, y, sample_weight, batch_size, steps, verbose)
    outputs = outputs_of_members(ensemble, batches, "report", output=output)
    first = next(outputs)
    sums = Accumulator(
        first.output, ensemble.member_weights, ensemble.core.temperature_of(first.output)
    )
    for part in predictions_of(itertools.chain([first], outputs)):
        sums.add(part)
    names = ensemble.core.names or [f"Member {i}" for i in range(len(ensemble.members))]
    return Report(ensemble, {"member_names": list(names), **sums.figures()})


class Report:
    """What `report` returns. It prints as tables, and shows as HTML in a notebook.

    Each plot needs matplotlib. It draws on `ax`, or on a new figure, and returns the axis.

    Example:
        ```python
        result = ks.report(ensemble, x_test, y_test)
        result.plot_ensemble_size().figure.savefig("size.png")
        ```
    """

    def __init__(self, ensemble: SnapshotEnsemble, figures: dict[str, Any]) -> None:
        self._ensemble, self._figures = ensemble, figures

    def __repr__(self) -> str:
        return _as_text(self._figures)

    def _repr_html_(self) -> str:
        return _as_html(self._figures)

    def to_dict(self) -> dict[str, Any]:
        """The figures, as plain data that `json` can write."""
        return copy.deepcopy(self._figures)

    def plot_schedule(self, *, schedule: Any = None, ax: Any = None) -> Any:
        """The learning rate through the run, with a mark at each member's snapshot.

        Args:
            schedule: The run's schedule or fixed rate, if the manifest cannot rebuild it.
        """
        curves, marks = plots.rate_curves(self._run("the schedule"), schedule)
        plots.schedule(ax := plots.axis(ax), curves, marks)
        return ax

    def plot_training(self, history: Any = None, *, metric: str = "loss", ax: Any = None) -> Any:
        """A metric by epoch, on the training and validation data, with a line at each snapshot.

        Args:
            history: What `fit` returned, or its `history` dict. Without it, the curve has only
                the values that the run recorded with the members.
            metric: A name in the logs of `fit`.
        """
        run = self._run("`history`, or the records") if history is None else self._ensemble.run
        curves = plots.logged_curves(history, run, metric)
        unit = plots.unit_of(run) if history is None else "epoch"
        marks = [one[unit] for one in run["snapshots"] if one[unit] is not None] if run else []
        plots.training(ax := plots.axis(ax), curves, marks, metric, unit)
        return ax

    def plot_correlation(self, *, ax: Any = None) -> Any:
        """The correlation between each two members."""
        plots.correlation(ax := plots.axis(ax), self._figures)
        return ax

    def plot_ensemble_size(self, *, metric: str | None = None, ax: Any = None) -> Any:
        """A score of the mean of the last m members, against m.

        Args:
            metric: One of the report's scores. Defaults to `"error"` or `"squared_error"`.
        """
        names = list(self._figures["ensemble"])
        if metric not in (None, *names):
            raise ValueError(f"`metric` must be one of {names}. Received: {metric!r}.")
        plots.ensemble_size(ax := plots.axis(ax), self._figures, metric or names[0])
        return ax

    def plot_reliability(self, *, ax: Any = None) -> Any:
        """Accuracy against confidence, for the ensemble and its most accurate member."""
        if "reliability" not in self._figures:
            raise ValueError(
                "`plot_reliability` needs class probabilities or logits, but the output "
                f"'{self._figures['output']}' has plain values."
            )
        plots.reliability(ax := plots.axis(ax), self._figures)
        return ax

    def plot_interpolation(
        self,
        x: Any,
        y: Any = None,
        *,
        members: tuple[int, int] = (-2, -1),
        num_points: int = 11,
        metric: str | None = None,
        sample_weight: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Any = "auto",
        ax: Any = None,
    ) -> Any:
        """The loss on the line between two members' weights. A hump shows separate minima.

        Args:
            x, y, sample_weight, batch_size, steps, verbose: As for `report`.
            members: The indices of the two. Their views are not applied.
            num_points: How many models to score along the line, with both ends.
            metric: As for `select_members`.
        """
        count = len(self._ensemble.members)
        if count < 2 or not arguments.is_sequence(members) or len(members) != 2:
            raise ValueError(
                f"`members` must be the indices of two members, and the ensemble has {count}. "
                f"Received: {members!r}."
            )
        ends = [arguments.whole_number("members", i, -count, count - 1) % count for i in members]
        positions = np.linspace(0, 1, arguments.whole_number("num_points", num_points, 2, 1000))
        batches = batches_for(self._ensemble, x, y, sample_weight, batch_size, steps, verbose)
        ax = plots.axis(ax)  # Before the pass, which a missing matplotlib would waste.
        metric, values = interpolation.scores_on_line(
            self._ensemble, ends, positions, batches, self._figures["output"], metric
        )
        plots.line(
            ax, [self._figures["member_names"][end] for end in ends], positions, values, metric
        )
        return ax

    def _run(self, needed: str) -> dict[str, Any]:
        if (run := self._ensemble.run) is None:
            raise ValueError(
                f"This plot needs {needed} of a run, and the ensemble was made from models in "
                "memory or from several runs. Load it with SnapshotEnsemble.from_directory."
            )
        return run


@dataclasses.dataclass(frozen=True)
class _Table:
    caption: str
    rows: list[list[str]]  # The first row and the first column are headings.


def format_table(rows: list[list[str]]) -> str:
    """Aligned columns. A character that a terminal would act on is shown as a space."""
    rows = [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def _as_text(figures: dict[str, Any]) -> str:
    return "\n\n".join(f"{one.caption}\n{format_table(one.rows)}" for one in _tables(figures))


def _as_html(figures: dict[str, Any]) -> str:
    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    blocks = []
    for table in _tables(figures):
        head, *rows = table.rows
        body = "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>" for row in rows)
        blocks.append(
            f"<table>{cells('caption', [table.caption])}<thead><tr>{cells('th', head)}</tr></thead>"
            f"<tbody>{body}</tbody></table>"
        )
    return "<div>" + "\n".join(blocks) + "</div>"


def _tables(figures: dict[str, Any]) -> list[_Table]:
    has_classes = "error" in figures["ensemble"]
    tables = [_scores(figures), _gains(figures)]
    if len(figures["members"]) > 1:
        compared, differing, style = (
            ("probabilities", "share of different classes", ".2%")
            if has_classes
            else ("residuals", "root mean squared difference", "#.4g")
        )
        tables += [
            _matrix(f"Correlation of the members' {compared}", figures, "correlation", ".3f"),
            _matrix(f"Disagreement: {differing}", figures, "disagreement", style),
        ]
    return tables


def _scores(figures: dict[str, Any]) -> _Table:
    named = list(zip(figures["member_names"], figures["members"], strict=True))
    named += [(f"Last {size}", row) for size, row in enumerate(figures["last"][1:], 2)]
    named += [("Ensemble", figures["ensemble"])]
    rows = [["", *(TITLES[name] for name in figures["ensemble"])]]
    rows += [[title, *(_shown(row[name], _style(name)) for name in row)] for title, row in named]
    caption = f"Output '{figures['output']}' on {figures['samples']:,} samples"
    if len(set(figures["member_weights"])) > 1:
        caption += "; weights " + ", ".join(f"{share:.2g}" for share in figures["member_weights"])
    if figures["temperature"] != 1:
        caption += f"; temperature {figures['temperature']:.3g}"
    return _Table(caption, rows)


def _gains(figures: dict[str, Any]) -> _Table:
    rows = [["", "Best member", "Gain", f"{CONFIDENCE:.0%} interval"]]
    for name, gain in figures["gain"].items():
        value, low, high = (
            _shown(gain[key], "+" + _style(name)) for key in ("value", "low", "high")
        )
        best = figures["member_names"][gain["best_member"]]
        rows.append([TITLES[name], best, value, f"{low} to {high}"])
    return _Table("Gain of the ensemble over its best member", rows)


def _matrix(caption: str, figures: dict[str, Any], key: str, style: str) -> _Table:
    names = figures["member_names"]
    rows = [
        [name, *(_shown(v, style) for v in row)]
        for name, row in zip(names, figures[key], strict=True)
    ]
    return _Table(caption, [["", *plots.short_names(names)], *rows])


def _style(metric: str) -> str:
    if metric in ("log_loss", "brier"):
        return ".4f"
    return ".2%" if metric in PERCENTAGES else "#.4g"  # Real values may have any scale.


def _shown(value: float | None, style: str) -> str:
    return "n/a" if value is None else format(value, style).removesuffix(".")
