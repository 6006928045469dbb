"""An ensemble with its uncertainty about each sample as further outputs."""

import os
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_snapshot.ground import internals, probabilities
from keras_snapshot.ground.backend.distribution import readable_everywhere
from keras_snapshot.ground.output_kinds import Output
from keras_snapshot.ground.signature import Signature
from keras_snapshot.models import export, saving
from keras_snapshot.models.combining import by_member, log_probabilities, widened


@keras.saving.register_keras_serializable("keras_snapshot")
class WithUncertainty(saving.SavesMembers):
    """What `SnapshotEnsemble.with_uncertainty` returns."""

    def __init__(self, ensemble: keras.Model, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        internals.pass_inputs_through(self)
        self.ensemble = ensemble
        self.supports_masking = True
        self.built = True
        self.run_eagerly, self.jit_compile = ensemble.run_eagerly, ensemble.jit_compile

    def call(self, inputs: Any, training: bool = False, mask: Any = None) -> Any:
        results, shares = self.ensemble._run_members(inputs, training, mask)
        combined = keras.tree.flatten(self.ensemble._combined(inputs, results, shares))
        outputs = self.ensemble._notes.signature.outputs
        answer = {output.name: value for output, value in zip(outputs, combined, strict=True)}
        by_output = zip(*map(keras.tree.flatten, results), strict=True)
        for output, values, value in zip(outputs, by_output, combined, strict=True):
            prefix = f"{output.name}_" if len(outputs) > 1 else ""
            for name, measure in _measures(list(values), value, shares, output).items():
                if prefix + name in answer:
                    raise ValueError(
                        f"The model has an output named '{prefix + name}', which is the name of "
                        "a measure of uncertainty. Rename that output."
                    )
                answer[prefix + name] = measure
        return answer

    def predict_step(self, *args: Any) -> Any:
        return readable_everywhere(super().predict_step(*args))

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return None  # The predictions already have the masks that the members gave them.

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: list[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """As for the ensemble. The outputs have the names of their keys."""
        known = Signature(self.ensemble._signature_to_export(input_signature).inputs, outputs=[])
        export.write(self, known, filepath, format, verbose, input_signature, kwargs)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "ensemble": keras.saving.serialize_keras_object(self.ensemble)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(keras.saving.deserialize_keras_object(config["ensemble"]), name=config["name"])

    def _holder(self) -> Any:
        return self.ensemble

    def get_build_config(self) -> None:
        return None  # The ensemble builds itself, and this model adds no weights.


def _measures(
    values: list[Any], combined: Any, shares: Sequence[float], output: Output
) -> dict[str, Any]:
    """The uncertainty of one output, from the members' `values` and the ensemble's."""

    def mean(stacked: Any) -> Any:
        return ops.sum(stacked * by_member(shares, stacked, stacked.dtype), axis=0)

    if not keras.backend.is_float_dtype(combined.dtype):
        return {"disagreement": mean(ops.cast(ops.stack(values) != combined, "float32"))}
    if not probabilities.has_classes(output):
        stacked = widened(ops.stack(values))
        return {"spread": ops.sqrt(mean(ops.square(stacked - mean(stacked))))}
    members = ops.stack([log_probabilities(value, output) for value in values])
    ensemble = log_probabilities(combined, output)
    pooled = ops.logsumexp(members + ops.log(by_member(shares, members, members.dtype)), axis=0)
    # The mean divergence from the pool. As a difference of entropies it would lose its digits.
    information = mean(ops.sum(ops.exp(members) * (members - pooled), axis=-1))
    dissent = ops.not_equal(ops.argmax(members, axis=-1), ops.argmax(ensemble, axis=-1))
    return {
        "entropy": -ops.sum(ops.exp(ensemble) * ensemble, axis=-1),
        "mutual_information": ops.relu(information),
        "disagreement": mean(ops.cast(dissent, members.dtype)),
    }
