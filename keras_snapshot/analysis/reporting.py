"""What an ensemble gained over the user's model and over its members."""

import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_snapshot.analysis import formatting, interpolation, plots
from keras_snapshot.analysis.accumulators import Accumulator
from keras_snapshot.analysis.own_model import with_model
from keras_snapshot.analysis.verdict import verdict
from keras_snapshot.ensemble import member_outputs
from keras_snapshot.ensemble.member_outputs import batches_for, outputs_of_members
from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.scoring.metrics import Metric, chunks_of, names_of, of_user, without_labels
from keras_snapshot.scoring.predictions import MemberOutputs, predictions_of
from keras_snapshot.utils import arguments


def report(
    ensemble: SnapshotEnsemble,
    x: Any,
    y: Any = None,
    *,
    model: keras.Model | None = None,
    metrics: Sequence[Any] | None = None,
    sample_weight: Any = None,
    output: str | int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: Any = "auto",
) -> "Report":
    """Say whether the ensemble helps, and score each member and the mean of the last m.

    The data is read once and scored batch by batch, so its size is not limited.

    Args:
        ensemble: The ensemble. Its own row has its weights and its temperature.
        x, y, sample_weight, batch_size, steps: Labelled data, as for `evaluate`.
        model: Your own model, to compare with. By default that is the member that has its
            weights, or the run's last snapshot, or else the best member.
        metrics: More scores, beside the compiled metrics: Keras metrics, their names, or
            functions of `y_true` and `y_pred`. A function gets all the data as NumPy arrays.
        output: The name or index of the output to score, if there are several.
        verbose: `"auto"` shows progress on a long pass, 1 always, and 0 never.

    Returns:
        A `Report`.

    Raises:
        ValueError: If the data has no labels, or they do not fit the output, or if there are
            several outputs and `output` names none.

    Example:
        ```python
        result = ks.report(ensemble, x_test, y_test, model=model)
        print(result.verdict)
        result.plot_correlation()
        ```
    """
    member_outputs.check_is_ensemble(ensemble, "report")
    given = [] if metrics is None else metrics if isinstance(metrics, list | tuple) else [metrics]
    more = [of_user(one, "metrics") for one in given]
    run = None if model is None else with_model(ensemble, model)
    batches = batches_for(ensemble, x, y, sample_weight, batch_size, steps, verbose)
    outputs = outputs_of_members(ensemble, batches, "report", output=output, run=run)
    first = next(outputs)
    loss = member_outputs.own_loss(ensemble, first, is_asked=False)
    temperature = ensemble.core.temperature_of(first.output)
    sums = Accumulator(first.output, ensemble.member_weights, temperature, bool(run), loss)
    all_metrics = [*_compiled(ensemble, first, loss is not None), *more]

    def with_metrics(batches: Iterable[MemberOutputs]) -> Iterator[MemberOutputs]:
        for chunk in chunks_of(batches):
            # The usual scores come first, since they name what is wrong with the data.
            yield without_labels(chunk) if loss else chunk
            sums.add_metrics(chunk, all_metrics)

    outputs = itertools.chain([first], outputs)
    for part in predictions_of(with_metrics(outputs) if all_metrics or loss else outputs):
        sums.add(part)
    names = ensemble.core.names or [f"Member {i}" for i in range(len(ensemble.members))]
    own, own_name = (None, "your model") if run else _own_member(ensemble, names)
    figures = {"member_names": list(names), **sums.figures(own)}
    if "model" in figures:
        figures["model_name"] = own_name
    return Report(ensemble, {"verdict": verdict(figures, ensemble.core.run), **figures})


def _own_member(ensemble: SnapshotEnsemble, names: list[str]) -> tuple[int | None, str]:
    """The member that stands for the user's model, if one does, and what to call it."""
    run = ensemble.core.run or {}
    if selection := run.get("selection"):
        cycle, what = selection.get("model_cycle"), "your model"
    else:  # Training may have gone on, or another callback may have put other weights back.
        cycle, what = run.get("last_cycle"), "the run's last snapshot"
    for index, snapshot in enumerate(run.get("snapshots", ())):
        if snapshot["cycle"] == cycle and ensemble.views[index] is None:
            return index, f"{what}, {names[index]}"
    return None, ""


def _compiled(ensemble: SnapshotEnsemble, first: MemberOutputs, has_own_loss: bool) -> list[Metric]:
    """The compiled metrics. The report takes labels in more forms than those may."""
    if not (found := member_outputs.compiled_metrics(ensemble, first.output)):
        return []
    list((without_labels(first) if has_own_loss else first).predictions())  # Checks the data.
    try:
        names_of(found, first)
    except ValueError as error:
        warnings.warn(f"The report leaves out the compiled metrics. {error}", stacklevel=3)
        return []
    return [found]


class Report:
    """What `report` returns. It prints as a verdict and tables, or as HTML in a notebook.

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
        return formatting.as_text(self._figures)

    def _repr_html_(self) -> str:
        return formatting.as_html(self._figures)

    @property
    def verdict(self) -> str:
        """Whether the ensemble is better, worse or within noise, by how much, and what to try."""
        return str(self._figures["verdict"])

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
            metric: One of the report's scores. Defaults to `"error"`, `"squared_error"`, or
                the `"loss"` of an output that is scored by its own.
        """
        names = list(self._figures["ensemble"])
        if metric not in (None, *names):
            raise ValueError(f"`metric` must be one of {names}. Received: {metric!r}.")
        default = "loss" if "loss" in self._figures["gain"] else names[0]
        plots.ensemble_size(ax := plots.axis(ax), self._figures, metric or default)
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
            metric: One of the report's scores that have a gain. Defaults to the loss.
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
        metric = metric or ("loss" if "loss" in self._figures["gain"] else None)
        metric, scores = interpolation.scores_on_line(
            self._ensemble, ends, positions, batches, self._figures["output"], metric
        )
        plots.line(
            ax, [self._figures["member_names"][end] for end in ends], positions, scores, metric
        )
        return ax

    def _run(self, needed: str) -> dict[str, Any]:
        if (run := self._ensemble.run) is None:
            raise ValueError(
                f"This plot needs {needed} of a run, and the ensemble was made from models in "
                "memory or from several runs. Load it with SnapshotEnsemble.from_directory."
            )
        return run
