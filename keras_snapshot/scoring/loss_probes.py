"""What a loss takes, found by calling it on made-up labels and outputs."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_snapshot.utils import trials

Loss = Callable[[Any, Any], Any]
Shape = tuple[int | None, ...]

ROWS = 6
_ANY_SIDE = 5
_SMALL_SIDE, _FEW_VALUES = 16, 2**16
_FEW_UNITS = 1024  # Among more, rounding hides what one of them does.
_MARGINS = (-3.0, -1.5, -0.5, 0.0, 0.25, 0.5)
_SCALES = (1, 1 / 16, 16)  # A loss may apply a temperature to its logits.


def kind_of(loss: Loss, shape: Shape) -> tuple[str | None, int]:
    """The kind of output that `loss` is for, and its class axis. `None` if that is unclear."""

    def find(probe: _Probe) -> tuple[str, int] | None:
        for kind, suits in (
            ("softmax_logits", probe.takes_softmax_logits),
            ("sigmoid_logits", probe.takes_sigmoid_logits),
            ("sigmoid", probe.takes_sigmoid),
            ("softmax", probe.takes_softmax),
        ):
            for axis in probe.class_axes if "softmax" in kind else [-1]:
                if suits(axis):
                    return kind, axis
        is_unclear = not probe.has_answered or (probe.favours_a_class and not probe.is_distance())
        return None if is_unclear else ("values", -1)

    return trials.run_isolated(
        lambda: next(filter(None, map(find, _probes(loss, shape))), (None, -1))
    )


def is_distance(loss: Loss, shape: Shape) -> bool:
    """Whether `loss` takes its output for a real number, as squared error does."""
    return trials.run_isolated(
        lambda: any(one.is_distance() and not one.takes_sigmoid() for one in _probes(loss, shape))
    )


def is_symmetric(loss: Loss, shape: Shape) -> bool:
    """Whether `loss` wants each unit to equal its label, and charges alike on either side."""
    return trials.run_isolated(lambda: any(one.is_symmetric() for one in _probes(loss, shape)))


def ignores(loss: Loss, shape: Shape, class_axis: int | None, label: float) -> bool:
    """Whether `loss` takes `label` for a blank, and ignores the prediction that goes with it."""
    return trials.run_isolated(
        lambda: any(one.ignores(label, class_axis) for one in _probes(loss, shape))
    )


def _probes(loss: Loss, shape: Shape) -> Iterator["_Probe"]:
    """For a large output a small one first. The loss may refuse that, if it knows the size."""
    full = (ROWS, *(side or _ANY_SIDE for side in shape[1:]))
    if math.prod(full) > _FEW_VALUES:
        yield (small := _Probe(loss, tuple(min(side, _SMALL_SIDE) for side in full)))
        if small.has_answered:
            return
    yield _Probe(loss, full)


class _Probe:
    """Calls a loss on outputs of one shape. A call that fails gives NaN, which passes no test."""

    def __init__(self, loss: Loss, shape: tuple[int, ...]) -> None:
        self._loss, self._shape = loss, shape
        self._is_yes = sum(np.indices(shape, sparse=True)) % 2 == 1
        others = [axis for axis in range(1, len(shape) - 1) if shape[axis] > 1]
        self.class_axes = [-1] * (len(shape) > 1 and shape[-1] > 1) + others
        self.has_answered = self.favours_a_class = False

    def __call__(self, labels: Any, outputs: Any) -> float:
        try:
            with keras.StatelessScope():
                tensors = (
                    keras.ops.convert_to_tensor(np.asarray(one, "float32"))
                    for one in (labels, outputs)
                )
                (result,) = trials.arrays(self._loss(*tensors))
        except Exception:
            return math.nan
        self.has_answered = True
        return float(result.astype(float).mean())

    def takes_softmax_logits(self, axis: int) -> bool:
        """It falls as the true class pulls ahead, and only differences between classes count."""
        is_true, forms, offsets = self._classes(axis)

        def suits(labels: Any, scale: float) -> bool:
            def at(margin: float, shift: Any = 0) -> float:
                # The others fall behind, since a z-loss would charge for a true class that soars.
                return self(labels, max(scale, 1) * shift - scale * margin * ~is_true)

            if not _falls(at):
                return False
            self.favours_a_class = True
            return not _feels(at, (-3, 3, 6 * offsets), share=0.15) and _levels_off(at)

        return any(suits(labels, scale) for scale in _SCALES for labels in forms)

    def takes_sigmoid_logits(self, _: int = -1) -> bool:
        """It falls as either answer moves its own way, and unlike a ranking knows where 0 is.

        That holds for the first and the last unit alone too, unlike for a mean and its variance.
        """
        labels, units = self._is_yes, np.arange(self._shape[-1])

        def suits(scale: float) -> bool:
            def at(moved: Any, margin: float, shift: float = 0) -> float:
                margins = np.where(moved, margin, 1) * np.where(labels, scale, -scale)
                return self(labels, margins + max(scale, 1) * shift)

            def is_logit(unit: int) -> bool:
                own = functools.partial(at, units == unit)
                return own(-3) == own(3) or (_falls(own) and _levels_off(own))

            return (
                _falls(functools.partial(at, ~labels))
                and _falls(functools.partial(at, labels))
                and _feels(functools.partial(at, True), (-3, 3), share=0.08)
                and _levels_off(functools.partial(at, True))
                and (not 1 < len(units) <= _FEW_UNITS or all(map(is_logit, {0, int(units[-1])})))
            )

        return any(map(suits, _SCALES))

    def takes_sigmoid(self, _: int = -1) -> bool:
        """It grows without bound as either answer's probability goes to 0."""
        labels = self._is_yes
        return _diverges(lambda p: self(labels, np.where(labels, p, 0.5))) and _diverges(
            lambda p: self(labels, np.where(labels, 0.5, 1 - p))
        )

    def takes_softmax(self, axis: int) -> bool:
        """It grows without bound as the true class goes to 0, and is no worse for a larger sum."""
        is_true, forms, offsets = self._classes(axis)
        share = 0.1 / self._shape[axis]

        def suits(labels: Any) -> bool:
            if not _diverges(lambda p: self(labels, np.where(is_true, p, 0.5))):
                return False
            if not 2 * self(labels, np.where(is_true, 0.5, 1e-5)) < self(
                labels, ~is_true / 2 + 1e-5
            ):
                return False
            rows = np.where(is_true, 0.1, share)
            plain, scaled, larger = (self(labels, rows * by) for by in (1, 2 + offsets, 8))
            is_normalized = abs(larger - plain) < 1e-3 * plain
            if is_normalized:  # Then only over the right axis.
                return abs(scaled - plain) < 1e-3 * plain
            high, low = (self(labels, np.where(is_true, 0.5, other)) for other in (0.9, 0.01))
            return high < low * 1.001

        return any(map(suits, forms))

    def is_distance(self) -> bool:
        """It is least where the output equals the label, whatever that is, and has no ceiling."""
        for size in (0.3, 2.5):
            labels = size * (1 + 0.1 * self._is_yes)
            least, *others = (self(labels, labels * by) for by in (1, 0.8, 1.25, 4, 400))
            if not all(least < other for other in others):
                return False
        return others[-1] - least > 2 * (others[-2] - least)

    def is_symmetric(self) -> bool:
        labels, units = 0.5 + 0.125 * self._is_yes, np.arange(self._shape[-1])

        def suits(unit: int) -> bool:
            under, at, over = (
                self(labels, labels + by * (units == unit)) for by in (-0.25, 0, 0.25)
            )
            return abs(over - under) < 1e-3 * (over - at)

        return all(map(suits, {0, int(units[-1])}))

    def ignores(self, blank: float, class_axis: int | None) -> bool:
        """Whether a change of the output counts for nothing just where the label is `blank`."""
        outputs = np.full(self._shape, 0.3)
        places = np.indices(self._shape, sparse=True)
        if class_axis is None:
            labels, change = np.ones(self._shape), np.array(0.3)
        else:
            labels = np.ones(np.delete(self._shape, class_axis).tolist())
            change = 0.1 + 0.2 / (1 + places[class_axis])
        last = 2 if class_axis is None else 2 % self._shape[class_axis]
        labels[: ROWS // 2], labels[-2], labels[-1] = blank, 0, last
        half = places[0] // (ROWS // 2)
        plain, at_blanks, at_others = (
            self(labels, outputs + change * (half == changed)) for changed in (-1, 0, 1)
        )
        return plain == at_blanks and abs(at_others - plain) > 0

    def _classes(self, axis: int) -> tuple[Any, list[Any], Any]:
        """Where the true class is; the labels in each usual form; and a number for each place."""
        places = np.delete(self._shape, axis).tolist()
        generator = np.random.default_rng(0)
        numbers = generator.permutation(math.prod(places)).reshape(places) % self._shape[axis]
        column = np.expand_dims(numbers, axis)
        is_true = column == np.indices(self._shape, sparse=True)[axis]
        return is_true, [is_true, numbers, column], generator.uniform(-1, 1, column.shape)


def _falls(loss_at: Callable[[float], float]) -> bool:
    # From the top, where most other losses fail at once.
    pairs = itertools.pairwise(map(loss_at, reversed(_MARGINS)))
    return all(later < earlier for later, earlier in pairs)


def _levels_off(loss_at: Callable[[float], float]) -> bool:
    """It neither climbs back as a distance does, nor stops as a hinge does, nor falls for ever."""
    start, wrong = loss_at(0), loss_at(-8192)
    ladder = [loss_at(2.0**power) - start for power in range(-5, 14)]
    # Put so that NaN passes, which a plain log(sigmoid(z)) gives that far out.
    fall = -min((one for one in ladder if not math.isnan(one)), default=0)
    climbs, sinks = ladder[-1] > 0.75 * (wrong - start), ladder[-2] - ladder[-1] > 0.01 * fall
    stops = any(a - b > 0.05 * fall and b == ladder[-1] for a, b in itertools.pairwise(ladder))
    forgives = wrong - start < (loss_at(-3) - start) / 2  # As a concordance does.
    ignores_size = -ladder[0] > 0.99 * fall  # As a cosine does.
    return not (climbs or sinks or stops or forgives or ignores_size)


def _feels(loss_at: Callable[..., float], shifts: tuple[Any, ...], share: float) -> bool:
    levels = {margin: loss_at(margin) for margin in (0.5, 12)}
    span = loss_at(-3) - levels[0.5]
    return not all(
        abs(loss_at(margin, shift) - level) < share * span
        for margin, level in levels.items()
        for shift in shifts
    )


def _diverges(loss_at: Callable[[float], float]) -> bool:
    mild, bad, worse = map(loss_at, (1e-1, 1e-3, 1e-5))
    return worse - bad > (bad - mild) / 2 > 1e-3 * abs(mild)
