"""The members' outputs as plain arrays: members are the first axis, and classes the last."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_snapshot.scoring import labels
from keras_snapshot.scoring.signature import Output
from keras_snapshot.utils.batches import Array

MAX_HELD_BYTES = 8 * 2**30

_CHUNK_VALUES = 2**18  # Few enough to stay in the processor's cache.


_LEAST = 1e-300
# What a probability of exactly 0 or 1 may have been rounded from: its distance from that end.
ROUNDED_AWAY = {
    "float16": (2.0**-25, 2.0**-12),
    "bfloat16": (1e-37, 2.0**-9),
    "float32": (1e-37, 2.0**-25),
    "float64": (_LEAST, 2.0**-54),
}


@dataclasses.dataclass(frozen=True)
class Predictions:
    """Some samples' predictions, in double precision.

    A sample has a prediction at each of its places: one for a plain classifier, and else one for
    each pixel, token, sigmoid or real value.

    Attributes:
        output: The output that they come from.
        values: `(members, samples, places, classes)`. Probabilities, with two classes for a
            sigmoid; or real values, with one "class".
        targets: `(samples, places, classes)`, or `None` without labels.
        weights: `(samples, places)`. They are 0 where a place is masked or has no label.
    """

    output: Output
    values: Array
    targets: Any
    weights: Array


@dataclasses.dataclass(frozen=True)
class MemberOutputs:
    """One output of every member for one batch, as the models and the data gave it.

    Attributes:
        values: `(members, samples, ...)`.
        mask: Keras's mask of the output, if it has one.
        ignored: The labels that the output's loss leaves out.
    """

    output: Output
    values: Array
    labels: Array | None = None
    weights: Array | None = None
    mask: Array | None = None
    ignored: tuple[float, ...] = ()

    @property
    def labels_fit(self) -> bool:
        """Whether the labels can be those of the usual scores. A loss may take them otherwise."""
        given, shape = self.labels, self.values.shape[1:]
        return self.output.has_classes or given is None or labels.have_shape(given, shape)

    def to_mix(self) -> Array:
        """What a mean is taken of: probabilities as `probabilities_of` has them, or the values."""
        if self.output.has_classes:
            return probabilities_of(self.values, self.output)
        return self.values.astype(np.float64, order="C")

    @functools.cached_property
    def targets(self) -> tuple[Array, Array]:
        """What a perfect model would give, as one member of `to_mix`, and each place's weight."""
        newest = dataclasses.replace(self, values=self.values[-1:])
        parts = [(part.targets, part.weights) for part in newest.predictions()]
        targets, weights = map(np.concatenate, zip(*parts, strict=True))
        shape = newest.to_mix().shape[1:]
        return targets.reshape(shape), weights.reshape(
            shape[:-1] if self.output.has_classes else shape
        )

    def ideal(self) -> Array:
        """The `targets`, with probabilities that have finite logits."""
        return self.targets[0].clip(1e-9 if self.output.has_classes else -np.inf)

    def predictions(self) -> Iterator[Predictions]:
        """The batch in parts, so that the work on it takes little more memory than it does."""
        count = self.values.shape[1]
        for name, array in (("labels", self.labels), ("sample weights", self.weights)):
            if array is not None and array.shape[:1] != (count,):
                raise ValueError(
                    f"A batch has {count} samples, but {name} of shape {array.shape}. Give one "
                    "for each sample, and batch a dataset before you pass it."
                )
        size = max(1, _CHUNK_VALUES * count // max(1, self.values.size))
        for start in range(0, count, size):
            yield self._part(slice(start, start + size))

    def _part(self, rows: slice) -> Predictions:
        output, given = self.output, self.values[:, rows]
        if output.has_classes:
            values = probabilities_of(given, output)
        else:
            values = given.astype(np.float64, order="C")[..., None]
        members, *places, classes = values.shape
        weights, mask = (
            labels.weights_of(None if array is None else array[rows], tuple(places))
            for array in (self.weights, self.mask)
        )
        weights, targets = weights * mask, None
        if self.labels is not None:
            targets, weights = labels.targets(
                self.labels[rows], weights, output, given.shape[1:], self.ignored
            )
            targets = targets.reshape(places[0], -1, classes)
        _check_and_fill(values, weights, output)
        values = values.reshape(members, places[0], -1, classes)
        return Predictions(output, values, targets, weights.reshape(places[0], -1))


def predictions_of(batches: Iterable[MemberOutputs]) -> Iterator[Predictions]:
    """The predictions of a whole pass, part by part."""
    counts, may_be_logits = False, True
    for batch in batches:
        for part in batch.predictions():
            counts = counts or bool(part.weights.any())
            may_be_logits = may_be_logits and _may_be_logits(part)
            yield part
    if counts and may_be_logits:
        raise ValueError(
            f"Every label of the output '{part.output.name}' is 0 or 1, and neither an activation "
            "nor a loss says whether it gives logits or real values. Call `compile` on the "
            "ensemble with its loss, or pass `output_kinds` when you make it."
        )
    if not counts:
        raise ValueError("No sample counts: each has a weight of 0, is masked, or has no label.")


def held[Part](parts: Iterable[Part]) -> list[Part]:
    """Keep `parts`, which are dataclasses of arrays, unless they pass `MAX_HELD_BYTES`."""
    kept, size = [], 0
    for part in parts:
        size += sum(getattr(field, "nbytes", 0) for field in vars(part).values())
        check_held(size)
        kept.append(part)
    return kept


def check_held(size: int) -> None:
    if size > MAX_HELD_BYTES:
        raise ValueError(
            f"This data would take over {MAX_HELD_BYTES / 2**30:g} GiB of predictions in memory. "
            "Pass fewer samples, or limit the batches with `steps`."
        )


def _may_be_logits(part: Predictions) -> bool:
    is_unknown = part.output.kind is None and part.targets is not None
    return is_unknown and bool(np.isin(part.targets, (0, 1)).all())


def _check_and_fill(values: Array, weights: Array, output: Output) -> None:
    """Refuse values that cannot be scored, or where they do not count, replace them."""
    sums = values.sum(axis=-1)
    valid = abs(sums - 1) < 0.05 if output.has_classes else np.isfinite(sums)
    if valid.all():
        return
    if (wrong := ~valid & (weights > 0)).any():
        found = f"The output '{output.name}' of member {np.argwhere(wrong)[0, 0]}"
        if not np.isfinite(sums[wrong][0]):
            raise ValueError(f"{found} is not finite. Check the inputs for NaN and infinity.")
        raise ValueError(
            f"{found} has the kind '{output.kind}', but does not hold class probabilities. If it "
            f'holds logits, make the ensemble with output_kinds="{output.kind}_logits".'
        )
    values[~valid] = 1 / values.shape[-1]


def probabilities_of(values: Array, output: Output) -> Array:
    """The probabilities, none of them 0, in the members' `values` of an output that has classes.

    Each sigmoid becomes two classes: no and yes.
    """
    near_zero, near_one = ROUNDED_AWAY[values.dtype.name]
    if not output.is_sigmoid:
        values = np.moveaxis(values, output.axis + (output.axis >= 0), -1)
    wide = values.astype(np.float64, order="C")
    if output.is_logits:
        logits = np.stack([-wide.clip(0), wide.clip(max=0)], -1) if output.is_sigmoid else wide
        return softmax(logits)
    if output.is_sigmoid:
        return np.stack([np.maximum(1 - wide, near_one), np.maximum(wide, near_zero)], axis=-1)
    return np.maximum(wide, near_zero, out=wide)


def as_output(values: Array, output: Output, as_logits: bool | None = None) -> Array:
    """One model's values of `to_mix`, in the form of its output. `as_logits` overrules its kind."""
    if output.has_classes:
        as_logits = output.is_logits if as_logits is None else as_logits
        values = np.log(values) if as_logits else values
        if not output.is_sigmoid:
            values = np.moveaxis(values, -1, output.axis)
        else:
            values = values[..., 1] - values[..., 0] if as_logits else values[..., 1]
    return np.asarray(values, keras.config.floatx())


def softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):  # Whoever reads the result reports what is not finite.
        powers: Array = np.exp(logits - logits.max(axis=-1, keepdims=True))
    powers /= powers.sum(axis=-1, keepdims=True)
    return np.maximum(powers, _LEAST, out=powers)


def pooled(values: Array, shares: Sequence[float] | Array, temperature: float = 1.0) -> Array:
    """What an ensemble makes of its members' probabilities, or of their real values."""
    return tempered(np.einsum("m,m...->...", shares, values), temperature)


def tempered(mean: Array, temperature: float) -> Array:
    return mean if temperature == 1 else softmax(np.log(mean) / temperature)
