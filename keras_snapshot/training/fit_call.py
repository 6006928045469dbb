"""How many batches a `fit` call will run, and after which of them a callback gets control."""

import dataclasses
from typing import Self

from keras_snapshot.ground.arguments import ceil_divide


@dataclasses.dataclass(frozen=True)
class FitCall:
    """The shape of one `fit` call.

    Keras runs batches in executions of `steps_per_execution`, and calls callbacks between them.
    An execution is short only where the data ends. So an epoch of endless data is rounded up to
    whole executions, and an epoch that meets the end of the data stops there.
    """

    first_epoch: int
    epochs: int
    first_batch: int  # The batches that the optimizer has seen before this call.
    steps_per_epoch: int | None
    data_batches: int | None  # `None` for data that is endless or of unknown length.
    steps_per_execution: int
    batches_per_update: int
    skipped: int = 0  # The executions of the first epoch that a resume passes over.

    @property
    def first_step(self) -> int:
        return self.step_after(0)

    @property
    def executions(self) -> int | None:
        """The executions of the whole call, or `None` if the data's length is unknown."""
        if not self.steps_per_epoch:
            return None
        epochs = max(self.epochs - self.first_epoch, 0)
        if not self.data_batches:
            return epochs * self._per_epoch - self.skipped
        passes, more_epochs = divmod(epochs, ceil_divide(self._per_pass, self._per_epoch))
        return passes * self._per_pass + more_epochs * self._per_epoch - self.skipped

    @property
    def last_step(self) -> int | None:
        """`optimizer.iterations` when the call completes, if that is known."""
        return None if self.executions is None else self.step_after(self.executions)

    def batches_in(self, executions: int) -> int:
        """The batches that the first `executions` executions run."""
        if not self.data_batches:
            return executions * self.steps_per_execution
        passes, more = divmod(executions + self.skipped, self._per_pass)
        return passes * self.data_batches + (more - self.skipped) * self.steps_per_execution

    def step_after(self, executions: int) -> int:
        """`optimizer.iterations` after so many executions, if no step is skipped."""
        return (self.first_batch + self.batches_in(executions)) // self.batches_per_update

    def executions_to(self, step: int) -> int:
        """The fewest executions after which `optimizer.iterations` is at least `step`."""
        return self._executions_to_batch(step * self.batches_per_update)

    def from_batch(self, batch: int, place: tuple[int, int] | None = None) -> Self | None:
        """What is left of this call once the optimizer has seen `batch` batches.

        That is `None` unless the epochs are of one known length, and an execution ends there.
        If steps were skipped, `place` gives the epoch and those of its executions that have run.
        """
        if not self.steps_per_epoch or self.data_batches not in (None, self.steps_per_epoch):
            return None
        done = self._executions_to_batch(batch)
        if place:
            done = (place[0] - self.first_epoch) * self._per_epoch + place[1] - self.skipped
        elif self.first_batch + self.batches_in(done) != batch:
            return None
        if not 0 <= done <= (self.executions or 0):
            return None
        epochs, skipped = divmod(done + self.skipped, self._per_epoch)
        return dataclasses.replace(
            self, first_epoch=self.first_epoch + epochs, first_batch=batch, skipped=skipped
        )

    def stops_at(self, step: int) -> bool:
        """Whether a callback gets control while `optimizer.iterations` is `step`."""
        return self.step_after(self.executions_to(step)) == step

    def nearest_stops(self, steps: list[int]) -> list[int] | None:
        """Distinct steps near `steps` at which a callback gets control, or `None` if too few."""
        limit = self.executions_to(steps[-1])
        stops, previous = [], self.first_step
        for later_ones, step in zip(range(len(steps) - 1, -1, -1), steps, strict=True):
            after = self.executions_to(step)
            nearest = min(after, after - 1, key=lambda n: abs(self.step_after(n) - step))
            executions = max(min(nearest, limit - later_ones), self.executions_to(previous + 1))
            if executions > limit:
                return None
            previous = self.step_after(executions)
            stops.append(previous)
        return stops

    def _executions_to_batch(self, batch: int) -> int:
        batches = max(batch - self.first_batch, 0)
        if not self.data_batches:
            return ceil_divide(batches, self.steps_per_execution)
        passes, more = divmod(batches + self.skipped * self.steps_per_execution, self.data_batches)
        return passes * self._per_pass + ceil_divide(more, self.steps_per_execution) - self.skipped

    @property
    def _per_epoch(self) -> int:
        return ceil_divide(self.steps_per_epoch or 0, self.steps_per_execution)

    @property
    def _per_pass(self) -> int:
        return ceil_divide(self.data_batches or 0, self.steps_per_execution)


def unknown_length(task: str) -> ValueError:
    """The error for a `task` that needs `FitCall.executions`."""
    return ValueError(
        f"SnapshotCheckpoint cannot {task}: the dataset's length is unknown. Pass steps_per_epoch "
        "to fit() with data that repeats, or call assert_cardinality on the dataset."
    )
