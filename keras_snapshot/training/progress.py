"""Following a run towards its next snapshot, while seldom reading the optimizer."""

import collections
from collections.abc import Iterable

from keras_snapshot.training.fit_call import FitCall


class Progress:
    """The cycles still to be saved, and how far off the next one is at the least.

    Reading the optimizer's count waits for the device, and on JAX copies every variable's handle.
    So executions are counted here, and the true count is read only once a cycle's end may be near.

    Attributes:
        executions: The executions that this `fit` call has begun.
        slack: The batches that can surely still run before the next snapshot is due.
    """

    def __init__(self, fit: FitCall, pending: Iterable[tuple[int, int]]) -> None:
        self.fit = fit
        self.pending = collections.deque(pending)  # Pairs of a cycle and its last step.
        self.executions = 0
        self.slack: float = 0

    def count_execution(self) -> None:
        self.executions += 1
        self.slack -= self.fit.steps_per_execution

    def take_due(self, batches_seen: int, about_to_run: bool) -> int | None:
        """The cycle to save now, if any. `about_to_run` says that an execution comes next."""
        fit, due = self.fit, None
        coming = fit.batches_in(self.executions + 1) - fit.batches_in(self.executions)
        step = batches_seen // fit.batches_per_update
        next_step = (batches_seen + coming * about_to_run) // fit.batches_per_update
        # After skipped steps an execution may run over the end, and then this is the last chance.
        if self.pending and (step >= self.pending[0][1] or next_step > self.pending[0][1]):
            due = self.pending.popleft()[0]
        end = self.pending[0][1] * fit.batches_per_update if self.pending else float("inf")
        # After the first execution look again, since a model that `fit` builds exists only then.
        self.slack = end - batches_seen if self.executions else 0
        return due
