"""Intervals and sets that hold the truth as often as they say."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_snapshot.ensemble.conformal_model import ConformalModel, table_of
from keras_snapshot.ensemble.member_outputs import batches_for, outputs_of_members
from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.scoring import conformal
from keras_snapshot.scoring.predictions import MemberOutputs, Predictions, predictions_of
from keras_snapshot.scoring.signature import Signature
from keras_snapshot.scoring.widths import Scale
from keras_snapshot.utils import arguments
from keras_snapshot.utils.batches import Batch

_MOST_INPUTS, _MOST_UNITS_FOR_INPUTS, _MOST_UNITS_TO_ADAPT = 256, 16, 128


def conformalize(
    ensemble: SnapshotEnsemble,
    x: Any,
    y: Any = None,
    *,
    coverage: float = 0.9,
    per_class: bool = False,
    adaptive: bool = True,
    sample_weight: Any = None,
    output: str | int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: Any = "auto",
) -> keras.Model:
    """Return a model that adds an interval, or a set of classes, to each prediction.

    This is split conformal prediction. On average over new samples that are drawn as this data
    was, at least `coverage` of the intervals or sets hold the truth.

    Args:
        ensemble: It shares its members with the result, and is left unchanged.
        x, y, sample_weight, batch_size, steps: Labelled data, as for `evaluate`, that neither
            trained the members nor chose them.
        coverage: The share to cover, above 0 and under 1.
        per_class: Whether to cover that share of each class, and not only of all samples.
        adaptive: Whether an interval's width follows the input. `False` gives all one width.
        output: The name or index of the output, if there are several.
        verbose: `"auto"` shows progress on a long pass, 1 always, and 0 never.

    Returns:
        A model that predicts, saves and exports as the ensemble does, and gives a dict. Each
        prediction is under its output's name. Real values add `"lower"` and `"upper"`, and classes
        a boolean `"set"`. With several outputs, those keys begin with the output's name.

    Raises:
        ValueError: If there are too few samples for `coverage`, or if the data has no labels, or
            they do not fit the output.

    Example:
        ```python
        answers = ks.conformalize(ensemble, x_held_out, y_held_out).predict(x_test)
        answers["lower"], answers["upper"]
        ```
    """
    if not 0 < (coverage := arguments.non_negative("coverage", coverage)) < 1:
        raise ValueError(
            f"`coverage` is a fraction above 0 and under 1: for 90%, pass 0.9. Received: "
            f"{coverage:g}."
        )
    inputs = None  # Those of the batch that was read last.

    def noting_inputs(batches: Iterator[Batch]) -> Iterator[Batch]:
        nonlocal inputs
        for batch in batches:
            inputs = batch.inputs
            yield batch

    batches = noting_inputs(batches_for(ensemble, x, y, sample_weight, batch_size, steps, verbose))
    outputs = outputs_of_members(ensemble, batches, "conformalize", output=output)
    first, known = next(outputs), ensemble.core.signature
    assert known is not None
    chosen, num_units = first.output, _units(first)
    if not first.labels_fit:
        raise ValueError(
            f"`conformalize` needs a label for each value of the output '{chosen.name}', whose "
            f"shape is {first.values.shape[2:]} for a sample. For an output such as quantiles, "
            "make an ensemble of models that give one prediction. For logits, pass `output_kinds`."
        )
    if per_class and not chosen.has_classes:
        raise ValueError(
            f"`per_class` needs classes, but the output '{chosen.name}' has real values. Leave it "
            "out."
        )
    adaptive = adaptive and not chosen.has_classes and num_units <= _MOST_UNITS_TO_ADAPT
    is_table = first.values[0, 0].size == num_units <= _MOST_UNITS_FOR_INPUTS
    names = _small_inputs(known) if adaptive and is_table else []
    tables, latest = [], first

    def noted(each: Iterator[MemberOutputs]) -> Iterator[MemberOutputs]:
        nonlocal latest
        for latest in each:
            if names:
                tables.append(table_of(inputs, known, names, np))
            yield latest

    def with_units(part: Predictions) -> tuple[Predictions, int]:
        return part, _units(latest)

    parts = predictions_of(noted(itertools.chain([first], outputs)))
    temperature = ensemble.core.temperature_of(chosen)
    rows = conformal.rows_of(map(with_units, parts), ensemble.member_weights, temperature)

    def name(unit: int) -> str:
        return f" for unit {unit}" if rows.scores.shape[1] > 1 else ""

    if chosen.has_classes:
        classes = 2 if chosen.is_sigmoid else first.values[0].shape[chosen.axis]
        thresholds, scales = (
            conformal.fit_sets(rows, classes, coverage, per_class, name),
            list[Scale](),
        )
    else:
        table = np.concatenate(tables) if names else None
        thresholds, scales = conformal.fit_intervals(rows, table, coverage, adaptive, name)
    return ConformalModel(
        ensemble,
        output_name=chosen.name,
        coverage=coverage,
        thresholds=thresholds,
        scales=[one.to_json() for one in scales],
        input_names=names if any(one.of_inputs for one in scales) else (),
    )


def _units(batch: MemberOutputs) -> int:
    """How many values along the last axis each have a threshold of their own."""
    output = batch.output
    is_softmax = output.has_classes and not output.is_sigmoid
    return (
        1 if is_softmax or batch.values.ndim < 3 or not output.shape[-1] else batch.values.shape[-1]
    )


def _small_inputs(known: Signature) -> list[str]:
    """The names of the real-valued inputs of a fixed size, for as long as they fit in a table."""
    names, size = [], 0
    for one in filter(None, keras.tree.flatten(known.inputs)):
        own = math.prod(side or 0 for side in one.shape[1:])
        if keras.backend.is_float_dtype(one.dtype) and 0 < own <= _MOST_INPUTS - size:
            names.append(one.name)
            size += own
    return names
