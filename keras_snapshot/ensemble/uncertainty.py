"""An ensemble with its uncertainty about each sample as further outputs."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_snapshot.ensemble.combining import by_member, log_mean, log_probabilities, widened
from keras_snapshot.ensemble.saving import SavesMembers
from keras_snapshot.scoring.signature import Output, Signature


class WithMeasures(SavesMembers):
    """Gives a dict of an ensemble's outputs, and of what a subclass measures for each."""

    def __init__(self, ensemble: keras.Model, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ensemble, self.core = ensemble, ensemble.core
        self._run_as(ensemble)

    def call(self, inputs: Any, training: bool = False, mask: Any = None) -> Any:
        results = self.core.results(inputs, training, mask)
        combined = keras.tree.flatten(self.core.combine(inputs, results))
        outputs = self.core.signature_for(inputs).outputs
        answer = {output.name: value for output, value in zip(outputs, combined, strict=True)}
        by_output = zip(*map(keras.tree.flatten, results), strict=True)
        for output, values, value in zip(outputs, by_output, combined, strict=True):
            prefix = f"{output.name}_" if len(outputs) > 1 else ""
            for name, measure in self._measures(list(values), value, output, inputs).items():
                if prefix + name in answer:
                    raise ValueError(
                        f"The model has an output named '{prefix + name}', which is the name of "
                        "a measure of uncertainty. Rename that output."
                    )
                answer[prefix + name] = measure
        return answer

    def _measures(self, values: list[Any], combined: Any, output: Output, inputs: Any) -> Any:
        """A dict for one output, from the members' `values` and the ensemble's."""
        raise NotImplementedError

    def _exported_signature(self, known: Signature) -> Signature:
        return Signature(known.inputs, outputs=[])  # They have the names of their keys.

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "ensemble": keras.saving.serialize_keras_object(self.ensemble)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        return cls(keras.saving.deserialize_keras_object(config.pop("ensemble")), **config)

    def get_build_config(self) -> None:
        return None  # The ensemble builds itself, and this model adds no weights.


@keras.saving.register_keras_serializable("keras_snapshot")
class WithUncertainty(WithMeasures):
    """What `SnapshotEnsemble.with_uncertainty` returns."""

    def _measures(self, values: list[Any], combined: Any, output: Output, inputs: Any) -> Any:
        return _uncertainty(values, combined, self.core.active_shares, output)


def spread_of(values: list[Any], shares: Sequence[float]) -> Any:
    """The standard deviation of the members' real `values`."""
    stacked = widened(ops.stack(values))
    return ops.sqrt(_mean(shares, ops.square(stacked - _mean(shares, stacked))))


def _mean(shares: Sequence[float], stacked: Any) -> Any:
    return ops.sum(stacked * by_member(shares, stacked, stacked.dtype), axis=0)


def _uncertainty(
    values: list[Any], combined: Any, shares: Sequence[float], output: Output
) -> dict[str, Any]:
    mean = functools.partial(_mean, shares)
    if not keras.backend.is_float_dtype(combined.dtype):
        return {"disagreement": mean(ops.cast(ops.stack(values) != combined, "float32"))}
    if not output.has_classes:
        return {"spread": spread_of(values, shares)}
    members = ops.stack([log_probabilities(value, output) for value in values])
    ensemble = log_probabilities(combined, output)
    pooled = log_mean(members, shares)
    # The mean divergence from the pool. As a difference of entropies it would lose its digits.
    information = mean(ops.sum(ops.exp(members) * (members - pooled), axis=-1))
    dissent = ops.not_equal(ops.argmax(members, axis=-1), ops.argmax(ensemble, axis=-1))
    return {
        "entropy": -ops.sum(ops.exp(ensemble) * ensemble, axis=-1),
        "mutual_information": ops.relu(information),
        "disagreement": mean(ops.cast(dissent, members.dtype)),
    }
