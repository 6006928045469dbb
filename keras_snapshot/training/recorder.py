"""Turning the model that is being trained into snapshots in a run directory."""

import contextlib
import json
import math
import warnings
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import architecture, internals, signature
from keras_snapshot.ground.signature import Signature
from keras_snapshot.store.manifest import Manifest, Snapshot
from keras_snapshot.store.run_directory import RunDirectory
from keras_snapshot.training import optimizers
from keras_snapshot.training.request import Request


class Recorder:
    """Writes the snapshots of one run.

    Whatever the directory held is left alone until the model has shown that it can take a step.
    """

    def __init__(
        self,
        directory: RunDirectory,
        manifest: Manifest,
        earlier: Manifest | None,
        request: Request,
    ) -> None:
        self.manifest = manifest
        self._directory = directory
        self._earlier = earlier
        self._request = request
        self._called: Signature | None = None
        self._watch = contextlib.ExitStack()
        self._is_open = False

    def prepare(self, model: keras.Model, changes: contextlib.ExitStack) -> None:
        """Before the first step, check that `model` can be saved and the directory written."""
        if not self._request.save_weights_only:
            _check_has_config(model)
        if signature.is_graph(model):
            self._note_call(Signature.of_graph(model))
        else:
            changes.enter_context(self._watch)
            self._watch.enter_context(signature.watching_calls(model, self._note_call))
        self._directory.check_writable()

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
        manifest = self.manifest
        manifest.architecture = manifest.architecture or architecture.describe(model)
        if manifest.signature is None and (found := self._signature(model)):
            manifest.signature = found.with_kinds(model.loss, self._request.output_kinds).to_json()
        self._directory.write(manifest)
        if self._earlier:
            self._directory.remove_unlisted(self._earlier, keep=manifest.snapshots)
        self._is_open = True

    def save(
        self, model: keras.Model, cycle: int, step: int, epoch: int, logs: dict[str, Any]
    ) -> Snapshot | None:
        """Save a snapshot, unless a weight is not finite."""
        self.open(model)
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
                weights_only=self._request.save_weights_only,
            )

    def complete_metrics(self, logs: dict[str, Any]) -> None:
        """Give the newest snapshot the logs of the epoch that it ended."""
        metrics = _scalars(logs)
        if metrics != self.manifest.snapshots[-1].metrics:
            self._directory.set_last_metrics(self.manifest, metrics)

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
    if not keras.backend.is_float_dtype(weight.dtype):
        return True
    values = weight.numpy()
    # An attention mask may be kept as a constant with minus infinity in it.
    return bool(np.isfinite(values).all() or (not weight.trainable and (values < np.inf).all()))


def _scalars(logs: dict[str, Any]) -> dict[str, float | None]:
    """The logs that are single numbers. JSON has no NaN, so that becomes `None`."""
    numbers = {
        name: float(value)
        for name, value in logs.items()
        if isinstance(value, float | int) or getattr(value, "shape", None) == ()
    }
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}
