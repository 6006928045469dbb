"""Turning the model that is being trained into snapshots in a run directory."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from keras_snapshot.ground import (
    architecture,
    copying,
    internals,
    lora,
    model_files,
    settings,
    signature,
    weights,
)
from keras_snapshot.ground.signature import Signature
from keras_snapshot.store.manifest import Manifest, Snapshot
from keras_snapshot.training import optimizers, save_checks
from keras_snapshot.training.checkpoint_log import CheckpointLog
from keras_snapshot.training.custody import Custody
from keras_snapshot.training.request import Request


class Recorder:
    """Writes the snapshots of one run. Only the chief's `manifest` follows what is written.

    Whatever the directory held is left alone until the model has shown that it can take a step.
    """

    def __init__(
        self, custody: Custody, manifest: Manifest, request: Request, first_step: int
    ) -> None:
        self.manifest = manifest
        self._custody = custody
        self._on_chief = custody.processes.on_chief
        self._request = request
        self._called: Signature | None = None
        self._watch = contextlib.ExitStack()
        self._is_open = self._is_checked = self._is_in_full = False
        self._first_step = first_step
        self.checkpoints = CheckpointLog(self.record_checkpoint)

    def prepare(self, model: keras.Model, changes: contextlib.ExitStack) -> None:
        """Before the first step, check that `model` can be saved."""
        self._check(model)
        if signature.is_graph(model):
            self._note_call(Signature.of_graph(model))
        else:
            changes.enter_context(self._watch)
            self._watch.enter_context(signature.watching_calls(model, self._note_call))
        self.checkpoints.watch(model, changes)

    def save_lost_snapshot(self, model: keras.Model, is_resumed: bool) -> None:
        """Before the first step, save again a lost snapshot that had these very weights."""

        def find() -> int | None:
            fingerprint, directory = weights.inspect(model)[0], self._custody.directory
            own = (one for one in self.manifest.snapshots if one.fingerprint == fingerprint)
            return next((one.cycle for one in own if not directory.is_whole(one)), None)

        def save_again() -> None:
            (lost,) = (one for one in self.manifest.snapshots if one.cycle == cycle)
            save = functools.partial(self._save_file, model, lost.file.endswith(".weights.h5"))
            self._custody.writer.save_again(self.manifest, lost, save)

        if self.manifest.snapshots and model.built:
            with optimizers.finalized(model) if is_resumed else contextlib.nullcontext():
                if cycle := self._on_chief(find, reads=model.variables):
                    self.open(model, to_save_again=cycle)
                    self._on_chief(save_again, reads=model.variables)

    def open(self, model: keras.Model, to_save_again: int | None = None) -> None:
        """Enter the run in the directory, in place of what it replaces."""
        if self._is_open:
            return
        self._watch.close()
        if not model.built:
            raise ValueError(
                "SnapshotCheckpoint cannot save a model that training never calls. Give the model "
                "a `call` method, and build it before `fit`."
            )
        self._check(model)
        manifest, custody = self.manifest, self._custody
        manifest.architecture = manifest.architecture or architecture.describe(model)
        if not manifest.snapshots:
            manifest.dtype_policy = copying.policy_of(model)
            manifest.settings = settings.of(model)
        if manifest.signature is None and (found := self._signature(model)):
            kinds = self._request.output_kinds
            manifest.signature = found.with_kinds(model, model.loss, kinds).to_json()

        def enter() -> list[str]:
            ahead, is_whole = manifest.snapshots_of_plan, custody.directory.is_whole
            lost = [s for s in manifest.snapshots if s.cycle != to_save_again and not is_whole(s)]
            to_come = [
                s for s in lost if not s.ends_cycle or (s in ahead and s.step > self._first_step)
            ]
            manifest.snapshots = [one for one in manifest.snapshots if one not in to_come]
            custody.writer.open(manifest, custody.earlier)
            return [one.file for one in lost if one not in to_come]

        missing = self._on_chief(enter)
        self._is_open = True
        if missing:
            warnings.warn(
                f"The run in '{custody.directory}' has lost {missing}. Restore them from a copy, "
                "or load it with skip_damaged=True.",
                stacklevel=2,
            )

    def save(
        self, model: keras.Model, cycle: int, step: int, epoch: int, logs: dict[str, Any]
    ) -> Snapshot | None:
        """Save the snapshot that ends a cycle, unless a weight is not finite."""
        self.open(model)
        record = {"cycle": cycle, "step": step, "epoch": epoch, "metrics": _scalars(logs)}
        with optimizers.finalized(model):
            outcome = self._on_chief(lambda: self._write(model, record), reads=model.variables)
        if isinstance(outcome, dict):
            return Snapshot(**outcome)
        warnings.warn(
            f"Snapshot {cycle} was not saved: at step {step} the weight '{outcome}' is not "
            "finite. Lower the learning rate, clip gradients, or check the data.",
            stacklevel=2,
        )
        return None

    def save_last_weights(
        self, model: keras.Model, cycle: int, step: int, epoch: int, logs: dict[str, Any]
    ) -> Snapshot | None:
        """Save the weights that `fit` ends with in mid-cycle, if they are finite and new."""
        self.open(model)
        record = {"cycle": cycle, "step": step, "epoch": epoch, "metrics": _scalars(logs)}

        def write() -> dict[str, Any] | str:
            snapshots, fingerprint = self.manifest.snapshots, weights.inspect(model)[0]
            if any(one.ends_cycle and one.cycle >= cycle for one in snapshots):
                return ""  # A resume has not yet caught up with those, which are worth more.
            if any(one.fingerprint == fingerprint for one in snapshots[-1:]):
                return ""
            return self._write(model, {**record, "ends_cycle": False})

        outcome = self._on_chief(write, reads=model.variables)
        return Snapshot(**outcome) if isinstance(outcome, dict) else None

    def fingerprint(self, model: keras.Model) -> int:
        return self._on_chief(lambda: weights.inspect(model)[0], reads=model.variables)

    @contextlib.contextmanager
    def backing_up(self) -> Iterator[str | None]:
        """A scope for writing a backup, which gives the manifest for that to hold."""
        with self.checkpoints.paused():
            yield self._custody.text if self._is_open else None

    def complete_metrics(self, logs: dict[str, Any]) -> None:
        """Give the newest snapshot the logs of the epoch that it ended."""
        self._on_chief(lambda: self._custody.writer.set_last_metrics(self.manifest, _scalars(logs)))

    def _write(self, model: keras.Model, record: dict[str, Any]) -> dict[str, Any] | str:
        """The snapshot's fields, or the name of a weight that is not finite."""
        fingerprint, broken = weights.inspect(model)
        if broken:
            return broken
        writer, weights_only = self._custody.writer, self._request.save_weights_only
        changed = settings.changes(self.manifest.settings or {}, settings.of(model))
        record = {**record, "fingerprint": fingerprint, "settings": changed or None}
        save = functools.partial(self._save_file, model, weights_only)
        try:
            return vars(writer.add_snapshot(self.manifest, save, weights_only, **record))
        except Exception as error:
            error.add_note(
                f"Snapshot {record['cycle']} could not be saved in '{self._custody.directory}'. "
                "The earlier ones are whole. Mend the cause, and resume the run."
            )
            raise

    def _save_file(self, model: keras.Model, weights_only: bool, path: str) -> None:
        with (
            self.checkpoints.paused(),
            internals.uncompiled(model),
            save_checks.without_lambda_warnings(),
        ):
            if weights_only:
                with lora.keeping_factors(model):
                    model.save_weights(path)
            else:
                model_files.save(model, path, self._is_in_full)

    def record_checkpoint(self, fingerprint: int) -> None:
        if self._is_open and self._custody.processes.is_chief:
            self._custody.writer.add_checkpoint(self.manifest, fingerprint)

    def record_extra_steps(self) -> None:
        if self._is_open and not self.manifest.has_extra_steps:
            self.manifest.has_extra_steps = True
            self._on_chief(lambda: self._custody.writer.write(self.manifest))

    def _check(self, model: keras.Model) -> None:
        """If `fit` builds the model, or its inputs are unknown, this is done again after a step."""

        def check() -> tuple[bool, bool]:
            inputs = self._inputs_to_try(model)
            is_final = model.built and inputs is not None
            return save_checks.check(model, self._request.save_weights_only, inputs), is_final

        if not self._is_checked:
            reads = model.variables if model_files.is_doubtful(model) else []
            self._is_in_full, self._is_checked = self._on_chief(check, reads)

    def _inputs_to_try(self, model: keras.Model) -> Any:
        if signature.is_graph(model):
            return Signature.of_graph(model).inputs
        if self._called:
            return self._called.inputs
        if self.manifest.signature:
            return Signature.from_json(self.manifest.signature).inputs
        guessed = signature.guessed_inputs(model) if model.built else None
        return guessed if guessed and model_files.runs_on(model, guessed) else None

    def _note_call(self, called: Signature) -> None:
        called.with_kinds(output_kinds=self._request.output_kinds)  # Raises at a wrong name.
        self._called = self._called or called

    def _signature(self, model: keras.Model) -> Signature | None:
        if signature.is_graph(model):  # Perhaps only since its first step.
            return Signature.of_graph(model)
        called = self._called
        return called and called.with_activations(
            signature.traced_activations(model, called.inputs)
        )


def _scalars(logs: dict[str, Any]) -> dict[str, float | None]:
    """The logs that are single numbers. JSON has no NaN, so that becomes `None`."""
    numbers = {
        name: float(value)
        for name, value in logs.items()
        if isinstance(value, float | int) or getattr(value, "shape", None) == ()
    }
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}
