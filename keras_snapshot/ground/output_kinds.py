"""What kind of thing each output of a model is, which decides how members are averaged."""

import dataclasses
import functools
from typing import Any

import keras

from keras_snapshot.ground import internals

KINDS = ("softmax", "sigmoid", "softmax_logits", "sigmoid_logits", "values")

_ACTIVATIONS = {"softmax": "softmax", "sigmoid": "sigmoid", "log_softmax": "softmax_logits"}
_OPERATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid", "LogSoftmax": "softmax_logits"}


@dataclasses.dataclass(frozen=True)
class Output:
    """One output of a model. Its `kind` is `None` while nothing has said what it is."""

    name: str
    kind: str | None = None
    axis: int = -1  # Of the classes, for the softmax kinds.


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
        dataclasses.replace(output, kind=kind or output.kind)
        for output, kind in zip(outputs, for_each_output(output_kinds, names), strict=True)
    ]


def with_kinds_of_loss(outputs: list[Output], loss: Any) -> list[Output]:
    """Fill in the kinds that are still unknown from the loss of each output."""
    losses = for_each_output(loss, [output.name for output in outputs])
    return [
        output if output.kind or own is None else Output(output.name, *_kind_of_loss(own))
        for output, own in zip(outputs, losses, strict=True)
    ]


def kind_of_activation(tensor: keras.KerasTensor) -> tuple[str | None, int]:
    """The kind and class axis that a symbolic output has from its final activation."""
    operation, inputs, index = internals.producer(tensor)
    while isinstance(operation, keras.layers.TimeDistributed):
        operation = operation.layer
    if (graph := internals.graph_of(operation)) is not None:
        return kind_of_activation(graph.outputs[index])
    activation = getattr(getattr(operation, "activation", None), "__name__", "")
    if _changes_no_value(operation, activation):
        return kind_of_activation(inputs[0])
    kind = _OPERATIONS.get(type(operation).__name__)
    axis = getattr(operation, "axis", -1) if kind else -1
    if not isinstance(axis, int):  # A softmax over several axes gives no one distribution a row.
        return "values", -1
    return kind or _ACTIVATIONS.get(activation), axis


def _changes_no_value(operation: Any, activation: str) -> bool:
    if isinstance(operation, keras.layers.Activation):
        return activation == "linear"
    return isinstance(operation, keras.layers.Identity | keras.layers.Dropout) or (
        type(operation).__name__ == "Cast"
    )


def _kind_of_loss(loss: Any) -> tuple[str, int]:
    if isinstance(loss, functools.partial):
        settings, labels = loss.keywords, [getattr(loss.func, "__name__", "")]
    elif isinstance(loss, keras.Loss):
        settings = {**internals.loss_arguments(loss), **vars(loss)}
        labels = [parent.__name__ for parent in type(loss).__mro__]
    else:
        settings, labels = {}, [getattr(loss, "__name__", str(loss))]
    label = " ".join(labels).lower()
    from_logits = bool(settings.get("from_logits"))
    if "binary" in label and (from_logits or "crossentropy" in label):
        return "sigmoid_logits" if from_logits else "sigmoid", -1
    if from_logits or ("categorical" in label and "crossentropy" in label):
        return "softmax_logits" if from_logits else "softmax", settings.get("axis", -1)
    return "values", -1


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
