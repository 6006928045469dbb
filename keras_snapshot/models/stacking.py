"""Running members of one shape as a single vectorised pass over their stacked weights."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_snapshot.ground import (
    architecture,
    backend,
    graphs,
    internals,
    likeness,
    origins,
    settings,
    weights,
)
from keras_snapshot.ground.backend import execution
from keras_snapshot.models import dataflow
from keras_snapshot.models.dataflow import Path, Values

_ASSUMED_ROWS, _ASSUMED_SIDE = 32, 256  # For axes of unknown length.

# They loop, keep state, or run code of the user's.
_UNSUITED = layers.RNN | layers.Bidirectional | layers.Lambda | layers.SpectralNormalization


class CannotStackError(ValueError):
    """The members differ in more than their weights."""


class Stack:
    """The `heads` of members that differ in nothing but their weights.

    Attributes:
        columns: For each weight that the members do not share, each member's. The last member's
            layers do the work.
    """

    def __init__(self, heads: list[Path]) -> None:
        self._head, self._count = heads[-1], len(heads)
        outline = _outline(self._head)
        if any(_outline(head) != outline for head in heads[:-1]):
            raise CannotStackError("their layers, or the layers' settings, differ")
        columns: dict[int, list[keras.Variable]] = {}
        for steps in zip(*(head.steps for head in heads), strict=True):
            for column in _columns([step.operation for step in steps]):
                known = columns.setdefault(id(column[-1]), column)
                if list(map(id, known)) != list(map(id, column)):
                    raise CannotStackError("they reuse their layers in different ways")
        self.columns = [one for one in columns.values() if len(set(map(id, one))) > 1]
        self._layers = [
            inner
            for step in self._head.steps
            if isinstance(step.operation, keras.Layer)
            for inner in internals.all_layers(step.operation)
        ]

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether the members draw random numbers, which in one pass would be the same for all."""
        return any(step.is_random() for step in self._head.steps)

    def wins(self, rows: int | None, limits: tuple[int, int]) -> bool:
        """Whether stacking is safe, and within the `stacking_limits` for a batch of `rows`."""
        if rows is None and not execution.on_accelerator():
            return False
        size, widest = self._sizes
        return size <= limits[0] and (rows or _ASSUMED_ROWS) * widest <= limits[1]

    @functools.cached_property
    def _sizes(self) -> tuple[float, float]:
        """All members' weights, and their widest row. They are infinite where it is unsafe."""
        operations = [step.operation for step in self._head.steps if step.operation is not None]
        if not (self.columns and all(map(_is_known_to_stack, operations + self._layers))):
            return math.inf, math.inf
        size = sum(math.prod(column[0].shape) for column in self.columns)
        return size * self._count, max(map(_width, self._layers)) * self._count

    def run(self, shared: Values, own: Sequence[Values], stacks: list[Any] | None) -> list[Any]:
        """Each member's outputs.

        Args:
            shared: The values that all members start from.
            own: Those that each member has to itself, if any.
            stacks: The stacked `columns`, if they are at hand.
        """
        if stacks is None:
            stacks = [ops.stack(list(map(graphs.uncast, column))) for column in self.columns]
        varied = [column[-1] for column in self.columns]
        inputs = [ops.stack(each) for each in zip(*map(_tensors, own), strict=True)]
        if not (stacks or inputs):
            return [self._head.run({**shared, **(own[-1] if own else {})})] * self._count
        nest: list[Any] = []

        def one_member(mapped: list[Any]) -> list[dict[str, Any]]:
            values = dict(shared)
            if own:
                rest = iter(mapped[len(varied) :])
                leaves = [None if one is None else next(rest) for one in keras.tree.flatten(own[0])]
                values.update(keras.tree.pack_sequence_as(own[0], leaves))
            with isolated(self._layers, dict(zip(map(id, varied), mapped, strict=False))):
                outputs = self._head.run(values)
            nest[:] = [outputs]
            return [_with_annotations(tensor) for tensor in keras.tree.flatten(outputs)]

        stacked = ops.vectorized_map(one_member, [*stacks, *inputs])
        by_output = [self._unstacked(parts) for parts in stacked]
        by_member = zip(*by_output, strict=True)
        return [keras.tree.pack_sequence_as(nest[0], list(leaves)) for leaves in by_member]

    def _unstacked(self, parts: dict[str, Any]) -> list[Any]:
        each = {name: ops.unstack(part, self._count) for name, part in parts.items()}
        for index, tensor in enumerate(each["value"]):
            graphs.with_mask(tensor, each["mask"][index] if "mask" in each else None)
            if "logits" in each:
                internals.set_hidden_logits(tensor, each["logits"][index])
        return list(each["value"])


