"""Learning rates that restart, and putting an optimizer on one for the length of a `fit`."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_snapshot.compat import backend, trainer_utils
from keras_snapshot.compat.private import patched
from keras_snapshot.compat.running_fit import current_fit
from keras_snapshot.utils import arguments, optimizers
from keras_snapshot.utils.arguments import MAX_SNAPSHOTS

DECAY_SHARE = 0.4

_BLOCK = 4096
_FLOAT32_ERROR = 2.0**-20


class CyclicSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A learning rate that falls within each cycle and jumps back at the next.

    This is equation 1 of Huang et al. (2017), with steps counted from 0:
    `rate(step) = f(step mod L)`, where `L = ceil(total_steps / num_cycles)`. The last cycle is
    cut short if `L` does not divide `total_steps`. Past the end, the rate keeps its last value.

    A subclass supplies `f` through `anneal`.

    Args:
        initial_learning_rate: The peak rate, or a list with a peak for each cycle.
        total_steps: The steps of all cycles together. Keras calls a schedule with the count of
            batches, so under gradient accumulation these are batches too.
        num_cycles: The number of cycles.
        cycle_lengths: The steps of each cycle, in place of `total_steps` and `num_cycles`.
        min_learning_rate: The floor that the rate falls towards.
        warmup_steps: The steps at the start of the first cycle in which the rate rises in a line
            from the floor to the peak, or a list with a number for each cycle.
        start_step: The step at which the first cycle begins, for an optimizer that has trained.

    Attributes:
        cycle_ends: For each cycle, the count of steps once its last one has been taken.

    Raises:
        ValueError: If the steps cannot hold the cycles, or a rate or a warm-up is out of range.
        TypeError: If the class does not define `anneal`.

    Example:
        ```python
        @keras.saving.register_keras_serializable()
        class LinearCycles(ks.CyclicSchedule):
            def anneal(self, position, length):
                return 1 - position / length
        ```
    """

    def __init__(
        self,
        initial_learning_rate: float | Sequence[float],
        total_steps: int | None = None,
        num_cycles: int | None = None,
        *,
        cycle_lengths: Sequence[int] | None = None,
        min_learning_rate: float = 0.0,
        warmup_steps: int | Sequence[int] = 0,
        start_step: int = 0,
    ) -> None:
        if type(self).anneal is CyclicSchedule.anneal:
            raise TypeError(f"{type(self).__name__} must define `anneal`. Or use CosineCycles.")
        lengths, self._periods = _lengths_and_periods(total_steps, num_cycles, cycle_lengths)
        self.total_steps, self.num_cycles = sum(lengths), len(lengths)
        self.cycle_lengths = None if cycle_lengths is None else lengths
        self.start_step = arguments.whole_number("start_step", start_step, minimum=0)
        self._starts = list(itertools.accumulate(lengths[:-1], initial=self.start_step))
        self.cycle_ends = (*self._starts[1:], self.start_step + self.total_steps)
        arguments.whole_number("start_step + total_steps", self.cycle_ends[-1])

        self.min_learning_rate = arguments.non_negative("min_learning_rate", min_learning_rate)
        self.initial_learning_rate = self._one_or_each(
            "initial_learning_rate", initial_learning_rate, arguments.non_negative
        )
        peak = self.initial_learning_rate
        self._peaks = peak if isinstance(peak, list) else [peak] * len(lengths)
        if min(self._peaks) <= self.min_learning_rate:
            raise ValueError(
                f"`initial_learning_rate` must be above the floor of {self.min_learning_rate}. "
                f"Received: {initial_learning_rate!r}."
            )
        self.warmup_steps = self._one_or_each(
            "warmup_steps", warmup_steps, lambda name, value: arguments.whole_number(name, value, 0)
        )
        warmup = self.warmup_steps
        self._warmups = warmup if isinstance(warmup, list) else [warmup] + [0] * (len(lengths) - 1)
        if any(warmup >= length for warmup, length in zip(self._warmups, lengths, strict=True)):
            raise ValueError(
                f"`warmup_steps` must be fewer than the steps of the cycle, which are {lengths}. "
                f"Received: {warmup_steps!r}."
            )
        self._block: tuple[int, Any] = (-1, None)

    def anneal(self, position: Any, length: Any) -> Any:
        """The share of the way from the floor to the peak, usually falling from 1 towards 0.

        Args:
            position: A float tensor: the steps since the peak, from 0 to `length - 1`.
            length: The steps from the peak to the next restart.

        Returns:
            A tensor of the shape of `position`.
        """
        raise NotImplementedError

    def __call__(self, step: Any) -> Any:
        now = backend.step_on_host(step)
        if now is None:
            return self._rates(step)
        # Run one at a time, the operations would cost a small model a tenth of its step.
        block, offset = divmod(min(now, self.cycle_ends[-1] - 1), _BLOCK)
        if block != self._block[0]:
            steps = range(block * _BLOCK, (block + 1) * _BLOCK)
            self._block = block, backend.table_of(self._rates, steps)
        return backend.to_device(self._block[1][offset])

    def _rates(self, step: Any) -> Any:
        first, last = self.start_step, self.cycle_ends[-1] - 1
        # Integers: float32 cannot tell steps apart past 2**24, and division rounds at restarts.
        step = ops.cast(min(step, last) if isinstance(step, int) else step, "int32")
        step = ops.minimum(ops.maximum(step, first), last)
        dtype = "float64" if keras.config.floatx() == "float64" else "float32"
        cycle = (
            ops.sum(ops.cast(ops.expand_dims(step, -1) >= _table(self._starts), "int32"), -1) - 1
        )

        def of_cycle(values: list[Any], dtype: str) -> Any:
            if len(set(values)) == 1:
                return _table(values[0], dtype)
            return ops.take(_table(values, dtype), cycle)

        if len(set(self._periods)) == 1:
            position = ops.cast((step - first) % self._periods[0], dtype)
        else:
            position = ops.cast(step - of_cycle(self._starts, "int32"), dtype)
        period = of_cycle(self._periods, dtype)
        if any(self._warmups):
            warmup = of_cycle(self._warmups, dtype)
            falling = self.anneal(ops.maximum(position - warmup, 0), period - warmup)
            share = ops.where(position < warmup, (position + 1) / (warmup + 1), falling)
        else:
            share = self.anneal(position, period)
        heights = [peak - self.min_learning_rate for peak in self._peaks]
        return of_cycle(heights, dtype) * ops.cast(share, dtype) + self.min_learning_rate

    def get_config(self) -> dict[str, Any]:
        return {
            "initial_learning_rate": self.initial_learning_rate,
            "total_steps": self.total_steps,
            "num_cycles": self.num_cycles,
            "cycle_lengths": self.cycle_lengths,
            "min_learning_rate": self.min_learning_rate,
            "warmup_steps": self.warmup_steps,
            "start_step": self.start_step,
        }

    def _one_or_each(self, name: str, value: Any, check: Callable[[str, Any], Any]) -> Any:
        if not arguments.is_sequence(value):
            return check(name, value)
        values = [check(name, entry) for entry in arguments.sequence(name, value)]
        if len(values) != self.num_cycles:
            raise ValueError(
                f"`{name}` must be one number, or one for each of the {self.num_cycles} cycles. "
                f"Received: {values}."
            )
        return values


