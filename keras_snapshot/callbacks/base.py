"""What the two callbacks have in common: a directory, and a place among the fit's callbacks."""

import itertools
import os
from typing import Any

import keras

from keras_snapshot.callbacks.resume import BeforeRestore
from keras_snapshot.compat.distribution import Processes
from keras_snapshot.compat.running_fit import RunningFit, current_fit
from keras_snapshot.store.directory import RunDirectory
from keras_snapshot.store.writer import SnapshotWriter
from keras_snapshot.utils import arguments

Logs = dict[str, Any] | None


class RunCallback(keras.callbacks.Callback):
    """A callback that writes a run directory."""

    # Otherwise Keras would wait for the device after every batch, to hand over the logs.
    async_safe = True

    def __init__(
        self,
        directory: str | os.PathLike[str],
        overwrite: bool,
        save_weights_only: bool,
        output_kinds: Any,
        verbose: int,
    ) -> None:
        super().__init__()
        self.directory, self.overwrite, self.verbose = directory, overwrite, verbose
        self.save_weights_only, self.output_kinds = save_weights_only, output_kinds
        self._fit: RunningFit | None = None
        self._before_restore = BeforeRestore(None, [])

    @property
    def directory(self) -> str | os.PathLike[str]:
        """Like the other arguments, it can be set for the next `fit`."""
        return self._directory

    @directory.setter
    def directory(self, directory: str | os.PathLike[str]) -> None:
        self._store, self._directory = RunDirectory(directory), directory

    def set_model(self, model: keras.Model) -> None:
        arguments.refuse_keras_2("model", model)
        if self._fit and self._fit.is_running():
            return  # Another callback has passed this one on to `evaluate` or `predict`.
        super().set_model(model)
        self._forget_fit()
        if getattr(model, "optimizer", None) is not None:  # No other callback has restored yet.
            self._before_restore = BeforeRestore.of(model.optimizer, is_in_fit=bool(current_fit()))

    def _forget_fit(self) -> None:
        self._fit = None

    def _join_fit(self) -> tuple[RunningFit, list[keras.callbacks.Callback]]:
        """From `on_train_begin`: the call, and its callbacks that have had that hook already."""
        self._forget_fit()
        if (fit := current_fit()) is None:
            raise ValueError(
                f"{type(self).__name__} works inside `model.fit`. Pass it in `callbacks`, or in a "
                "loop of your own use SnapshotWriter."
            )
        self._check_neighbours(callbacks := fit.callbacks)
        have_begun = list(itertools.takewhile(lambda other: other is not self, callbacks))
        if not any(isinstance(one, keras.callbacks.BackupAndRestore) for one in have_begun):
            rates = BeforeRestore.of(fit.model.optimizer, False).rates
            self._before_restore = BeforeRestore(self._before_restore.batches, rates)
        super().set_model(fit.model)
        # Go first, so that a snapshot is safe before another callback backs up, swaps the weights
        # or raises, and so that loggers see the rate.
        fit.move_to_front(self)
        self._processes = Processes(fit.model)
        self._writer = SnapshotWriter(
            _of_trial(self._store, callbacks),
            save_weights_only=self.save_weights_only,
            output_kinds=self.output_kinds,
        )
        return fit, have_begun

    def _check_neighbours(self, callbacks: list[keras.callbacks.Callback]) -> None:
        if sum(isinstance(other, RunCallback) for other in callbacks) > 1:
            raise ValueError(
                "A fit can have only one SnapshotCheckpoint or EnsembleCheckpoint. Remove the "
                "others. For cycles under EnsembleCheckpoint, give the optimizer `CosineCycles`."
            )
        for other in callbacks:
            backs_up = isinstance(other, keras.callbacks.BackupAndRestore)
            if backs_up and other.delete_checkpoint and self._store.lies_in(other.backup_dir):
                raise ValueError(
                    f"BackupAndRestore deletes '{other.backup_dir}' when training ends, and with "
                    f"it the snapshots in '{self._store}'. Give it a directory of its own."
                )

    def _say(self, message: str) -> None:
        if self.verbose and self._processes.is_chief:
            below_progress_bar = "\n" if (self.params or {}).get("verbose") in (1, "auto") else ""
            print(f"{below_progress_bar}{message}", flush=True)


def _of_trial(store: RunDirectory, callbacks: list[keras.callbacks.Callback]) -> RunDirectory:
    """`store`, or under KerasTuner an unused directory in it, named after the trial."""
    trials = [one.trial for one in callbacks if hasattr(getattr(one, "trial", None), "trial_id")]
    if not trials:
        return store
    names = (f"{trials[0].trial_id}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(own for name in names if not (own := RunDirectory(store.shown(name))).names())
