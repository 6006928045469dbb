"""What kind of thing each output of a model is, which decides how members are averaged."""

import dataclasses
from typing import Any

import keras

from keras_snapshot.ground import internals, loss_probes, origins
from keras_snapshot.ground.loss_probes import Loss

KINDS = ("softmax", "sigmoid", "softmax_logits", "sigmoid_logits", "values")

_ACTIVATIONS = {
    keras.activations.softmax: "softmax",
    keras.activations.sigmoid: "sigmoid",
    keras.activations.log_softmax: "softmax_logits",
}
_OPERATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid", "LogSoftmax": "softmax_logits"}


@dataclasses.dataclass(frozen=True)
class Output:
    """One output of a model.

    Attributes:
        kind: `None` while nothing has said what it is.
        axis: Of the classes, for the softmax kinds.
        shape: If it is known. It is not saved.
        is_settled: Whether a loss can no longer change `kind`.
    """

    name: str
    kind: str | None = None
    axis: int = -1
    shape: tuple[int | None, ...] = dataclasses.field(default=(None, 3), compare=False)
    is_settled: bool = dataclasses.field(default=False, compare=False)


def check_kinds(output_kinds: Any) -> Any:
    """Return the `output_kinds` argument, if it names nothing but known kinds."""
    for kind in keras.tree.flatten(output_kinds):
        if kind is not None and kind not in KINDS:
            raise ValueError(
                f"`output_kinds` must be one of {KINDS}, or a list or dict of those with an entry "
                f"for each output. Received: {kind!r}."
            )
    return output_kinds


def with_stated_kinds(outputs: list[Output], output_kinds: Any) -> list[Output]:
    """Apply the `output_kinds` argument, which overrules all else."""
    names = [output.name for output in outputs]
    unknown_name = isinstance(output_kinds, dict) and not set(output_kinds) <= set(names)
    wrong_length = isinstance(output_kinds, list | tuple) and len(output_kinds) != len(names)
    if unknown_name or wrong_length:
        raise ValueError(
            f"`output_kinds` does not match the model, whose outputs are {names}. Use those "
            f"names, or list a kind for each. Received: {output_kinds!r}."
        )
    return [
        dataclasses.replace(output, kind=kind, is_settled=True) if kind else output
        for output, kind in zip(outputs, for_each_output(output_kinds, names), strict=True)
    ]


def with_kinds_of_loss(outputs: list[Output], losses: list[list[Loss]]) -> list[Output]:
    """Settle the kinds by how each output's loss behaves: the first of its `losses` that runs."""

    def settled(output: Output, candidates: list[Loss]) -> Output:
        if output.is_settled or not candidates or output.kind not in (None, "sigmoid"):
            return output
        if output.kind:
            is_value = any(loss_probes.is_distance(one, output.shape) for one in candidates)
            kind = "values" if is_value else "sigmoid"
            return dataclasses.replace(output, kind=kind, is_settled=True)
        for loss in candidates:
            found, axis = loss_probes.kind_of(loss, output.shape)
            if found:
                return dataclasses.replace(output, kind=found, axis=axis, is_settled=True)
        return output

    return [settled(*pair) for pair in zip(outputs, losses, strict=True)]


def kind_of_activation(tensor: keras.KerasTensor) -> tuple[str | None, int]:
    """The kind and class axis that a symbolic output has from its final activation."""
    operation, inputs, index = internals.producer(tensor)
    while isinstance(operation, keras.layers.TimeDistributed):
        operation = operation.layer
    if (graph := internals.graph_of(operation)) is not None:
        return kind_of_activation(graph.outputs[index])
    if not origins.is_library(type(operation).call):  # It may do anything after its activation.
        return None, -1
    activation = getattr(operation, "activation", None)
    if _changes_no_value(operation, activation):
        return kind_of_activation(inputs[0])
    kind = _OPERATIONS.get(type(operation).__name__)
    axis = getattr(operation, "axis", -1) if kind else -1
    if not isinstance(axis, int):  # A softmax over several axes gives no one distribution a row.
        return "values", -1
    return kind or next((_ACTIVATIONS[f] for f in _ACTIVATIONS if f is activation), None), axis


def _changes_no_value(operation: Any, activation: Any) -> bool:
    if isinstance(operation, keras.layers.Activation):
        return activation is keras.activations.linear
    return isinstance(operation, keras.layers.Identity | keras.layers.Dropout) or (
        type(operation).__name__ == "Cast"
    )


def for_each_output(setting: Any, names: list[str]) -> list[Any]:
    """Spread a setting over the outputs: one for all, one each in order, or by name."""
    if not keras.tree.is_nested(setting):
        return [setting] * len(names)
    paths, leaves = (
        zip(*keras.tree.flatten_with_path(setting), strict=True) if setting else ((), ())
    )
    if not isinstance(setting, dict) and len(leaves) == len(names):
        return list(leaves)
    by_name = {name_of_path(path): leaf for path, leaf in zip(paths, leaves, strict=True)}
    return [by_name.get(name) for name in names]


def name_of_path(path: tuple[Any, ...]) -> str:
    """The name of a tensor that has this place in nested inputs or outputs."""
    return "_".join(map(str, path))
