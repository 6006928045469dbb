"""A model's inputs and outputs, and the kind of each output, which decides how it is averaged."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras

from keras_snapshot.compat import layer_utils, origins, trainer_utils
from keras_snapshot.compat.private import patched
from keras_snapshot.scoring import loss_probes
from keras_snapshot.scoring.loss_probes import Loss
from keras_snapshot.utils import input_specs, objectives
from keras_snapshot.utils.input_specs import Input

KINDS = ("softmax", "sigmoid", "softmax_logits", "sigmoid_logits", "values")

_ACTIVATIONS = {
    keras.activations.softmax: "softmax",
    keras.activations.sigmoid: "sigmoid",
    keras.activations.log_softmax: "softmax_logits",
}
_OPERATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid", "LogSoftmax": "softmax_logits"}

_VOCABULARY = 4096

Activations = list[tuple[str | None, int]]  # For each output, its kind and the axis of its classes.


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

    @property
    def has_classes(self) -> bool:
        return self.kind not in (None, "values")

    @property
    def is_vocabulary(self) -> bool:
        """Whether it gives thousands of classes at each place of a sequence."""
        is_softmax = self.has_classes and not self.is_sigmoid and self.axis == -1
        return is_softmax and len(self.shape) > 2 and (self.shape[-1] or 0) >= _VOCABULARY

    @property
    def is_sigmoid(self) -> bool:
        return self.kind in ("sigmoid", "sigmoid_logits")

    @property
    def is_logits(self) -> bool:
        return self.kind in ("softmax_logits", "sigmoid_logits")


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
    operation, inputs, index = layer_utils.producer(tensor)
    while isinstance(operation, keras.layers.TimeDistributed):
        operation = operation.layer
    if (graph := layer_utils.graph_of(operation)) is not None:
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
    by_name = {
        input_specs.name_of_path(path): leaf for path, leaf in zip(paths, leaves, strict=True)
    }
    return [by_name.get(name) for name in names]


@dataclasses.dataclass(frozen=True)
class Signature:
    """`inputs` is nested as the model takes them; `outputs` is in flattened order."""

    inputs: Any
    outputs: list[Output]

    @classmethod
    def of_graph(cls, model: keras.Model) -> Self:
        """Describe a model for which `is_graph` holds."""
        graph = layer_utils.graph_of(model)
        inputs = input_specs.guessed_inputs(model)
        outputs = _outputs(graph.output, input_specs.layer_name)
        return cls(inputs, outputs).with_activations(_activations(graph.output))

    @classmethod
    def of_call(cls, inputs: Any, outputs: Any) -> Self:
        """Describe a subclassed model by the tensors of one call."""
        return cls(
            input_specs.describe_inputs(inputs),
            _outputs(outputs, lambda index, _: f"output_{index}"),
        )

    def with_activations(self, activations: Activations | None) -> Self:
        if activations is None or len(activations) != len(self.outputs):
            return self
        pairs = zip(self.outputs, activations, strict=True)
        outputs = [dataclasses.replace(one, kind=kind, axis=axis) for one, (kind, axis) in pairs]
        return type(self)(self.inputs, outputs)

    def with_kinds(self, model: Any = None, loss: Any = None, output_kinds: Any = None) -> Self:
        """Take the kinds of `output_kinds`, and settle the others by `loss`.

        If `model` has a `compute_loss` of its own, that comes first.
        """
        stated = with_stated_kinds(self.outputs, output_kinds)
        # Where an output has several axes, only the loss can say which holds the classes.
        asked = [
            one if one.shape[2:] else own for one, own in zip(self.outputs, stated, strict=True)
        ]
        outputs = with_kinds_of_loss(asked, self.losses(model, loss))
        return type(self)(self.inputs, with_stated_kinds(outputs, output_kinds))

    def losses(self, model: Any, loss: Any) -> list[list[Loss]]:
        """For each output, the functions of labels and predictions that may be its loss."""
        each = for_each_output(loss, [output.name for output in self.outputs])
        given = [objectives.as_function(one) for one in each]
        found = [[] if one is None else [one] for one in given]

        def own_method(y: Any, y_pred: Any) -> Any:
            with trainer_utils.with_loss(model, given[0]):
                x = input_specs.example(self.inputs, len(y_pred))
                return trainer_utils.compute_loss(model, x, y, y_pred, None, False)

        if len(found) == 1 and origins.overrides(model, "compute_loss"):
            found[0].insert(0, own_method)
        return found

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": objectives.nest_to_json(self.inputs, dataclasses.asdict),
            "outputs": [{"name": o.name, "kind": o.kind, "axis": o.axis} for o in self.outputs],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        inputs = objectives.nest_from_json(
            data["inputs"], lambda leaf: Input(leaf["name"], tuple(leaf["shape"]), leaf["dtype"])
        )
        outputs = [Output(**one, is_settled=bool(one["kind"])) for one in data["outputs"]]
        return cls(inputs, outputs)


def traced_activations(model: keras.Model, inputs: Any) -> Activations | None:
    """The final activations of a subclassed model, if its `call` can run on symbolic tensors."""
    try:
        tensors = input_specs.placeholders(inputs)
        with keras.StatelessScope():
            return _activations(model.call(tensors, **layer_utils.call_arguments(model)))
    except Exception:  # It may need real tensors. Then the loss says what the outputs are.
        return None


@contextlib.contextmanager
def watching_calls(model: keras.Model, report: Callable[[Signature], None]) -> Iterator[None]:
    """Report the signature of each call of a subclassed model."""
    call = model.call

    @functools.wraps(call)
    def watched(*args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        report(Signature.of_call([*args, *kwargs.values()][0], outputs))
        return outputs

    with patched(model, call=watched):
        yield


def _activations(tensors: Any) -> Activations:
    return [kind_of_activation(tensor) for tensor in keras.tree.flatten(tensors)]


def _outputs(tensors: Any, default: Callable[[int, Any], str]) -> list[Output]:
    shapes = [getattr(one, "shape", ()) for one in keras.tree.flatten(tensors)]
    known = [tuple(side if isinstance(side, int) else None for side in one or ()) for one in shapes]
    return [
        Output(name, shape=one)
        for name, one in zip(input_specs.names_of(tensors, default), known, strict=True)
    ]