def isolated(
    layers_: Sequence[keras.Layer], values: dict[int, Any], more: Sequence[keras.Variable] = ()
) -> keras.StatelessScope:
    """A scope that nothing traced can leak from, in which some variables have other `values`."""
    # It hides the scope around it, in which JAX keeps every variable.
    variables = {id(one): one for layer in layers_ for one in layer.variables}
    variables.update({id(one): one for one in more})
    scope = keras.StatelessScope()  # Its constructor would round the values, as autocast does.
    for key, variable in variables.items():
        scope.add_update((variable, values[key] if key in values else graphs.uncast(variable)))
    return scope


def _outline(head: Path) -> list[Any]:
    """What `head` does, in terms that do not depend on which member it is."""
    slots = dataflow.slots_in([head.outputs, [(step.args, step.kwargs) for step in head.steps]])
    names = {slot: f"<slot {slot}>" for slot in slots}
    made = [slot for step in head.steps for slot in step.outputs]
    names.update({slot: f"<own {index}>" for index, slot in enumerate(made)})
    steps = [(_settings(step), dataflow.described_arguments(step, names)) for step in head.steps]
    return [steps, dataflow.filled(head.outputs, names)]


def _settings(step: dataflow.Step) -> Any:
    if step.operation is None:
        return graphs.entry_settings(step.function.args[0])  # type: ignore[attr-defined]
    if step.is_whole and hasattr(step.operation, "members"):
        raise CannotStackError("they are ensembles themselves")
    if step.is_whole and likeness.lookups(step.operation):  # A trace cannot read a vocabulary.
        return id(step.operation)
    if step.is_whole:  # Its config may hold its layers' names.
        described = architecture.describe(step.operation), settings.of(step.operation)
        return type(step.operation), described
    return likeness.identity(step.operation)


def _columns(operations: list[Any]) -> list[list[keras.Variable]]:
    if not isinstance(operations[0], keras.Layer):
        return []
    for inner in zip(*map(internals.all_layers, operations), strict=True):
        is_adapted = isinstance(inner[0], layers.Normalization) and inner[0].weights
        if (is_adapted or hasattr(inner[0], "get_vocabulary")) and len(set(map(id, inner))) > 1:
            raise CannotStackError(f"each has its own adapted layer '{inner[0].name}'")
    shapes = [[(w.shape, w.dtype) for w in operation.weights] for operation in operations]
    if any(own != shapes[0] for own in shapes):
        raise CannotStackError(f"the weights of '{operations[0].name}' differ in shape")
    return list(map(list, weights.side_by_side(operations)))


def _is_known_to_stack(operation: Any) -> bool:
    if isinstance(operation, keras.Layer):
        is_plain = operation.activity_regularizer is None and operation.quantization_mode is None
        is_unsuited = isinstance(operation, _UNSUITED) or hasattr(operation, "get_vocabulary")
        if is_unsuited or not (is_plain and operation.supports_jit):
            return False
    return origins.is_stock(type(operation)) and execution.vectorizes(operation)


def _width(layer: keras.Layer) -> int:
    """The values in one row of the layer's output."""
    outputs = keras.tree.flatten(getattr(layer, "output", None))
    sides = (one.shape[1:] for one in outputs if one is not None)
    return sum(math.prod(side or _ASSUMED_SIDE for side in own) for own in sides)


def _tensors(values: Values) -> list[Any]:
    return [one for one in keras.tree.flatten(values) if one is not None]


def _with_annotations(tensor: Any) -> dict[str, Any]:
    """A tensor with what Keras keeps behind it, which `vectorized_map` would drop."""
    logits = internals.hidden_logits(tensor) if backend.losses_read_hidden_logits() else None
    parts = {"value": tensor, "mask": graphs.mask_of(tensor), "logits": logits}
    return {name: part for name, part in parts.items() if part is not None}
