"""What an ensemble gained over its members."""

import copy
import itertools
from typing import Any

import numpy as np

from keras_snapshot.analysis import line, plots, run_curves, tables
from keras_snapshot.analysis.tally import Tally
from keras_snapshot.ground import arguments
from keras_snapshot.ground.batches import read_batches
from keras_snapshot.ground.predictions import predictions_of
from keras_snapshot.models.member_outputs import member_outputs
from keras_snapshot.models.snapshot_ensemble import SnapshotEnsemble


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

    ```python
    result = ks.report(ensemble, x_test, y_test)
    print(result)
    result.plot_correlation()
    ```

    The data is read once and scored batch by batch, so its size is not limited.

    Args:
        ensemble: The ensemble. Its own row has its weights and its temperature.
        x, y, sample_weight, batch_size, steps: Labelled data, as for `evaluate`.
        output: The name or index of the output to score, if there are several.
        verbose: `"auto"` shows progress on a long pass, 1 always, and 0 never.
    """
    batches = read_batches(x, y, sample_weight, batch_size, steps, verbose)
    outputs = member_outputs(ensemble, batches, "report", output=output)
    first = next(outputs)
    tally = Tally(first.output, ensemble.member_weights, ensemble._temperature_of(first.output))
    for part in predictions_of(itertools.chain([first], outputs)):
        tally.add(part)
    return Report(ensemble, tally.figures())


class Report:
    """What `report` returns. It prints as tables, and shows as HTML in a notebook.

    Each plot needs matplotlib. It draws on `ax`, or on a new figure, and returns the axis.
    """

    def __init__(self, ensemble: SnapshotEnsemble, figures: dict[str, Any]) -> None:
        self._ensemble, self._figures = ensemble, figures

    def __repr__(self) -> str:
        return tables.as_text(self._figures)

    def _repr_html_(self) -> str:
        return tables.as_html(self._figures)

    def to_dict(self) -> dict[str, Any]:
        """The figures, as plain data that `json` can write."""
        return copy.deepcopy(self._figures)

    def plot_schedule(self, *, schedule: Any = None, ax: Any = None) -> Any:
        """The learning rate through the run, with a mark at each member's snapshot.

        Args:
            schedule: The run's schedule or fixed rate, if the manifest cannot rebuild it.
        """
        curves, marks = run_curves.of_run(self._run("the schedule"), schedule)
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
        curves = run_curves.logged(history, run, metric)
        marks = [snapshot["epoch"] for snapshot in run["snapshots"]] if run else []
        plots.training(ax := plots.axis(ax), curves, marks, metric)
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
        batches = read_batches(x, y, sample_weight, batch_size, steps, verbose)
        ax = plots.axis(ax)  # Before the pass, which a missing matplotlib would waste.
        metric, values = line.scores_on_line(
            self._ensemble, ends, positions, batches, self._figures["output"], metric
        )
        plots.interpolation(ax, ends, positions, values, metric)
        return ax

    def _run(self, needed: str) -> dict[str, Any]:
        if (run := self._ensemble.run) is None:
            raise ValueError(
                f"This plot needs {needed} of a run, and the ensemble was made from models in "
                "memory. Load it with SnapshotEnsemble.from_directory."
            )
        return run
