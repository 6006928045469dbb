"""Where a run of `EnsembleCheckpoint` stands, and when it samples, closes windows or restarts."""

import dataclasses
import math

from keras_snapshot.scoring.search import Score

_FEW_EPOCHS = 8  # With fewer, windows also close within an epoch.
_WINDOW_SHARE = 0.1  # Of its round so far.
_SAMPLES_PER_EPOCH, _SAMPLES_PER_WINDOW = 8, 16
_LEAST_STRIDE, _LEAST_SAMPLES = 8, 32
_ASSUMED_EPOCH = 32


@dataclasses.dataclass
class Progress:
    """Plain data, which each backup holds. An execution is a call of the training function."""

    run_id: str
    directory: str
    rates: list[float]  # The float rates that each round begins with.
    round: int
    first_epoch: int = 0  # Of the budget.
    epoch: int = 0  # The one under way.
    executions: int = 0  # Those of `epoch` that have run.
    steps_before: int = 0  # Those of earlier rounds, which the optimizer no longer counts.
    round_epochs: int = 0
    round_executions: int = 0
    window_start: int = 0  # In executions of the round.
    best_score: Score | None = None  # Of the round's windows.
    best_epochs: int = 0  # How many epochs of the round that took.
    is_round_over: bool = False

    def end_epoch(self) -> None:
        self.epoch, self.executions, self.round_epochs = self.epoch + 1, 0, self.round_epochs + 1

    def note_score(self, score: Score) -> None:
        if score < tuple(self.best_score or (math.inf, math.inf)):
            self.best_score, self.best_epochs = score, self.round_epochs

    @property
    def has_stopped_gaining(self) -> bool:
        """Whether the last third of the round, and at least two epochs, brought nothing better."""
        return self.round_epochs - self.best_epochs >= max(2, round(self.round_epochs / 3))

    def begin_round(self) -> None:
        self.round += 1
        self.round_epochs = self.round_executions = self.window_start = self.best_epochs = 0
        self.best_score, self.is_round_over = None, False


@dataclasses.dataclass
class Windows:
    """The lengths of windows, which grow with the run, since nothing says when it will stop.

    Attributes:
        per_epoch: The executions of an epoch, once they are known.
        are_whole_epochs: Whether windows close at the ends of epochs alone.
    """

    epochs: int
    per_epoch: int | None
    are_whole_epochs: bool

    def stride(self, start: int) -> int:
        """The executions between two samples of the window that began at `start`."""
        per_epoch = self.per_epoch or _ASSUMED_EPOCH
        shortest = min(per_epoch, self._limit(start))
        # A sample costs a share of a step, so only a very short run can have them close together.
        least = min(_LEAST_STRIDE, per_epoch * self.epochs / _LEAST_SAMPLES)
        by_window = _WINDOW_SHARE * start / _SAMPLES_PER_WINDOW
        return max(round(max(shortest / _SAMPLES_PER_EPOCH, by_window, least)), 1)

    def closes_within_epoch(self, start: int, now: int) -> bool:
        return now - start >= self._limit(start)

    def closes_with_epoch(self, start: int, now: int) -> bool:
        limit = self._limit(start)
        return now > start and now - start >= (
            limit / 2 if limit < math.inf else _WINDOW_SHARE * start
        )

    def _limit(self, start: int) -> float:
        if self.are_whole_epochs or self.epochs >= _FEW_EPOCHS:
            return math.inf
        if self.per_epoch is None:
            return max(_ASSUMED_EPOCH, start / 4)
        return max(self.per_epoch * self.epochs / _FEW_EPOCHS, 2)