def _table(values: Any, dtype: str = "int32") -> Any:
    return ops.convert_to_tensor(values, dtype)


def _lengths_and_periods(
    total_steps: Any, num_cycles: Any, cycle_lengths: Any
) -> tuple[list[int], list[int]]:
    """The steps that each cycle takes, and those that it would take if it were not cut short."""
    if cycle_lengths is not None:
        entries = arguments.sequence("cycle_lengths", cycle_lengths)
        lengths = [arguments.whole_number("cycle_lengths", entry) for entry in entries]
        if total_steps not in (None, sum(lengths)) or num_cycles not in (None, len(lengths)):
            raise ValueError(
                f"`cycle_lengths` gives {sum(lengths)} steps in {len(lengths)} cycles, but "
                f"total_steps={total_steps} and num_cycles={num_cycles}. Leave those two out."
            )
        return lengths, lengths
    total = arguments.whole_number("total_steps", total_steps)
    count = arguments.whole_number("num_cycles", num_cycles, maximum=MAX_SNAPSHOTS)
    period = arguments.ceil_divide(total, count)
    remainder = total - period * (count - 1)
    if remainder < 1:
        raise ValueError(
            f"{total} steps cannot hold {count} cycles: at ceil({total} / {count}) = {period} "
            f"steps each, they are used up after {arguments.ceil_divide(total, period)}. Use that "
            f"many cycles, or train for {period * count} steps."
        )
    return [period] * (count - 1) + [remainder], [period] * count


