"""Choosing how to combine the members, on validation data: weights, temperature, or a cascade."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_snapshot.ensemble.member_outputs import (
    batches_for,
    compiled_metrics,
    outputs_of_members,
    own_loss,
)
from keras_snapshot.ensemble.snapshot_cascade import SnapshotCascade
from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.scoring import metrics, scores
from keras_snapshot.scoring.criteria import ByMetric, ByScore, sign_of
from keras_snapshot.scoring.fitting import fit_temperature
from keras_snapshot.scoring.predictions import MemberOutputs, held, predictions_of
from keras_snapshot.scoring.thresholds import fit_stages
from keras_snapshot.utils import arguments, input_specs


def select_members(
    ensemble: SnapshotEnsemble,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    metric: Any = None,
    mode: str = "auto",
    output: str | int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: Any = "auto",
) -> SnapshotEnsemble:
    """Return an ensemble of the members and weights that do best on validation data.

    Members are picked greedily and with replacement, and weighted by how often. By `metric` and on
    this data, the result is no worse than the best member, the plain mean, or `ensemble` itself.
    It shares its members with `ensemble`, which is left unchanged.

    Args:
        ensemble: If the output is calibrated, its temperature is fitted again for the new weights.
        x, y, sample_weight, batch_size, steps: Data unseen in training, as for `evaluate`.
        metric: For classes `"log_loss"` (the default), `"error"` or `"brier"`. For real values
            `"squared_error"` (the default) or `"absolute_error"`. `"loss"` is the compiled loss,
            and the default where that is no plain distance, as for quantiles. Or a Keras metric,
            its name, or a function of `y_true` and `y_pred`, which gets NumPy arrays.
        mode: `"min"` or `"max"`: which way a Keras metric or a function is better. `"auto"` tries
            it on outputs that equal the labels.
        output: The name or index of the output to judge by, if there are several.
        verbose: `"auto"` shows progress on a long pass, 1 always, and 0 never.

    Returns:
        A new ensemble of the members that were picked.

    Raises:
        ValueError: If `metric` does not suit the output, if the data has no labels, or they do not
            fit the output, or if the predictions to hold pass 8 GiB.

    Example:
        ```python
        ensemble = ks.select_members(ensemble, x_val, y_val)
        print(ensemble.member_weights)
        ```
    """
    sign = sign_of(mode)
    batches = batches_for(ensemble, x, y, sample_weight, batch_size, steps, verbose)
    rest = outputs_of_members(ensemble, batches, "select_members", output=output)
    first = next(rest)
    temperature = ensemble.core.temperature_of(first.output)
    criterion = _criterion(ensemble, first, rest, metric, sign, reads_again=temperature != 1)
    shares = criterion.shares(ensemble.member_weights)
    if temperature != 1:
        refitted = fit_temperature(predictions_of(criterion.batches), shares)
        # The choice was made without a temperature, so with one it need not be the best.
        current = np.array(ensemble.member_weights)
        options = [(shares, refitted), (current, temperature), (shares, 1.0)]
        shares, temperature = options[int(criterion.results(options).argmin())]
    indices = np.flatnonzero(shares).tolist()
    return ensemble.derive(
        indices=indices,
        member_weights=shares[indices].tolist(),
        temperatures={first.output.name: temperature},
    )


def _criterion(
    ensemble: SnapshotEnsemble,
    first: MemberOutputs,
    rest: Iterator[MemberOutputs],
    metric: Any,
    sign: int,
    reads_again: bool,
) -> ByScore | ByMetric:
    batches: Iterable[MemberOutputs] = itertools.chain([first], rest)
    name, output = metric.removeprefix("val_") if isinstance(metric, str) else None, first.output
    is_ours = metric is None or name in ("loss", *scores.NAMES)
    if is_ours and sign < 0:
        raise ValueError('Lower is better for this `metric`, so leave mode="max" out.')
    if is_ours and name in (None, "loss") and (loss := own_loss(ensemble, first, bool(name))):
        if (by_loss := ByMetric(batches, loss, None, 1)).is_finite(ensemble.member_weights):
            return by_loss
        metrics.give_up_loss(output.name, first.labels_fit and not name)
        batches = by_loss.batches
    if is_ours:
        return ByScore(held(batches) if reads_again else batches, scores.chosen(name, output))
    if name and (compiled := compiled_metrics(ensemble, output)):
        with contextlib.suppress(ValueError):  # They may take labels in another form.
            names = metrics.names_of(compiled, first)
            if (own := name.removeprefix(f"{output.name}_")) in names or (own := name) in names:
                return ByMetric(batches, compiled, own, sign)
    return ByMetric(batches, metrics.of_user(name or metric, "metric"), None, sign)


def calibrate(
    ensemble: SnapshotEnsemble,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    output: str | int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: Any = "auto",
) -> SnapshotEnsemble:
    """Return an ensemble with the temperature that has the least log loss on validation data.

    The logits of the members' mean probability are divided by the temperature, so no predicted
    class changes. The new ensemble shares its members with `ensemble`, which is left unchanged.

    Args:
        ensemble: An ensemble that gives class probabilities or logits. An earlier temperature of
            the same output is replaced.
        x, y, sample_weight, batch_size, steps: Data unseen in training, as for `evaluate`.
        output: The name or index of the output, if several have classes.
        verbose: `"auto"` shows progress on a long pass, 1 always, and 0 never.

    Returns:
        A new ensemble. Where no temperature fits, it has 1, and a warning says why.

    Raises:
        ValueError: If the output has no classes, or if the data has no labels, or they do not fit
            the output.

    Example:
        ```python
        ensemble = ks.calibrate(ensemble, x_val, y_val)
        print(ensemble.temperature)
        ```
    """
    batches = batches_for(ensemble, x, y, sample_weight, batch_size, steps, verbose)
    outputs = outputs_of_members(ensemble, batches, "calibrate", output=output, needs_classes=True)
    first = next(outputs)
    parts = predictions_of(itertools.chain([first], outputs))
    temperature = fit_temperature(parts, ensemble.member_weights)
    return ensemble.derive(temperatures={first.output.name: temperature})


_MAX_TOLERANCE = 0.1


def build_cascade(
    ensemble: SnapshotEnsemble,
    x: Any,
    y: Any = None,
    *,
    tolerance: float = 0.002,
    per_class: bool = True,
    sample_weight: Any = None,
    output: str | int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: Any = "auto",
) -> SnapshotCascade:
    """Return a model that runs the members in turn, and stops for each row once it is clear.

    It shares its members with `ensemble`, which is left unchanged.

    Args:
        ensemble: An ensemble that gives class probabilities or logits.
        x, y, sample_weight, batch_size, steps: Data unseen in training, as for `evaluate`. The
            labels may be left out.
        tolerance: The accuracy that may be lost on new data, as a fraction: 0.002 is 0.2 points.
            Without labels, the share of the answers that may differ from the ensemble's.
        per_class: Whether `tolerance` also bounds the recall that each class loses. `False` runs
            fewer members, and may lose a rare class altogether.
        output: The name or index of the output that decides, if several have classes.
        verbose: `"auto"` shows progress on a long pass, 1 always, and 0 never.

    Returns:
        A `SnapshotCascade`, with the ensemble's weights, views and temperature.

    Raises:
        ValueError: If no output has classes, an output is not of real values with a row for each
            sample, or `tolerance` is not above 0 and under 0.1.

    Example:
        ```python
        fast = ks.build_cascade(ensemble, x_val, y_val)
        print(fast.mean_members)
        ```
    """
    if not 0 < arguments.non_negative("tolerance", tolerance) < _MAX_TOLERANCE:
        raise ValueError(
            f"`tolerance` is a fraction above 0 and under {_MAX_TOLERANCE}: for 0.2 points, pass "
            f"0.002. Received: {tolerance}."
        )
    batches = batches_for(ensemble, x, y, sample_weight, batch_size, steps, verbose)
    batch = next(batches)
    outputs = outputs_of_members(
        ensemble,
        itertools.chain([batch], batches),
        "build_cascade",
        output=output,
        needs_labels=False,
        needs_classes=True,
    )
    first = next(outputs)
    shares_trunk = _check_rows(ensemble, batch.inputs)
    parts = predictions_of(itertools.chain([first], outputs))
    has_units = first.output.is_sigmoid and first.values.ndim > 2
    units = first.values.shape[-1] if has_units else 1
    stages = fit_stages(parts, ensemble.member_weights, tolerance, per_class, units)
    make = functools.partial(
        SnapshotCascade,
        **vars(stages),
        deciding_output=ensemble.core.signature_for(batch.inputs).outputs.index(first.output),
        shares_trunk=shares_trunk,
    )
    cascade: SnapshotCascade = ensemble.derive(make=make)
    return cascade


def _check_rows(ensemble: SnapshotEnsemble, inputs: Any) -> bool:
    """Refuse outputs that have no running mean. Return whether the trunk's rows can be taken."""
    runner, answers = ensemble.core.runner(), []
    for rows in ([0], [0, 0, 0]):
        few = input_specs.map_inputs(lambda one: keras.ops.convert_to_tensor(one[rows]), inputs)  # noqa: B023
        values = runner.trunk(few)
        tensors = [one for one in keras.tree.flatten(values) if one is not None]
        answers += [tuple(getattr(one, "shape", ()))[:1] == (len(rows),) for one in tensors]
    for result in keras.tree.flatten(runner.head(0, values)):
        if not keras.backend.is_float_dtype(result.dtype) or tuple(result.shape)[:1] != (3,):
            raise ValueError(
                "`build_cascade` needs every output to have real values, with a row for each "
                f"sample. One has the type {result.dtype} and the shape {tuple(result.shape)}."
            )
    return all(answers)
