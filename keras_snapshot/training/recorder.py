"""Turning the model that is being trained into snapshots in a run directory."""

import contextlib
import json
import math
import warnings
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import architecture, internals, signature
from keras_snapshot.store.manifest import Manifest, Snapshot
from keras_snapshot.store.run_directory import RunDirectory
from keras_snapshot.training import optimizers


class Recorder:
    """Writes the snapshots of one run."""

    def __init__(
        self, directory: RunDirectory, manifest: Manifest, weights_only: bool, output_kinds: Any
    ) -> None:
        self.manifest = manifest
        self._directory = directory
        self._weights_only = weights_only
        self._output_kinds = output_kinds
        self._inputs_seen: list[Any] = []
        self._watch = contextlib.ExitStack()

    def prepare(self, model: keras.Model, changes: contextlib.ExitStack) -> None:
        """Check that `model` can be saved, and describe it or arrange to learn its inputs."""
        if not self._weights_only:
            _check_has_config(model)
        if not signature.is_graph(model) and self.manifest.signature is None:
            changes.enter_context(self._watch)
            self._watch.enter_context(signature.watching_inputs(model, self._inputs_seen))
        self.describe(model)

    def describe(self, model: keras.Model) -> None:
        """Enter the model in the manifest, as soon as its inputs are known."""
        if self.manifest.signature is not None:
            return
        if signature.is_graph(model):
            inputs = signature.declared_inputs(model)
        elif self._inputs_seen:
            inputs = self._inputs_seen[0]
        else:
            return
        self._watch.close()
        self.manifest.architecture = architecture.describe(model)
        found = signature.Signature.read(model, inputs, model.loss, self._output_kinds)
        self.manifest.signature = found.to_json()

    def save(
        self, model: keras.Model, cycle: int, step: int, epoch: int, logs: dict[str, Any]
    ) -> Snapshot | None:
        """Save a snapshot, unless a weight is not finite."""
        self.describe(model)
        self._watch.close()
        self.manifest.architecture = self.manifest.architecture or architecture.describe(model)
        with optimizers.finalized(model), _without_lambda_warnings():
            broken = next((weight for weight in model.weights if not _is_finite(weight)), None)
            if broken is not None:
                warnings.warn(
                    f"Snapshot {cycle} was not saved: at step {step} the weight '{broken.path}' is "
                    "not finite. Lower the learning rate, clip gradients, or check the data.",
                    stacklevel=2,
                )
                return None
            return self._directory.add_snapshot(
                self.manifest,
                model,
                cycle=cycle,
                step=step,
                epoch=epoch,
                metrics=_scalars(logs),
                weights_only=self._weights_only,
            )

    def complete_metrics(self, logs: dict[str, Any]) -> None:
        """Give the newest snapshot the logs of the epoch that it ended."""
        metrics = _scalars(logs)
        if metrics != self.manifest.snapshots[-1].metrics:
            self._directory.set_last_metrics(self.manifest, metrics)


def _check_has_config(model: keras.Model) -> None:
    try:
        with internals.uncompiled(model), _without_lambda_warnings():
            json.dumps(keras.saving.serialize_keras_object(model))
    except Exception as error:
        raise ValueError(
            "SnapshotCheckpoint cannot save this model, because Keras cannot describe it. Give "
            "each custom layer and model a `get_config` method, or pass save_weights_only=True. "
            f"Keras said: {error}"
        ) from error


def _without_lambda_warnings() -> contextlib.ExitStack:
    # Keras would repeat at every snapshot what loading says once, with the fix.
    stack = contextlib.ExitStack()
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", message="The object being serialized includes a `lambda`")
    return stack


def _is_finite(weight: keras.Variable) -> bool:
    return not keras.backend.is_float_dtype(weight.dtype) or bool(np.isfinite(weight.numpy()).all())


def _scalars(logs: dict[str, Any]) -> dict[str, float | None]:
    """The logs that are single numbers. JSON has no NaN, so that becomes `None`."""
    numbers = {
        name: float(value)
        for name, value in logs.items()
        if isinstance(value, float | int) or getattr(value, "shape", None) == ()
    }
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}