@keras.saving.register_keras_serializable("keras_snapshot")
class CosineCycles(CyclicSchedule):
    """A learning rate that falls along half a cosine in each cycle.

    This is equation 2 of Huang et al. (2017), with steps counted from 0:

        rate(step) = initial_learning_rate / 2 * (cos(pi * (step mod L) / L) + 1)

    where `L = ceil(total_steps / num_cycles)`. See `CyclicSchedule` for the arguments.

    Raises:
        ValueError: If the steps cannot hold the cycles, or a rate or a warm-up is out of range.

    Example:
        ```python
        optimizer = keras.optimizers.SGD(ks.CosineCycles(0.1, total_steps=5000, num_cycles=5))
        ```
    """

    def anneal(self, position: Any, length: Any) -> Any:
        # The same curve. Written with `cos(...) + 1`, it rounds to 0 near the end of a cycle.
        return ops.square(ops.sin((length - position) * (math.pi / 2 / length)))


@keras.saving.register_keras_serializable("keras_snapshot")
class TriangularCycles(CyclicSchedule):
    """A learning rate that rises in a line for half of each cycle, and falls in a line.

    These are the cycles of Garipov et al. (2018), cut at their lowest points, where the snapshots
    are taken. See `CyclicSchedule` for the arguments. `warmup_steps` moves the peaks from the
    middle: with 0 for the first cycle, that one only falls.

    Raises:
        ValueError: If the steps cannot hold the cycles, or a rate or a warm-up is out of range.

    Example:
        ```python
        rate = ks.TriangularCycles(0.05, total_steps=2000, num_cycles=4, min_learning_rate=5e-4)
        optimizer = keras.optimizers.SGD(rate)
        ```
    """

    def __init__(self, *args: Any, warmup_steps: Any = None, **kwargs: Any) -> None:
        if warmup_steps is None:
            super().__init__(*args, **kwargs)
            ends = self.cycle_ends
            starts = (self.start_step, *ends[:-1])
            warmup_steps = [(end - start) // 2 for start, end in zip(starts, ends, strict=True)]
        super().__init__(*args, warmup_steps=warmup_steps, **kwargs)

    def anneal(self, position: Any, length: Any) -> Any:
        return (length - position) / length


@keras.saving.register_keras_serializable("keras_snapshot")
class WarmupStableDecay(CyclicSchedule):
    """A learning rate that is held, and then falls in a line. It suits `EnsembleCheckpoint`.

    While the rate is high, the means of the weights differ enough to gain from being combined.

    Args:
        initial_learning_rate: The rate that is held.
        total_steps: The steps of the run: epochs times batches.
        num_cycles: The number of cycles: one, unless `cycle_lengths` gives more.
        decay_share: The share of the steps after any warm-up in which the rate falls.
        **kwargs: The options of `CyclicSchedule`, such as `warmup_steps`.

    Raises:
        ValueError: If `decay_share` is not above 0 and at most 1, or another value is out of range.

    Example:
        ```python
        optimizer = keras.optimizers.AdamW(ks.WarmupStableDecay(0.01, total_steps=5000))
        ```
    """

    def __init__(
        self,
        initial_learning_rate: float | Sequence[float],
        total_steps: int | None = None,
        num_cycles: int | None = None,
        *,
        decay_share: float = DECAY_SHARE,
        **kwargs: Any,
    ) -> None:
        if num_cycles is None and kwargs.get("cycle_lengths") is None:
            num_cycles = 1
        super().__init__(initial_learning_rate, total_steps, num_cycles, **kwargs)
        self.decay_share = arguments.non_negative("decay_share", decay_share)
        if not 0 < self.decay_share <= 1:
            raise ValueError(
                f"`decay_share` must be above 0, and at most 1. Received: {decay_share!r}."
            )

    def anneal(self, position: Any, length: Any) -> Any:
        return ops.minimum((length - position) / (self.decay_share * length), 1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "decay_share": self.decay_share}


class InstalledRate:
    """Stands in for an optimizer's rate variable, which stays among the optimizer's variables.

    Keras's own setter would drop that variable for good. Keeping it means that whatever is saved
    during the run, by `ModelCheckpoint` or `BackupAndRestore`, fits the optimizer as the user
    builds it, and that the user's rate can come back afterwards.
    """

    def __init__(self, optimizer: keras.Optimizer, schedule: CyclicSchedule, step: int) -> None:
        self._optimizer = optimizer
        self._schedule = schedule
        fit = current_fit()
        assert fit is not None
        self._is_running = fit.is_running
        self.variable = trainer_utils.rate_source(optimizer)
        # One of several optimizers may have a count of its own.
        self._lag = step - int(keras.ops.convert_to_numpy(optimizer.iterations))

    def __call__(self) -> Any:
        if not backend.torch_is_compiling() and not self._is_running():
            return self.variable  # The run was interrupted.
        step = self._optimizer.iterations
        return self._schedule(step + self._lag if self._lag else step)

    def assign(self, rate: float) -> None:
        """Keras calls this for `optimizer.learning_rate = rate`."""
        if self._is_running():
            raise ValueError(
                "The learning rate cannot be set while SnapshotCheckpoint runs it in cycles. "
                "Use EnsembleCheckpoint, which leaves the rate alone, or pass `save_at_steps`."
            )
        self.variable.assign(rate)

    def install(self, changes: contextlib.ExitStack) -> None:
        """Take the variable's place until `changes` is closed."""
        self.changes = changes
        changes.enter_context(self._in_place())

    @contextlib.contextmanager
    def _in_place(self) -> Iterator[None]:
        optimizer = self._optimizer
        get_config = optimizer.get_config

        def config_with_users_rate() -> Any:
            source = trainer_utils.rate_source(optimizer)
            trainer_utils.set_rate_source(optimizer, self.variable if source is self else source)
            try:
                return get_config()
            finally:
                trainer_utils.set_rate_source(optimizer, source)

        trainer_utils.set_rate_source(optimizer, self)
        try:
            with patched(optimizer, get_config=config_with_users_rate):
                yield
        finally:
            source = trainer_utils.rate_source(optimizer)
            trainer_utils.set_rate_source(optimizer, self.variable)
            if source is not self:
                optimizer.learning_rate = source  # A schedule that was set after an interruption.


def uninstall(optimizer: keras.Optimizer) -> None:
    """Undo an interrupted run of another model that had this optimizer."""
    for leaf in optimizers.leaves(optimizer):
        if isinstance(source := trainer_utils.rate_source(leaf), InstalledRate):
            source.changes.close()


def float_rates(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that hold the user's rates, also while a schedule stands in for them."""
    sources = map(trainer_utils.rate_source, optimizers.leaves(optimizer))
    own = (one.variable if isinstance(one, InstalledRate) else one for one in sources)
    return [one for one in own if isinstance(one, keras.Variable)]


def cycle_ends(rate: Any) -> list[int] | None:
    """The counts of batches at which the cycles of `rate` end, if it has any."""
    if isinstance(rate, CyclicSchedule):
        return list(rate.cycle_ends)
    if type(rate).__call__ is not keras.optimizers.schedules.CosineDecayRestarts.__call__:
        return None
    config = rate.get_config()
    ends, end, length = list[int](), 0.0, float(config["first_decay_steps"])
    while length >= 1 and end + length <= arguments.MAX_STEP and len(ends) < MAX_SNAPSHOTS:
        end, length = end + length, length * config["t_mul"]
        # Keras works in float32, which on a long run may restart some steps early.
        ends.append(math.ceil(end - 1e-6) - int(end * _FLOAT32_ERROR))
    return ends
