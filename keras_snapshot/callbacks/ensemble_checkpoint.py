"""The callback that keeps the best ensemble of a run, and leaves the training as it is."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from keras_snapshot.callbacks import reinitialize
from keras_snapshot.callbacks.base import Logs, RunCallback
from keras_snapshot.callbacks.monitor import Monitor
from keras_snapshot.callbacks.watching import Watch, WatchOptions
from keras_snapshot.scoring.signature import check_kinds
from keras_snapshot.store.manifest import Manifest
from keras_snapshot.utils import arguments

MAX_MEMBERS = 32


class EnsembleCheckpoint(RunCallback):
    """Keeps the best ensemble of a run, as `ModelCheckpoint` keeps the best model.

    It works with any optimizer, schedule and other callbacks, and changes nothing in the training.
    The candidates are means of the weights over windows of steps, a step beyond the best of those,
    the best epoch, the ends of any cycles, and the weights that `fit` ends with. It weights and
    calibrates them on the validation data, on which the result is no worse than the model itself.

    Args:
        directory: Where the run is kept: a path, or a URL such as `"gs://bucket/run"`. One
            directory holds one run. Under KerasTuner, each trial gets a directory inside it.
        max_members: The most members, up to 32. With 1, the result is one network.
        monitor: The compiled metric to choose by, such as `"val_accuracy"`. Defaults to the loss.
        mode: `"min"` or `"max"`, for a metric whose direction `"auto"` cannot find by trial.
        restart: Layers to draw afresh once a round of training stops gaining: `"all"`, a list of
            names, or a number of last layers. The others return to their first weights. `epochs`
            becomes a budget, over the last 40% of which the rate falls, and the model is left with
            the best single weights. It needs a float learning rate and validation data.
        validation_data: Data to choose on in place of `fit`'s, in any form that `fit` takes.
        overwrite: Whether to delete another run's snapshots from `directory`, rather than refuse
            it. A run that is being resumed is never deleted, nor is any other file.
        save_weights_only: Whether to save weights alone, for a model that no file can rebuild.
            Loading then needs `model=`.
        output_kinds: What the model's outputs are, where neither the final activation nor the loss
            says so. See `SnapshotEnsemble`.
        verbose: 1 prints one line when `fit` ends, and 0 does not.

    Raises:
        ValueError: Before the first step, if `monitor` names no metric, `restart` cannot work, no
            file can rebuild the model, or `directory` holds another run.
        BlockingIOError: If another run is writing to `directory`.
        OSError: If `directory` cannot be written.

    Example:
        ```python
        model.fit(x, y, epochs=50, validation_split=0.2, callbacks=[ks.EnsembleCheckpoint("run")])
        ensemble = ks.SnapshotEnsemble.from_directory("run")
        ```
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        max_members: int = 5,
        monitor: str | None = None,
        mode: str = "auto",
        restart: str | int | Sequence[str] | None = None,
        validation_data: Any = None,
        overwrite: bool = False,
        save_weights_only: bool = False,
        output_kinds: Any = None,
        verbose: int = 1,
    ) -> None:
        super().__init__(directory, overwrite, save_weights_only, output_kinds, verbose)
        self.max_members, self.monitor, self.mode = max_members, monitor, mode
        self.restart, self.validation_data = restart, validation_data
        self.restart = self._options().restart  # A generator is read only once.
        self._watch: Watch | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        options = self._options()
        fit, have_begun = self._join_fit()
        watch = Watch(fit, have_begun, self._writer, self._processes, options)
        self._fit, self._watch = fit, watch
        fit.after_all("on_train_begin", lambda: watch.open(self._before_restore.rates))

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._watch:
            self._watch.before_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._watch:
            self._watch.before_execution()

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._watch:
            self._watch.before_validation()

    def on_test_end(self, logs: Logs = None) -> None:
        if self._watch:
            self._watch.after_validation()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._watch:
            self._watch.after_epoch(epoch, logs or {})

    def on_train_end(self, logs: Logs = None) -> None:
        fit, watch = self._fit, self._watch
        if not (fit and watch):
            return
        watch.end_training()
        self._forget_fit()

        def finish() -> None:
            with contextlib.closing(self._writer):
                self._say(_summary(watch.finish(), str(self._writer.directory), watch.validates))

        fit.after_all("on_train_end", finish)

    def _forget_fit(self) -> None:
        self._fit = self._watch = None

    def _options(self) -> WatchOptions:
        check_kinds(self.output_kinds)
        restart = self.restart
        return WatchOptions(
            arguments.whole_number("max_members", self.max_members, maximum=MAX_MEMBERS),
            Monitor(self.monitor, self.mode),
            None if restart is None else reinitialize.checked_choice(restart, "restart"),
            self.validation_data,
            self.overwrite,
        )


def _summary(run: Manifest, directory: str, validates: bool) -> str:
    count, selection = len(run.members), run.selection
    kept = f"the ensemble of {count} in '{directory}'"
    if not (count and selection):
        return f"EnsembleCheckpoint has kept nothing in '{directory}': no step left finite weights."
    if selection.score is None:
        cause = "no finite validation loss" if validates else "no validation data in any epoch"
        return (
            f"EnsembleCheckpoint had {cause}, so {kept} is a cautious choice near the last weights."
        )
    own = "not finite" if selection.model_score is None else f"{selection.model_score:#.4g}"
    return f"val_{selection.monitor}: {own} for your model, {selection.score:#.4g} for {kept}."
