"""Turning the model that is being trained into snapshots in a run directory."""

import contextlib
import math
import warnings
from typing import Any

import keras

from keras_snapshot.ground import architecture, signature, weights
from keras_snapshot.ground.signature import Signature
from keras_snapshot.store.manifest import Manifest, Snapshot
from keras_snapshot.training import optimizers, save_checks
from keras_snapshot.training.custody import Custody
from keras_snapshot.training.request import Request


class Recorder:
    """Writes the snapshots of one run. Only the chief's `manifest` follows what is written.

    Whatever the directory held is left alone until the model has shown that it can take a step.
    """

    def __init__(self, custody: Custody, manifest: Manifest, request: Request) -> None:
        self.manifest = manifest
        self._custody = custody
        self._on_chief = custody.processes.on_chief
        self._request = request
        self._called: Signature | None = None
        self._watch = contextlib.ExitStack()
        self._is_open = self._is_checked = False

    def prepare(self, model: keras.Model, changes: contextlib.ExitStack) -> None:
        """Before the first step, check that `model` can be saved."""
        self._check(model)
        if signature.is_graph(model):
            self._note_call(Signature.of_graph(model))
        else:
            changes.enter_context(self._watch)
            self._watch.enter_context(signature.watching_calls(model, self._note_call))

    def open(self, model: keras.Model) -> None:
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
        if manifest.signature is None and (found := self._signature(model)):
            manifest.signature = found.with_kinds(model.loss, self._request.output_kinds).to_json()
        missing = self._on_chief(lambda: custody.writer.open(manifest, custody.earlier))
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
        """Save a snapshot, unless a weight is not finite."""
        self.open(model)
        record = {"cycle": cycle, "step": step, "epoch": epoch, "metrics": _scalars(logs)}
        with optimizers.finalized(model), save_checks.without_lambda_warnings():
            outcome = self._on_chief(lambda: self._write(model, record), reads=model.variables)
        if isinstance(outcome, dict):
            return Snapshot(**outcome)
        warnings.warn(
            f"Snapshot {cycle} was not saved: at step {step} the weight '{outcome}' is not "
            "finite. Lower the learning rate, clip gradients, or check the data.",
            stacklevel=2,
        )
        return None

    def complete_metrics(self, logs: dict[str, Any]) -> None:
        """Give the newest snapshot the logs of the epoch that it ended."""
        self._on_chief(lambda: self._custody.writer.set_last_metrics(self.manifest, _scalars(logs)))

    def _write(self, model: keras.Model, record: dict[str, Any]) -> dict[str, Any] | str:
        """The snapshot's fields, or the name of a weight that is not finite."""
        fingerprint, broken = weights.inspect(model.weights)
        if broken:
            return broken
        writer, weights_only = self._custody.writer, self._request.save_weights_only
        try:
            return vars(
                writer.add_snapshot(
                    self.manifest, model, weights_only, fingerprint=fingerprint, **record
                )
            )
        except Exception as error:
            error.add_note(
                f"Snapshot {record['cycle']} could not be saved in '{self._custody.directory}'. "
                "The earlier ones are whole. Mend the cause, and resume the run."
            )
            raise

    def _check(self, model: keras.Model) -> None:
        if not self._is_checked:
            weights_only = self._request.save_weights_only
            self._on_chief(
                lambda: save_checks.check(model, weights_only), save_checks.own_state(model)
            )
            self._is_checked = model.built  # Otherwise `fit` builds it, in the first step.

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
