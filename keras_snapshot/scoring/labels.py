"""Labels and sample weights, in the forms that people have them, lined up with an output."""

import contextlib
import math
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import origins
from keras_snapshot.scoring import loss_probes
from keras_snapshot.scoring.loss_probes import Loss
from keras_snapshot.scoring.signature import Output
from keras_snapshot.utils.batches import Array
from keras_snapshot.utils.input_specs import name_of_path

Shape = tuple[int, ...]

_USUALLY_IGNORED = (-1.0, -100.0, 0.0, 255.0, math.nan)


def of_output(what: str, nest: Any, names: list[str], index: int) -> Any:
    """The array in `nest` that goes with one of the outputs: the only one, by name, or by place."""
    if not keras.tree.is_nested(nest):
        return nest
    entries = keras.tree.flatten_with_path(nest)
    by_name = {name_of_path(path): leaf for path, leaf in entries}
    if names[index] in by_name:
        return by_name[names[index]]
    if len(entries) == len(names) and (len(names) == 1 or not isinstance(nest, dict)):
        return entries[index][1]
    raise ValueError(
        f"The {what} have no entry for the output '{names[index]}': theirs are {list(by_name)}. "
        f"Give one for each of {names}, or a dict by name."
    )


def weights_of(weights: Array | None, places: Shape) -> Array:
    """A weight for each of the `places` at which an output makes a prediction."""
    if weights is None:
        return np.ones(places)
    given = weights.shape
    if _squeezed(given) == _squeezed(places):
        weights = weights.reshape(places)
    while weights.ndim > len(places) and weights.shape[-1] == 1:
        weights = weights[..., 0]
    try:
        weights = np.broadcast_to(weights.T.astype(np.float64), places[::-1]).T
    except ValueError:
        raise ValueError(
            f"Sample weights must be numbers of shape (samples,) or {_shown(places)}. Received "
            f"the shape {_shown(given)}."
        ) from None
    if (wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise ValueError(
            f"Sample weights must be finite, and zero or more. Received: {weights[wrong][0]}."
        )
    return weights


class IgnoredLabels:
    """Finds the labels that an output's loss leaves out. `losses` are from `Signature.losses`."""

    def __init__(self, losses: list[Loss], output: Output) -> None:
        # Keras's own say what they ignore, and on some backends pass over any label out of range.
        self._losses = [loss for loss in losses if not origins.is_stock(loss)]
        self._axis = output.axis if output.has_classes and not output.is_sigmoid else None
        self._is_blank: dict[float, bool] = {}
        self._lowest, self._highest = math.inf, -math.inf
        for loss in (one for one in losses if isinstance(one, keras.Loss)):
            with contextlib.suppress(Exception):  # A user's `get_config` can fail in any way.
                self._is_blank[float(loss.get_config()["ignore_class"])] = True

    def among(self, labels: Array | None, shape: loss_probes.Shape) -> tuple[float, ...]:
        """Those found so far, of the usual ones and the extremes of the labels seen."""
        tried = list(_USUALLY_IGNORED)
        if self._losses and labels is not None and (finite := labels[np.isfinite(labels)]).size:
            self._lowest = min(self._lowest, float(finite.min()))
            self._highest = max(self._highest, float(finite.max()))
            tried += [self._lowest, self._highest]
        for label in (one for one in tried if one not in self._is_blank):
            found = (loss_probes.ignores(loss, shape, self._axis, label) for loss in self._losses)
            self._is_blank[label] = any(found)
        return tuple(label for label, is_blank in self._is_blank.items() if is_blank)


def _are_ignored(labels: Array, ignored: tuple[float, ...]) -> Array:
    return np.isin(labels.astype(np.float32), np.array(ignored, np.float32)) | (
        np.isnan(labels) & np.isnan(ignored).any()
    )


def targets(
    labels: Array, weights: Array, output: Output, shape: Shape, ignored: tuple[float, ...]
) -> tuple[Array, Array]:
    """What a perfect model would predict, and `weights` less the places that have no label.

    Args:
        labels: Class numbers, a column of them, one-hot or soft rows, or real values.
        weights: From `weights_of`. Where one is 0, the label may be anything.
        output: The output that the labels are for.
        shape: Its shape.
        ignored: The class numbers, or the values, that stand for no label.

    Returns:
        Targets of shape `(*weights.shape, classes)`, with one "class" for real values.
    """
    labels = labels.astype(np.float64)
    if output.has_classes and not output.is_sigmoid:
        if labels.shape == shape:
            return _from_rows(np.moveaxis(labels, output.axis, -1), weights, output)
        if _squeezed(labels.shape) == _squeezed(weights.shape):
            numbers = labels.reshape(weights.shape)
            weights = weights * ~_are_ignored(numbers, ignored)
            return _from_numbers(numbers, weights, output, shape[output.axis]), weights
    elif have_shape(labels, shape):
        weights = weights * ~_are_ignored(labels.reshape(shape), ignored)
        return _from_values(labels.reshape(shape), weights, output), weights
    elif output.is_sigmoid and _squeezed(labels.shape) == (*_squeezed(shape), 2):
        return _from_rows(labels.reshape(*shape, 2), weights, output)
    raise ValueError(
        f"Labels of shape {_shown(labels.shape)} do not fit the output '{output.name}', which has "
        f"the shape {_shown(shape)} and the kind '{output.kind or 'values'}'. Give labels of that "
        "shape, or class numbers for a softmax. If the kind is wrong, as it can be for logits, "
        "pass `output_kinds` when you make the ensemble."
    )


def have_shape(labels: Array, shape: Shape) -> bool:
    """With or without axes of 1."""
    return _squeezed(labels.shape) == _squeezed(shape)


def _from_numbers(numbers: Array, weights: Array, output: Output, classes: int) -> Array:
    numbers = np.where(weights > 0, numbers, 0)
    valid = (numbers >= 0) & (numbers < classes) & (numbers == np.round(numbers))
    _require(valid, numbers, output, f"whole numbers from 0 to {classes - 1}")
    return np.asarray(numbers[..., None] == np.arange(classes), np.float64)


def _from_rows(rows: Array, weights: Array, output: Output) -> tuple[Array, Array]:
    weights = weights * rows.any(axis=-1)  # `one_hot` gives zeros for a label that is left out.
    rows = np.where(weights[..., None] > 0, rows, np.arange(rows.shape[-1]) == 0)
    _require(rows >= 0, rows, output, "zero or more")
    sums = rows.sum(axis=-1)
    _require(abs(sums - 1) < 0.02, sums, output, "rows whose sum is 1")
    return rows, weights


def _from_values(values: Array, weights: Array, output: Output) -> Array:
    values = np.where(weights > 0, values, 0)
    if not output.is_sigmoid:
        _require(np.isfinite(values), values, output, "finite")
        return values[..., None]
    _require((values >= 0) & (values <= 1), values, output, "from 0 to 1")
    return np.stack([1 - values, values], axis=-1)


def _require(valid: Array, values: Array, output: Output, expected: str) -> None:
    if not valid.all():
        raise ValueError(
            f"The labels of the output '{output.name}' must be {expected}. Received: "
            f"{values[~valid][0]:g}. To leave a label out, give it a sample weight of 0."
        )


def _squeezed(shape: Shape) -> Shape:
    return (*shape[:1], *(side for side in shape[1:] if side != 1))


def _shown(shape: Shape) -> str:
    return str(("samples", *shape[1:])).replace("'", "")
