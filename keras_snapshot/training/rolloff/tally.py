"""The part of `LossVariation` that runs inside the step, with what it keeps on the device."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.ground.backend import scalars, step_hook
from keras_snapshot.ground.backend.distribution import Processes
from keras_snapshot.ground.backend.loss_taps import LossTerm
from keras_snapshot.training import optimizers
from keras_snapshot.training.rolloff import sample_losses
from keras_snapshot.training.rolloff.moments import Moments, Running, variation
from keras_snapshot.training.rolloff.rolloff_sgd import RolloffSGD


class Tally:
    """Measures each batch, feeds the optimizers, and holds up to `capacity` batches' values."""

    def __init__(self, model: keras.Model, capacity: int) -> None:
        leaves = optimizers.leaves(model.optimizer) if model.optimizer else []
        rolling = [leaf for leaf in leaves if isinstance(leaf, RolloffSGD)]
        self.optimizers = {
            f"momentum_{leaf.name}" if rolling[1:] else "momentum": leaf for leaf in rolling
        }
        self.columns = ["mean_loss", "loss_cv", *self.optimizers]
        self.capacity = capacity
        self.variables: list[keras.Variable] = []
        with Processes(model).scope():
            self._running = self._zeros("running", len(Running._fields))
            self._epoch = self._zeros("epoch", 2)  # The batches so far, and their mean CV.
            if capacity:
                self._rows = self._zeros("rows", capacity, len(self.columns))
                self._rows_used = self._zeros("rows_used")

    def summarize(self, terms: list[LossTerm]) -> Moments:
        if not terms:
            raise step_hook.unmeasurable("none of its outputs has a loss")
        return sample_losses.moments(terms)

    def before_update(self, summary: Moments) -> None:
        for optimizer in self.optimizers.values():
            optimizer.observe_moments(summary)

    def after_update(self, summary: Moments) -> dict[str, Any]:
        cv = variation(summary, self._running)
        batches, mean = scalars.unpack(self._epoch)
        updated = [batches + 1, mean + (cv - mean) / (batches + 1)]
        scalars.store(self._epoch, updated, only_if=summary.count > 0)
        logs = {"loss_cv": cv, **self._momenta()}
        if self.capacity:
            place = ops.reshape(ops.cast(self._rows_used, "int32"), (1, 1))
            row = ops.expand_dims(scalars.pack([summary.mean, *logs.values()]), 0)
            self._rows.assign(ops.scatter_update(ops.convert_to_tensor(self._rows), place, row))
            self._rows_used.assign(self._rows_used + 1)
        return logs

    def epoch_logs(self) -> dict[str, float]:
        momenta = {name: float(value) for name, value in self._momenta().items()}
        return {"loss_cv": float(self._epoch.numpy()[1]), **momenta}

    def begin_epoch(self) -> None:
        self._epoch.assign(np.zeros(2))

    def take_rows(self) -> dict[str, list[float]]:
        """The values of the batches since the last call, by column."""
        rows = self._rows.numpy()[: int(self._rows_used.numpy())]
        self._rows_used.assign(0)
        return dict(zip(self.columns, rows.T.tolist(), strict=True))

    def _momenta(self) -> dict[str, Any]:
        return {name: scalars.number(one.current_momentum) for name, one in self.optimizers.items()}

    def _zeros(self, name: str, *shape: int) -> keras.Variable:
        variable = keras.Variable(
            "zeros",
            shape,
            scalars.DTYPE,
            trainable=False,
            aggregation="only_first_replica",
            name=f"loss_variation_{name}",
        )
        self.variables.append(variable)
        return variable
