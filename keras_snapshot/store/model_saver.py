"""Finding out how a model can be saved, describing it for the manifest, and saving it."""

import contextlib
import warnings
from typing import Any

import keras

from keras_snapshot.compat import layer_utils, trainer_utils
from keras_snapshot.compat.distribution import Processes
from keras_snapshot.scoring.signature import (
    Signature,
    traced_activations,
    watching_calls,
)
from keras_snapshot.store.manifest import Manifest
from keras_snapshot.utils import (
    comparing,
    copying,
    frozen,
    input_specs,
    lora,
    model_files,
    objectives,
    reloading,
    settings,
    trials,
)


def inspect_changing(model: keras.Model, with_digest: bool = False) -> comparing.Inspection:
    """Look at the weights, in a time that hardly grows with those that are frozen."""
    return comparing.inspect_weights(model, with_digest, frozen.frozen_ids(model))


class ModelSaver:
    """Saves the models of one run, in the form that a trial has shown to reload."""

    def __init__(self, weights_only: bool, output_kinds: Any) -> None:
        self.weights_only, self._output_kinds = weights_only, output_kinds
        self._called: Signature | None = None
        self._is_checked = self._is_in_full = False

    def watching(self, model: keras.Model) -> contextlib.AbstractContextManager[None]:
        """A scope in which a call of a subclassed model shows its inputs and outputs."""
        if not layer_utils.is_graph(model):
            return watching_calls(model, self._note_call)
        self._note_call(Signature.of_graph(model))
        return contextlib.nullcontext()

    def observe(self, model: keras.Model, batch: Any) -> None:
        """Call a subclassed model on `batch`, or on made-up floats, and change no variable."""
        if self._called is None and batch is None and not self._inputs(model, None):
            raise ValueError(
                f"SnapshotWriter cannot tell what inputs '{model.name}' takes. Call the model "
                "once, and pass a batch of its inputs as `inputs=`."
            )

        def call() -> None:
            given = input_specs.example(self._inputs(model, None)) if batch is None else batch
            with keras.StatelessScope():
                tensors = input_specs.map_inputs(keras.ops.convert_to_tensor, given)
                model(tensors, **layer_utils.call_arguments(model))

        with self.watching(model):
            if self._called is None:
                trials.run_isolated(call, model)

    def check(self, model: keras.Model, manifest: Manifest | None, processes: Processes) -> None:
        """Raise unless `model` can be saved. Until its inputs are known, each call tries again."""

        def check() -> tuple[bool, bool]:
            inputs = self._inputs(model, manifest)
            in_full = reloading.check_can_save(model, self.weights_only, inputs)
            return in_full, model.built and inputs is not None

        if not self._is_checked:
            reads = model.variables if reloading.needs_reload_check(model) else []
            self._is_in_full, self._is_checked = processes.on_chief(check, reads)

    def describe(self, model: keras.Model, manifest: Manifest) -> None:
        """Fill in what `manifest` does not yet say of the model."""
        manifest.architecture = manifest.architecture or comparing.describe(model)
        if not manifest.snapshots:
            manifest.dtype_policy, manifest.settings = copying.policy_of(model), settings.of(model)
        is_open = manifest.signature is None
        if manifest.plan is None and manifest.signature:  # A resumed loop may say more than before.
            manifest.objectives = manifest.objectives or objectives.to_json(
                objectives.of_model(model)
            )
            kinds = [one.kind for one in Signature.from_json(manifest.signature).outputs]
            is_open = self._output_kinds is not None or not any(kinds)
        if is_open and (found := self._signature(model)):
            loss = model.loss if model.compiled else None
            manifest.signature = found.with_kinds(model, loss, self._output_kinds).to_json()

    @property
    def suffix(self) -> str:
        return ".weights.h5" if self.weights_only else ".keras"

    def save_shared(self, model: keras.Model, path: str) -> None:
        with lora.without_factors(model):
            self.save(model, path)

    def save(self, model: keras.Model, path: str) -> None:
        with trainer_utils.uncompiled(model), warnings.catch_warnings():
            # Keras would repeat at every snapshot what loading says once, with the fix.
            warnings.filterwarnings("ignore", "The object being serialized includes a `lambda`")
            if path.endswith(".weights.h5"):
                with lora.keeping_factors(model):
                    model.save_weights(path)
            else:
                model_files.save(model, path, self._is_in_full)

    def _inputs(self, model: keras.Model, manifest: Manifest | None) -> Any:
        if layer_utils.is_graph(model):
            return input_specs.guessed_inputs(model)
        if self._called:
            return self._called.inputs
        if manifest and manifest.signature:
            return Signature.from_json(manifest.signature).inputs
        guessed = input_specs.guessed_inputs(model) if model.built else None
        return guessed if guessed and reloading.runs_on(model, guessed) else None

    def _note_call(self, called: Signature) -> None:
        called.with_kinds(output_kinds=self._output_kinds)  # Raises at a wrong name.
        self._called = self._called or called

    def _signature(self, model: keras.Model) -> Signature | None:
        if layer_utils.is_graph(model):  # Perhaps only since its first step.
            return Signature.of_graph(model)
        called = self._called
        return called and called.with_activations(traced_activations(model, called.inputs))
