"""Running the members over a pass of data, for tuning and analysis."""

import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.ensemble.wrappers import Stacks
from keras_snapshot.scoring import labels
from keras_snapshot.scoring.predictions import MemberOutputs
from keras_snapshot.scoring.signature import Output
from keras_snapshot.utils.batches import Batch, read_batches


def batches_for(
    ensemble: SnapshotEnsemble, x: Any, y: Any, sample_weight: Any, *args: Any, **kwargs: Any
) -> Iterator[Batch]:
    """As `read_batches`, with any raw text as the members' tokens."""
    data = x, y, sample_weight
    if isinstance(ensemble, SnapshotEnsemble):
        data = ensemble.core.tokenized(*data)
    return read_batches(*data, *args, **kwargs)


def outputs_of_members(
    ensemble: SnapshotEnsemble,
    batches: Iterable[Batch],
    caller: str,
    *,
    output: str | int | None = None,
    needs_labels: bool = True,
    needs_classes: bool = False,
    run: Callable[[Any], Stacks] | None = None,
) -> Iterator[MemberOutputs]:
    """For each batch, one output of every member, with that output's labels and weights.

    Args:
        ensemble: Whose members to run, each through its view. Those of weight 0 run too.
        batches: From `batches_for`.
        caller: The public function, for messages.
        output: The output's name or place. It may be left out if only one would do.
        needs_labels: Whether data without labels is an error.
        needs_classes: Whether an output without class probabilities is an error.
        run: What to run on a batch's inputs, in place of the members.
    """
    check_is_ensemble(ensemble, caller)
    ignored = None
    for batch in batches:
        if needs_labels and batch.labels is None:
            raise ValueError(
                f"`{caller}` needs labels. Pass them as `y`, or pass a dataset of "
                "(inputs, labels) batches."
            )
        outputs = ensemble.core.signature_for(batch.inputs).outputs
        names = [one.name for one in outputs]
        index = _chosen(outputs, output, caller, needs_classes)
        values, mask = (run or ensemble.core.predictor(ensemble).on_batch)(batch.inputs)[index]
        if "float" not in values.dtype.name:
            raise ValueError(
                f"`{caller}` needs class probabilities or real values, but the output "
                f"'{names[index]}' is of type {values.dtype}. Use an output of scores."
            )
        own_labels = labels.of_output("labels", batch.labels, names, index)
        ignored = ignored or ensemble.core.ignored_labels(index)
        yield MemberOutputs(
            outputs[index],
            values,
            own_labels,
            labels.of_output("sample weights", batch.weights, names, index),
            mask,
            ignored.among(own_labels, values.shape[1:]),
        )


def check_is_ensemble(ensemble: Any, caller: str) -> None:
    if not isinstance(ensemble, SnapshotEnsemble):
        raise ValueError(
            f"`{caller}` takes a SnapshotEnsemble. Received: {ensemble!r}. Make one with "
            "SnapshotEnsemble.from_directory(directory) or SnapshotEnsemble(models)."
        )


def _chosen(outputs: list[Output], choice: Any, caller: str, needs_classes: bool) -> int:
    names = [output.name for output in outputs]
    if choice is None:
        asked = list(range(len(names)))
    elif choice in names:
        asked = [names.index(choice)]
    elif isinstance(choice, numbers.Integral) and -len(names) <= int(choice) < len(names):
        asked = [int(choice) % len(names)]
    else:
        raise ValueError(f"`output` must be one of {names}, or its index. Received: {choice!r}.")
    suited = [i for i in asked if not needs_classes or outputs[i].has_classes]
    if not suited:
        raise ValueError(
            f"`{caller}` needs class probabilities or logits, but finds plain values in "
            f"{[names[i] for i in asked]}. If they are logits, make the ensemble with "
            'output_kinds="softmax_logits" or "sigmoid_logits".'
        )
    if len(suited) > 1:
        raise ValueError(
            f"`{caller}` works on one output, and the ensemble has {[names[i] for i in suited]}. "
            "Name one with `output=`."
        )
    return suited[0]
