"""Making sure that `distill` does not hand over a student that training has ruined."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_snapshot.ground import signature, trials, weights
from keras_snapshot.ground.batches import Batch, rows_in
from keras_snapshot.models.stacking import isolated
from keras_snapshot.tuning.lesson import Lesson

_LEAST_ROWS = 8


@contextlib.contextmanager
def watching(lesson: Lesson, batch: Batch) -> Iterator[keras.callbacks.Callback]:
    """Yield a callback that stops `fit` once a weight is not finite, and puts the first ones back.

    Afterwards, warn if the student does far worse on `batch` than it did at first.
    """
    student = lesson.members[0]
    first_weights, judged = student.get_weights(), rows_in(batch.inputs) >= _LEAST_ROWS

    def check(epoch: int, _: Any) -> None:
        if broken := weights.inspect(student)[1]:
            student.set_weights(first_weights)
            raise ValueError(
                f"`distill` stopped in epoch {epoch + 1}: the weight '{broken}' is not finite. "
                "Check the inputs, labels and sample weights for NaN and infinity, or pass an "
                "`optimizer` with a lower rate. The student has its first weights again."
            )

    before, by_chance = _losses(lesson, batch, shifts=(0, 1)) if judged else (0, 0)
    yield keras.callbacks.LambdaCallback(on_epoch_end=check)
    if by_chance > 2 * before > 0 and (after := _losses(lesson, batch, (0,))[0]) > by_chance / 2:
        warnings.warn(
            f"`distill` has made the student worse: its loss on the first batch went from "
            f"{before:.3g} to {after:.3g}. Pass an `optimizer` with a lower rate.",
            stacklevel=4,
        )


def _losses(lesson: Lesson, batch: Batch, shifts: tuple[int, ...]) -> list[float]:
    """The loss in inference, with the student's answers moved down by so many rows."""
    x, y, sample_weight = signature.map_inputs(ops.convert_to_tensor, tuple(batch))
    with isolated([lesson], {}, lesson.metrics_variables):
        answers = lesson(x, training=False)
        shifted = (
            signature.map_inputs(functools.partial(ops.roll, shift=n, axis=0), answers)
            for n in shifts
        )
        losses = [lesson.compute_loss(x, y, one, sample_weight, False) for one in shifted]
    return list(map(float, trials.arrays(losses)))
