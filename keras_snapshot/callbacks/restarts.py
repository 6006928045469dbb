"""Starting a further round within one `fit`, as a separate run of the script would begin."""

import math
from typing import Any

import keras

from keras_snapshot.callbacks import reinitialize
from keras_snapshot.callbacks.progress import Progress
from keras_snapshot.compat import trainer_utils
from keras_snapshot.schedules import DECAY_SHARE, float_rates
from keras_snapshot.utils import copying, optimizers
from keras_snapshot.utils.trials import random_state_kept

_JUDGES = (keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau)


class Cooldown:
    """A ceiling on the float rates, which falls in a line over the last epochs of the budget."""

    def __init__(self, optimizer: keras.Optimizer, progress: Progress, epochs: int) -> None:
        self._optimizer, self._progress, self._epochs = optimizer, progress, epochs
        self._share = 1.0

    def apply(self) -> None:
        left = self._epochs - self._progress.epoch
        budget = max(self._epochs - self._progress.first_epoch, left)
        self._share = min((left - 0.5) / (DECAY_SHARE * budget), 1)
        for variable, rate in self._lowered():
            variable.assign(min(float(variable.numpy()), self._share * rate))

    def undo(self) -> None:
        """After an interruption, give the user's rates back, unless they have set others."""
        for variable, rate in self._lowered():
            if math.isclose(variable.numpy(), self._share * rate, rel_tol=1e-6):
                variable.assign(rate)

    def _lowered(self) -> list[tuple[keras.Variable, float]]:
        pairs = zip(float_rates(self._optimizer), self._progress.rates, strict=False)
        return list(pairs) if self._share < 1 else []


def check(model: keras.Model, callbacks: list[keras.callbacks.Callback], validates: bool) -> None:
    if not validates:
        raise ValueError(
            "`restart` needs validation data, to tell when a round has stopped gaining. Pass "
            "`validation_split` or `validation_data` to fit(), with a `validation_freq` below "
            "`epochs`."
        )
    by_epoch = any(isinstance(one, keras.callbacks.LearningRateScheduler) for one in callbacks)
    if by_epoch or len(float_rates(model.optimizer)) < len(optimizers.leaves(model.optimizer)):
        raise ValueError(
            "`restart` needs a float learning rate: a schedule would give later rounds what is "
            "left of it. Pass the schedule's peak to the optimizer, or leave `restart` out."
        )


def begin_round(
    model: keras.Model,
    callbacks: list[keras.callbacks.Callback],
    progress: Progress,
    first_weights: list[tuple[keras.Variable, Any]],
    choice: reinitialize.Choice,
    seed: int,
) -> None:
    progress.begin_round()
    copying.set_weights(model, first_weights)
    reinitialize.redraw(model, choice, seed, progress.round)
    if first_weights:
        with random_state_kept():
            optimizers.forget(model.optimizer, model.trainable_weights)
    # Adam's first steps would be several times too long, if its count said that it had warmed up.
    progress.steps_before += (seen := optimizers.batches_seen(model.optimizer))
    add_to_count(model.optimizer, -seen)
    reset_rates(model.optimizer, progress)
    for judge in (one for one in callbacks if isinstance(one, _JUDGES)):
        judge.on_train_begin()


def reset_rates(optimizer: keras.Optimizer, progress: Progress) -> None:
    for variable, rate in zip(float_rates(optimizer), progress.rates, strict=True):
        variable.assign(rate)


def add_to_count(optimizer: keras.Optimizer, batches: int) -> None:
    for counter in map(trainer_utils.batch_counter, optimizers.leaves(optimizer)):
        counter.assign(max(int(counter.numpy()) + batches, 0))
