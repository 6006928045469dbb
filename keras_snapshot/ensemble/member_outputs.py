"""Running the members over a pass of data, for tuning and analysis."""

import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.ensemble.wrappers import Stacks
from keras_snapshot.scoring import labels, loss_probes
from keras_snapshot.scoring.keras_metrics import KerasMetrics
from keras_snapshot.scoring.metrics import OwnLoss
from keras_snapshot.scoring.predictions import MemberOutputs
from keras_snapshot.scoring.signature import Output, for_each_output
from keras_snapshot.utils import objectives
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


def own_loss(ensemble: SnapshotEnsemble, batch: MemberOutputs, is_asked: bool) -> OwnLoss | None:
    """The compiled loss of a batch's output, if that `is_asked` for or no usual score will do.

    None does for real values under a loss that is no plain distance, such as that of quantiles.
    """
    loss = _for_output(ensemble, ensemble.core.loss, batch.output)
    if (function := objectives.as_function(loss)) is None:
        return None
    shape = batch.values.shape[1:]
    if is_asked or not (batch.output.has_classes or loss_probes.is_symmetric(function, shape)):
        return OwnLoss(loss)
    return None


def compiled_metrics(ensemble: SnapshotEnsemble, output: Output) -> KerasMetrics | None:
    """Those that the ensemble has for this output."""
    given = objectives.of_model(ensemble)
    each = [_for_output(ensemble, given.get(key), output) for key in objectives.METRICS]
    lists = [list(filter(None, keras.tree.flatten(one))) or None for one in each]
    return KerasMetrics(lists[0], lists[1]) if any(lists) else None


def _for_output(ensemble: SnapshotEnsemble, setting: Any, output: Output) -> Any:
    """One output's part of an argument of `compile`."""
    assert ensemble.core.signature is not None
    names = [one.name for one in ensemble.core.signature.outputs]
    if names[1:] and isinstance(setting, list | tuple) and len(setting) == len(names):
        setting = dict(zip(names, setting, strict=True))
    if isinstance(setting, dict) and output.name in setting:
        return setting[output.name]
    if not names[1:] and isinstance(setting, list | tuple) and len(setting) > 1:
        return setting
    return for_each_output(setting, names)[names.index(output.name)]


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
