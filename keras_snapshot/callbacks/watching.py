"""Following one `fit` call for `EnsembleCheckpoint`. Every process takes the same turns here."""

import collections
import contextlib
import dataclasses
import math
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_snapshot import schedules
from keras_snapshot.callbacks import candidates, ensemble_resume, reinitialize, restarts
from keras_snapshot.callbacks.backups import Backups, Notes
from keras_snapshot.callbacks.best_ensemble import NEVER_CALLED, BestEnsemble, Place
from keras_snapshot.callbacks.monitor import Monitor
from keras_snapshot.callbacks.progress import Windows
from keras_snapshot.compat import evaluation, layer_utils, running_fit, trainer_utils
from keras_snapshot.compat.distribution import Processes
from keras_snapshot.compat.running_fit import RunningFit
from keras_snapshot.scoring.held_batches import Batches
from keras_snapshot.store.manifest import Budget, Manifest, Selection
from keras_snapshot.store.writer import SnapshotWriter
from keras_snapshot.utils import arguments, copying, frozen, optimizers

_SHARE_FOR_WINDOWS = 0.03  # Of the work of training, for running windows on the validation data.
_PASSES_PER_STEP = 3  # A training step is about as much work as three forward passes.
_LEAST_WINDOWS = 3


@dataclasses.dataclass(frozen=True)
class WatchOptions:
    """The arguments of `EnsembleCheckpoint`, checked."""

    max_members: int
    monitor: Monitor
    restart: reinitialize.Choice | None
    validation_data: Any
    overwrite: bool


