"""The optimizer whose momentum rolls off."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras.optimizers import schedules

from keras_snapshot.compat import backend, distribution, running_fit, train_step, trainer_utils
from keras_snapshot.compat.train_step import HeavyBall, LossTerm, UnmeasuredError
from keras_snapshot.momentum import moments, scalars
from keras_snapshot.momentum.moments import Moments, Running, variation
from keras_snapshot.momentum.scalars import DTYPE
from keras_snapshot.schedules import CyclicSchedule, InstalledRate
from keras_snapshot.utils import arguments

_CYCLES = (CyclicSchedule, InstalledRate, schedules.CosineDecay, schedules.CosineDecayRestarts)

_RISE = 1 + 1e-5  # Less than this is rounding, near the top of a long cosine.


@keras.saving.register_keras_serializable("keras_snapshot")
class RolloffSGD(HeavyBall):
    """SGD whose momentum falls as noise takes over, after Tygert (2016).

    The update is the paper's, which unlike Keras's SGD keeps the rate outside the velocity:

        velocity = beta * velocity + gradient
        weight = weight - learning_rate * velocity

    The noise is `CV / sqrt(k)`, for the coefficient of variation of the losses of the `k` samples
    in an update. With `share` falling from 1 to 0 as the highest smoothed noise so far crosses
    `noise_range`, `beta = 1 - (1 - momentum) ** share`. A rise in the rate starts this afresh.

    Args:
        learning_rate: A float or a schedule.
        momentum: The momentum before any roll-off, below 1, or a `LearningRateSchedule` of it.
        nesterov: Whether to step along `gradient + beta * velocity`.
        rolloff: Whether momentum rolls off, which needs `LossVariation` or `observe_losses`. By
            default a number does and a schedule does not.
        noise_range: The noise at which momentum begins to fall, and that at which it is gone.
        smoothing: The decay, for each update, of the moving average of the noise.
        cyclic: Whether the rate anneals in cycles. If so, `share` stays at or above twice the
            rate over its peak. By default this holds under `SnapshotCheckpoint`'s cycles, a
            `CyclicSchedule` and Keras's two cosine schedules.
        l2: The share of each weight that is added to its gradient, after any clipping. This is
            the papers' weight decay; Keras's `weight_decay` bypasses the velocity. Both respect
            `exclude_from_weight_decay`.
        **kwargs: The options of every Keras optimizer, such as `clipnorm` and `use_ema`.

    Raises:
        ValueError: If an argument is out of range, or at an update that needs losses and has had
            none.

    Example:
        ```python
        model.compile(ks.RolloffSGD(0.01), "sparse_categorical_crossentropy")
        model.fit(x, y, epochs=50, callbacks=[ks.LossVariation()])
        ```
    """

    def __init__(
        self,
        learning_rate: Any,
        momentum: Any = 0.9,
        nesterov: bool = False,
        *,
        rolloff: bool | None = None,
        noise_range: Sequence[float] = (0.03, 0.1),
        smoothing: float = 0.9,
        cyclic: bool | None = None,
        l2: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        scheduled = isinstance(momentum, schedules.LearningRateSchedule)
        first = _below_one("momentum", float(momentum(0)) if scheduled else momentum)
        self.momentum = momentum if scheduled else first
        self.nesterov = bool(nesterov)
        self.rolloff = _switch("rolloff", rolloff)
        if self.rolloff is None:
            self.rolloff = not scheduled
        self.cyclic = _switch("cyclic", cyclic)
        self.l2 = arguments.non_negative("l2", l2)
        self._rule = _Rule(*_noise_range(noise_range), _below_one("smoothing", smoothing))
        # Made here rather than in `build`, since losses arrive before the first update does.
        self._pool = self._add_state("pooled_losses", Moments)
        self._running = self._add_state("running_moments", Running)
        self._descent = self._add_state("descent", _Descent)
        self._in_use = self._add_state("momentum")
        self._in_use.assign(first)
        # Python values, so that a step which is traced without a measurement raises too.
        self._observations: int = 0
        self._observed_in_place: bool = False

    @property
    def current_momentum(self) -> keras.Variable:
        """The momentum of the latest update."""
        return self._in_use

    @property
    def needs_losses(self) -> bool:
        """Whether each `apply` must follow a measurement."""
        return bool(self.rolloff and self.momentum != 0)

    def observe_losses(self, losses: Any, sample_weight: Any = None) -> None:
        """Take in a batch's losses. A custom loop calls this before each `apply`.

        Batches that are observed before one update count as one. Under a TensorFlow strategy or
        `torch.distributed`, call this in every replica.

        Args:
            losses: A loss for each sample, without regularisation terms, with the batch as the
                first axis. Further axes are averaged.
            sample_weight: Factors for `losses`. Entries of zero are left out, so a mask will do.
        """
        batch = moments.moments_of([LossTerm("losses", losses, sample_weight)])
        self.observe_moments(batch)
        self._observed_in_place = True

    def stateless_observe_losses(
        self, optimizer_variables: Sequence[Any], losses: Any, sample_weight: Any = None
    ) -> list[Any]:
        """`observe_losses` for JAX. It returns the values to pass to `stateless_apply`."""
        _, values = train_step.statelessly(
            lambda: self.observe_losses(losses, sample_weight), self.variables, optimizer_variables
        )
        self._observed_in_place = False
        return values

    def observe_moments(self, batch: Moments) -> None:
        """`observe_losses` for a caller that has the count, mean and variance of the losses."""
        if self.needs_losses:
            pooled = Moments(*scalars.unpack(self._pool)).pooled_with(batch)
            scalars.store(self._pool, pooled, only_if=batch.is_usable())
            self._observations = min(self._observations + 1, distribution.replicas_in_process())

    def begin_descent(self) -> None:
        """Start afresh at the next update, even if the rate has not risen."""
        self._descent.assign(keras.ops.zeros(self._descent.shape, self._descent.dtype))

    def forget_observations(self) -> None:
        """Make the next `apply` raise unless a new measurement comes first."""
        self._observations, self._observed_in_place = 0, False

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        if self._observations:
            self._observations -= 1
        elif self.needs_losses and not backend.step_on_host(self._pool[0]):
            running_fit.keep_weights_on_error()
            raise UnmeasuredError(
                "RolloffSGD got no losses to measure the noise by. Pass "
                "`callbacks=[keras_snapshot.LossVariation()]` to fit, or in a loop of your own "
                "call `optimizer.observe_losses(per_sample_losses)` before each update (on JAX, "
                "`stateless_observe_losses`). For constant momentum, pass `rolloff=False`."
            )
        super().apply(grads, trainable_variables)

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        if self.needs_losses and self._observed_in_place:
            self.forget_observations()
            raise ValueError(
                "`stateless_apply` does not see what `observe_losses` has stored. Use `optimizer_"
                "variables = optimizer.stateless_observe_losses(optimizer_variables, losses)`."
            )
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    def momentum_for_update(self, learning_rate: Any) -> Any:
        momentum = self.momentum
        if isinstance(momentum, schedules.LearningRateSchedule):
            momentum = scalars.number(momentum(trainer_utils.batch_counter(self)))
        if self.needs_losses:
            batch = Moments(*scalars.unpack(self._pool))
            scalars.store(self._pool, Moments(0.0, 0.0, 0.0))
            descent = self._rule.advanced(
                _Descent(*scalars.unpack(self._descent)),
                scalars.number(learning_rate),
                batch.count,
                variation(batch, self._running),
            )
            scalars.store(self._descent, descent)
            in_cycles = isinstance(trainer_utils.rate_source(self), _CYCLES)
            cyclic = in_cycles if self.cyclic is None else self.cyclic
            momentum = self._rule.momentum(descent, momentum, cyclic)
        self._in_use.assign(momentum)
        return momentum

    def get_config(self) -> dict[str, Any]:
        scheduled = isinstance(self.momentum, schedules.LearningRateSchedule)
        return {
            **super().get_config(),
            "momentum": schedules.serialize(self.momentum) if scheduled else self.momentum,
            "nesterov": self.nesterov,
            "rolloff": self.rolloff,
            "noise_range": [self._rule.start, self._rule.end],
            "smoothing": self._rule.smoothing,
            "cyclic": self.cyclic,
            "l2": self.l2,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        if isinstance(config.get("momentum"), dict):
            config["momentum"] = schedules.deserialize(config["momentum"], custom_objects)
        return super().from_config(config, custom_objects)

    def _add_state(self, name: str, record: Any = None) -> keras.Variable:
        shape = (len(record._fields),) if record else ()
        return self.add_variable(shape, dtype=DTYPE, aggregation="only_first_replica", name=name)


def _below_one(name: str, value: Any) -> float:
    if arguments.non_negative(name, value) >= 1:
        raise ValueError(f"`{name}` must be at least 0 and below 1. Received: {value!r}.")
    return float(value)


def _switch(name: str, value: Any) -> bool | None:
    if value is not None and not isinstance(value, bool):
        raise ValueError(f"`{name}` must be True, False or None. Received: {value!r}.")
    return value


def _noise_range(value: Any) -> tuple[float, float]:
    ends = list(value) if arguments.is_sequence(value) else []
    ends = [arguments.non_negative("noise_range", end) for end in ends]
    if len(ends) != 2 or not ends[0] < ends[1] <= 1:
        raise ValueError(
            "`noise_range` must be two rising numbers from 0 to 1: the values of CV / sqrt(batch "
            f"size) at which momentum begins to fall and is gone. Received: {value!r}."
        )
    return ends[0], ends[1]


class _Descent(NamedTuple):
    """What is known of the updates since the rate last rose. All start at zero."""

    peak_rate: Any
    lowest_rate: Any
    batch_size: Any  # Smoothed, as is `cv`.
    cv: Any
    highest_noise: Any


@dataclasses.dataclass(frozen=True)
class _Rule:
    start: float
    end: float
    smoothing: float

    def advanced(self, descent: _Descent, rate: Any, count: Any, cv: Any) -> _Descent:
        """`descent` after an update at `rate`, whose `count` samples varied by `cv`."""
        restart = rate > descent.lowest_rate * _RISE
        measured = (count > 0) & scalars.is_finite(cv)
        gain = scalars.where(measured, 1 - self.smoothing, 0.0)
        size = scalars.where(descent.batch_size > 0, descent.batch_size, count)
        size = size + gain * (count - size)
        root = scalars.sqrt(size)
        # Losses of one sign cannot vary by more; others can, by any amount, as their mean passes 0.
        cv = scalars.where(measured, scalars.minimum(cv, root), 0.0)
        # A short last batch says little, and its own size says nothing of the batches to come.
        gain = gain * scalars.minimum(scalars.divide_no_nan(count, size), 1.0)
        smoothed = scalars.where(restart, 0.0, descent.cv + gain * (cv - descent.cv))
        noise = scalars.maximum(descent.highest_noise, scalars.divide_no_nan(smoothed, root))
        return _Descent(
            peak_rate=scalars.where(restart, rate, descent.peak_rate),
            lowest_rate=scalars.where(restart, rate, scalars.minimum(rate, descent.lowest_rate)),
            batch_size=size,
            cv=smoothed,
            highest_noise=scalars.where(restart, 0.0, noise),
        )

    def momentum(self, descent: _Descent, full: Any, cyclic: bool) -> Any:
        """The momentum to use, between `full` and 0."""
        share = (self.end - descent.highest_noise) / (self.end - self.start)
        least = 0.0
        if cyclic:  # A cycle's first half is meant to be noisy: that is how it leaves a minimum.
            least = 2 * scalars.divide_no_nan(descent.lowest_rate, descent.peak_rate)
        share = scalars.minimum(scalars.maximum(share, least), 1.0)
        # Momentum lengthens steps by 1 / (1 - momentum), so that is what falls at an even pace.
        return 1 - (1 - full) ** share
