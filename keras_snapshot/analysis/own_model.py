"""Running the user's own model beside the members, with its outputs in the form of theirs."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.ensemble.wrappers import Stacks
from keras_snapshot.scoring.predictions import as_output, probabilities_of
from keras_snapshot.scoring.signature import Output
from keras_snapshot.utils import arguments
from keras_snapshot.utils.batches import Array


def with_model(ensemble: SnapshotEnsemble, model: Any) -> Callable[[Any], Stacks]:
    """What runs the members and, after them, `model`. Outputs go by name, or else by place."""
    arguments.refuse_keras_2("model", model)
    if not isinstance(model, keras.Model):
        raise ValueError(f"`model` must be the Keras model to compare with. Received: {model!r}.")
    both = ensemble, SnapshotEnsemble([model])

    def run(inputs: Any) -> Stacks:
        outputs, own_outputs = (one.core.signature_for(inputs).outputs for one in both)
        ours, theirs = (one.core.predictor(one).on_batch(inputs) for one in both)
        names, own_names = ([one.name for one in own] for own in (outputs, own_outputs))
        order = list(
            map(own_names.index, names) if set(names) == set(own_names) else range(len(theirs))
        )
        shapes = [values.shape[2:] for values, _ in ours], [theirs[i][0].shape[2:] for i in order]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"`model` must give outputs of the ensemble's shapes, {shapes[0]}, not {shapes[1]}."
            )
        return [
            (np.concatenate([values, _converted(theirs[i][0], own_outputs[i], output)]), mask)
            for (values, mask), output, i in zip(ours, outputs, order, strict=True)
        ]

    return run


def _converted(values: Array, own: Output, wanted: Output) -> Array:
    if not wanted.has_classes or own.kind == wanted.kind:
        return values
    if own.has_classes and own.is_sigmoid == wanted.is_sigmoid:
        return as_output(probabilities_of(values, own)[0], wanted)[None]
    if own.has_classes or not (wanted.is_logits or 0 <= values.min() <= values.max() <= 1):
        raise ValueError(
            f"The output '{wanted.name}' has the kind '{wanted.kind}' in the ensemble, and "
            f"'{own.kind or 'values'}' in `model`. If `model` gives logits, compile it with "
            "its loss."
        )
    return values