class Watch:
    """Decides when to sample, validate, choose and restart, and has the chief do it."""

    def __init__(
        self,
        fit: RunningFit,
        have_begun: list[keras.callbacks.Callback],
        writer: SnapshotWriter,
        processes: Processes,
        options: WatchOptions,
    ) -> None:
        self._fit, self._writer, self._processes, self._options = fit, writer, processes, options
        self._backups = Backups(fit, have_begun, processes, self._before_backup, self._notes)
        self._best: BestEnsemble | None = None  # From the first step on.
        self._executions = self._next_look = self._next_sample = 0
        self._cycle_ends: collections.deque[int] = collections.deque()
        self._rates = (0.0, 0.0)  # That of the last epoch, and the highest.
        self._batches: Batches | None = None
        self._recording: Batches | None = None
        self._validation_began = 0.0
        self._first_weights: Any = None
        self._has_validated = False
        self._moved: list[int] = []  # The places of frozen weights that have changed all the same.
        self._changes, self._watch, self._tap, self._stops = (
            contextlib.ExitStack() for _ in range(4)
        )

    @property
    def _model(self) -> keras.Model:
        return trainer_utils.synced(self._fit.model)

    @property
    def validates(self) -> bool:
        return self._fit.validates or self._options.validation_data is not None

    def open(self, rates: list[float]) -> None:
        """After any restore, make every check, and take the directory. `rates` are the user's."""
        fit, model, writer, options = self._fit, self._model, self._writer, self._options
        options.monitor.check_compiled(model)
        if options.restart is not None:
            restarts.check(model, fit.callbacks, self.validates)
            if model.built:
                reinitialize.check(model, options.restart, "restart")
        if options.validation_data is not None:
            self._batches = self._on_chief_alone(
                lambda: Batches.of(options.validation_data, model, fit.validation_batch_size)
            )
        self._backups.check_writable()
        self._is_restored = self._backups.restored() is not None
        self._manifest, progress = ensemble_resume.open_run(
            fit, writer, self._processes, self._backups, options.overwrite, rates
        )
        earlier = writer.earlier
        self._is_unfinished = bool(
            earlier and (earlier.run_id, earlier.status) == (self._manifest.run_id, "running")
        )
        if not self.validates and (self._manifest.selection or Selection()).monitor:
            raise ValueError(
                f"The ensemble in '{writer.directory}' was chosen on validation data, and this fit "
                "has none to tell whether later weights are better. Give it validation data, or "
                "use a new directory."
            )
        self._progress = progress or ensemble_resume.new_progress(
            self._manifest, str(writer.directory), Budget(rates, fit.first_epoch)
        )
        budget = Budget(self._progress.rates, self._progress.first_epoch)
        self._manifest.budget = None if options.restart is None else budget
        if not self._is_restored:  # An interrupted epoch begins again.
            self._progress.executions = 0
        writer.saver.check(model, self._manifest, self._processes)
        writer.manifest = self._manifest
        writer.lock()
        per_epoch = fit.steps_per_epoch and arguments.ceil_divide(
            fit.steps_per_epoch, model.steps_per_execution
        )
        self._windows = Windows(fit.epochs, per_epoch, options.restart is not None)
        seen = optimizers.batches_seen(model.optimizer)
        for rate in map(trainer_utils.rate_source, optimizers.leaves(model.optimizer)[:1]):
            self._cycle_ends.extend(end for end in schedules.cycle_ends(rate) or () if end > seen)
        if options.restart not in (None, "all") and model.built:
            self._first_weights = self._on_chief_alone(
                lambda: candidates.read(frozen.changing_weights(model))
            )
        running_fit.undo_at_next_fit(model, self._changes)
        self._cooldown = restarts.Cooldown(model.optimizer, self._progress, fit.epochs)
        self._changes.callback(self._cooldown.undo)
        self._changes.enter_context(self._tap)
        self._changes.enter_context(self._stops)
        self._changes.enter_context(self._watch).enter_context(writer.saver.watching(model))
        self._changes.enter_context(
            trainer_utils.watching_saves(model, lambda: writer.note_weights(model))
        )
        if not layer_utils.is_graph(model):  # Only a new trace shows its inputs.
            running_fit.retrace(model)

    def before_epoch(self, epoch: int) -> None:
        self._fit.forget_start()
        self._backups.note_epoch(epoch)
        if epoch != self._progress.epoch:
            self._progress.epoch, self._progress.executions = epoch, 0
        self._next_look = 0
        if self._options.restart is not None:
            self._cool_down()

    def before_execution(self) -> None:
        if self._executions >= self._next_look:
            self._look()
        self._executions += 1
        self._progress.executions += 1
        self._progress.round_executions += 1

    def before_validation(self) -> None:
        fit, self._validation_began = self._fit, time.monotonic()
        is_first = not (self._has_validated or self._recording) and fit.has_begun_validating
        if is_first and self._options.validation_data is None:
            batches = self._recording = Batches()

            def record(batch: Any) -> None:
                if self._processes.is_chief and fit.is_running():
                    batches.add(batch)

            self._tap.enter_context(
                evaluation.watching_validation(fit.model, fit.stacks_batches, record)
            )

    def after_validation(self) -> None:
        self._tap.close()
        if self._recording and not self._has_validated:
            self._begin_writing().batches, self._has_validated = self._recording, True
        elif self._best:  # The first time includes compiling.
            self._best.expect(time.monotonic() - self._validation_began)

    def after_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        best, progress, place = self._with_moved_weights(), self._progress, self._place(epoch + 1)
        if self._windows.per_epoch is None and progress.executions == self._executions:
            self._windows.per_epoch = progress.executions
        progress.end_epoch()
        validated = None
        if self._options.validation_data is None:
            validated = {name[4:]: value for name, value in logs.items() if name.startswith("val_")}
            validated = validated if self._fit.validates else {}
        closes = self._windows.closes_with_epoch(progress.window_start, progress.round_executions)
        loss = float(logs.get("loss", math.inf))
        self._on_chief(lambda: best.after_epoch(place, loss, validated, closes))
        if closes:
            self._open_window()
        if self._options.restart is not None and not self._fit.model.stop_training:
            self._judge_round(best, epoch, closes)
        self._backups.save_postponed()
        if not self._is_restored:
            self._backups.ensure_one()
        if epoch + 1 < self._fit.epochs:
            self._on_chief(lambda: best.update(place))

    def end_training(self) -> None:
        """Before other callbacks have their say on the weights."""
        self._fit.forget_start()
        progress = self._progress
        if best := self._best:
            if progress.round_executions > progress.window_start:
                self._on_chief(lambda: best.close_window(self._place()))
            self._backups.bring_up_to_date()

    def finish(self) -> Manifest:
        """Make the final choice, and undo all changes to the model."""
        model, progress, writer = self._model, self._progress, self._writer
        with self._changes:
            chooses = self._executions or self._is_unfinished
            if chooses or self._manifest.members:
                best, place = self._begin_writing(), self._place()
                if self._is_unfinished and not self._executions and self.validates:
                    self._on_chief(lambda: self._validate_again(best, place))
                if self._options.restart is not None:
                    self._take_best_single(best, place)
                if chooses:
                    self._on_chief(lambda: best.finish(place, self._affordable_windows(best)))
                self._on_chief(lambda: writer.note_weights(model))
                writer.set_status("stopped" if model.stop_training else "finished")
        with self._processes.scope():
            if progress.steps_before:
                restarts.add_to_count(model.optimizer, progress.steps_before)
            if self._options.restart is not None:
                restarts.reset_rates(model.optimizer, progress)
        ensemble_resume.unfinished.pop(model, None)
        self._backups.delete_temporary()
        return self._manifest

    def _validate_again(self, best: BestEnsemble, place: Place) -> None:
        """The run was killed between its last step and its final choice."""
        fit = self._fit
        with contextlib.suppress(Exception):  # The directory's choice then stands.
            best.batches = self._batches or Batches.read(
                fit.validation_data, fit.validation_batch_size, fit.validation_steps
            )
        best.validate_present_weights(place)

    def _with_moved_weights(self) -> BestEnsemble:
        """No candidate has the frozen weights, so if one moves, go on from what is saved."""
        best = self._begin_writing()
        if moved := self._on_chief(best.frozen.moved):
            self._moved, self._best = [*self._moved, *moved], None
            batches, best = best.batches, self._begin_writing()
            best.batches = batches
        return best

    def _look(self) -> None:
        """Between two executions, do what is due, and work out when to look again."""
        progress, model = self._progress, self._model
        best = self._begin_writing() if self._executions or progress.is_round_over else None
        if best and progress.is_round_over:
            self._restart(best)
        now, wait = progress.round_executions, 1
        if (
            best
            and progress.executions
            and self._windows.closes_within_epoch(progress.window_start, now)
        ):
            self._on_chief(lambda: best.close_window(self._place()))
            self._open_window()
        elif best and now >= self._next_sample and now > progress.window_start:
            self._on_chief(best.sample)
            self._next_sample = now + self._windows.stride(progress.window_start)
        if best:
            wait = max(min(self._next_sample - now, self._take_cycle_end(best, model)), 1)
        self._next_look = self._executions + wait

    def _take_cycle_end(self, best: BestEnsemble, model: keras.Model) -> int:
        """Keep the weights if a cycle has ended. Return how many executions the next is away."""
        ends, is_due, wait = self._cycle_ends, False, arguments.MAX_STEP
        if ends:
            seen = optimizers.batches_seen(model.optimizer)
            per_execution = model.steps_per_execution
            while ends and seen + per_execution > ends[0]:
                is_due = bool(ends.popleft())
            wait = (ends[0] - seen) // per_execution if ends else wait
        elif not self._progress.executions and self._options.restart is None:
            # A callback may run cycles: the rate has come down, and now jumps.
            rate = sum(float(one.numpy()) for one in schedules.float_rates(model.optimizer))
            last, highest = self._rates
            is_due, self._rates = 2 * last < min(rate, highest), (rate, max(rate, highest))
        if is_due:
            self._on_chief(lambda: best.add_cycle_end(self._place()))
        return wait

    def _open_window(self) -> None:
        now = self._progress.window_start = self._progress.round_executions
        self._next_sample = now + self._windows.stride(now)

    def _judge_round(self, best: BestEnsemble, epoch: int, has_window: bool) -> None:
        fit, progress = self._fit, self._progress
        if score := has_window and self._on_chief(best.score_of_window):
            progress.note_score((score[0], score[1]))
        if fit.epochs - progress.epoch < max(progress.best_epochs, 1):
            return  # A further round would not get as far as this one.
        progress.is_round_over = bool(score) and progress.has_stopped_gaining

        def end_round() -> None:
            progress.is_round_over = True

        self._stops.enter_context(fit.diverting_early_stops(end_round))
        fit.after_all("on_epoch_end", self._stops.close)

    def _restart(self, best: BestEnsemble) -> None:
        model, progress, choice = self._model, self._progress, self._options.restart
        if choice is None:  # The argument has gone since the backup.
            progress.is_round_over = False
            return
        self._on_chief(best.end_round)
        first = []
        if choice != "all":
            first = self._from_chief(best, lambda: best.start and best.start.weights)
        with self._processes.scope():
            restarts.begin_round(
                model, self._fit.callbacks, progress, first, choice, self._manifest.seed
            )
        self._cool_down()
        self._open_window()

    def _cool_down(self) -> None:
        trainer_utils.synced(self._fit.model)
        with self._processes.scope():
            self._cooldown.apply()

    def _take_best_single(self, best: BestEnsemble, place: Place) -> None:
        weights = self._from_chief(best, lambda: best.best_single(place))
        with self._processes.scope():
            copying.set_weights(self._model, weights)

    def _begin_writing(self) -> BestEnsemble:
        """What the directory held is left alone until the model has taken a step."""
        if self._best is None:
            model, options = self._model, self._options
            self._watch.close()
            self._writer.begin(model)
            if options.validation_data is not None and self._manifest.signature is None:
                raise ValueError(
                    f"EnsembleCheckpoint cannot validate this model by itself: {NEVER_CALLED}. "
                    "Give the `validation_data` to fit()."
                )
            self._best = best = BestEnsemble(
                model,
                self._writer,
                self._manifest,
                options.monitor,
                options.max_members,
                options.restart is not None,
                self._moved,
            )
            best.batches, best.uses_fits_data = self._batches, options.validation_data is None
            self._on_chief(best.load)
            if options.restart is not None:
                reinitialize.check(model, options.restart, "restart")
            if options.restart not in (None, "all"):
                first, self._first_weights = self._first_weights, None
                self._on_chief(lambda: best.keep_start(first))
            ensemble_resume.unfinished[model] = self._progress, weakref.ref(model.optimizer)
            self._next_sample = (
                self._progress.round_executions
                + self._windows.stride(self._progress.window_start)
                - 1
            )
        return self._best

    def _before_backup(self) -> bool:
        """The directory must not be behind a backup, nor may a resume pass over a validation."""
        self._on_chief(self._begin_writing().list_best_epoch)
        return self._progress.executions != self._windows.per_epoch

    @contextlib.contextmanager
    def _notes(self) -> Iterator[Notes]:
        with self._writer.saving() as manifest:
            yield {ensemble_resume.BACKUP_KEY: vars(self._progress), "manifest": manifest}

    def _affordable_windows(self, best: BestEnsemble) -> int:
        fit = self._fit
        trained = self._executions * fit.model.steps_per_execution
        validated = float(len(best.batches.kept) if best.batches else 1)
        validated *= (fit.validation_batch_size or 1) / (
            fit.batch_size or fit.validation_batch_size or 1
        )
        passes = _SHARE_FOR_WINDOWS * _PASSES_PER_STEP * trained / validated
        # The best epoch, the last and the extrapolated weights take three.
        return max(round(passes) - 3, _LEAST_WINDOWS)

    def _place(self, epoch: int | None = None) -> Place:
        progress, optimizer = self._progress, self._fit.model.optimizer
        batches = progress.steps_before + optimizers.batches_seen(self._model.optimizer)
        per_update = max(
            leaf.gradient_accumulation_steps or 1 for leaf in optimizers.leaves(optimizer)
        )
        epoch = epoch or progress.epoch + bool(progress.executions)
        return batches // per_update, epoch, progress.round

    def _on_chief[T](self, task: Callable[[], T]) -> T:
        model = self._model
        return self._processes.on_chief(
            task, model.variables if self._processes.are_several else ()
        )

    def _on_chief_alone[T](self, task: Callable[[], T]) -> T | None:
        """For a result that is no plain data, and stays on the chief."""
        results: list[T] = []
        self._on_chief(lambda: results.append(task()))
        return results[0] if results else None

    def _from_chief(
        self, best: BestEnsemble, task: Callable[[], Any]
    ) -> list[tuple[keras.Variable, Any]]:
        weights = self._on_chief_alone(task) or {}
        values = self._processes.from_chief(
            [weights.get(id(one)) for one in best.variables], best.variables
        )
        return list(zip(best.variables, values, strict=True))
