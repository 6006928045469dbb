"""The loss on the straight line between two members' weights."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.analysis.intervals import PairedMeans
from keras_snapshot.compat import layer_utils
from keras_snapshot.compat.layer_utils import stateless_scope
from keras_snapshot.ensemble.member_outputs import outputs_of_members, own_loss
from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.ensemble.wrappers import MemberPredictor, Stacks
from keras_snapshot.scoring import scores
from keras_snapshot.scoring.metrics import chunks_of
from keras_snapshot.scoring.predictions import predictions_of
from keras_snapshot.utils import comparing, lora
from keras_snapshot.utils.batches import Array, Batch, rows_in
from keras_snapshot.utils.lora import Adapter


def scores_on_line(
    ensemble: SnapshotEnsemble,
    ends: Sequence[int],
    positions: Array,
    batches: Iterable[Batch],
    output: str,
    metric: str | None,
) -> tuple[str, PairedMeans]:
    """The score's name, and its value at each position: 0 is one member, and 1 the other."""
    members = [ensemble.members[index] for index in ends]
    shapes = [sorted(tuple(weight.shape) for weight in member.weights) for member in members]
    if shapes[0] != shapes[1] or any(
        a.shape != b.shape for a, b in comparing.matched_weights(members)
    ):
        raise ValueError(
            f"Members {ends[0]} and {ends[1]} have weights of different shapes, so no line joins "
            "them. Choose two of one architecture with `members=`."
        )
    for pair in zip(*map(layer_utils.all_layers, members), strict=False):
        if comparing.differ_in_integers(pair) or (
            pair[0].quantization_mode and lora.adapter_of(pair[0])
        ):
            raise ValueError(
                f"'{pair[0].name}' is quantized and differs between the members, so it cannot "
                "hold the weights between theirs. Plot members that are not quantized."
            )
    model = MemberPredictor(ensemble, lambda inputs: [_between(*members, *inputs)])

    def run(inputs: Any) -> Stacks:
        rows = rows_in(inputs)
        each = [model.on_batch((inputs, np.full(rows, at, "float32"))) for at in positions]
        return [
            (np.concatenate([values for values, _ in own]), own[0][1])
            for own in zip(*each, strict=True)
        ]

    outputs = outputs_of_members(ensemble, batches, "plot_interpolation", output=output, run=run)
    first = next(outputs)
    outputs, found = itertools.chain([first], outputs), PairedMeans()
    if metric == "loss" and (loss := own_loss(ensemble, first, is_asked=True)):
        for chunk in chunks_of(outputs):
            found.add(*loss.by_slice(chunk, chunk.values))
        return "loss", found
    metric = scores.chosen(metric, first.output)
    score = scores.for_output(first.output)[metric]
    for part in predictions_of(outputs):
        each = [(score(one, part.targets) * part.weights).sum(axis=-1) for one in part.values]
        found.add(np.array(each), part.weights.sum(axis=-1))
    return metric, found


def _between(start: keras.Model, end: keras.Model, inputs: Any, positions: Any) -> Any:
    """The outputs at a position on the line. This neither copies a member nor writes to one."""
    ends = {
        id(own): (layer_utils.uncast(own), layer_utils.uncast(other))
        for own, other in comparing.matched_weights([start, end])
        if own is not other and keras.backend.is_float_dtype(own.dtype)
    }
    # The line joins the kernels that LoRA gives, and not its factors.
    for one, other in zip(lora.adapters(start), lora.adapters(end), strict=True):
        ends[id(one.base)] = _merged(one), _merged(other)
        ends[id(one.b)] = (ops.zeros(one.b.shape),) * 2
    # A constant may be infinite.
    values = {
        key: ops.where(ops.equal(a, b), a, a + (b - a) * ops.cast(positions[0], a.dtype))
        for key, (a, b) in ends.items()
    }
    with stateless_scope([start], values):
        return start(inputs, **layer_utils.call_arguments(start))


def _merged(adapter: Adapter) -> Any:
    base, a, b = map(layer_utils.uncast, (adapter.base, adapter.a, adapter.b))
    return base + ops.cast(adapter.scale * ops.matmul(a, b), base.dtype)
