"""An ensemble with its uncertainty about each sample as further outputs."""

from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_snapshot.ensemble.combining import by_member, log_probabilities, widened
from keras_snapshot.ensemble.saving import SavesMembers
from keras_snapshot.scoring.signature import Output, Signature


@keras.saving.register_keras_serializable("keras_snapshot")
class WithUncertainty(SavesMembers):
    """What `SnapshotEnsemble.with_uncertainty` returns."""

    def __init__(self, ensemble: keras.Model, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ensemble, self.core = ensemble, ensemble.core
        self._run_as(ensemble)

    def call(self, inputs: Any, training: bool = False, mask: Any = None) -> Any:
        results, shares = self.core.results(inputs, training, mask), self.core.active_shares
        combined = keras.tree.flatten(self.core.combine(inputs, results))
        outputs = self.core.signature_for(inputs).outputs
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

    def _exported_signature(self, known: Signature) -> Signature:
        return Signature(known.inputs, outputs=[])  # They have the names of their keys.

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "ensemble": keras.saving.serialize_keras_object(self.ensemble)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(keras.saving.deserialize_keras_object(config["ensemble"]), name=config["name"])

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
    if not output.has_classes:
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
