"""Running members for inference: their trunk once, and the rest one by one or stacked."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_snapshot.compat import backend, layer_utils, origins
from keras_snapshot.compat.layer_utils import stateless_scope
from keras_snapshot.ensemble import weight_sharing
from keras_snapshot.ensemble.weight_sharing import INPUTS, MASK, Program, Slot, Step, Values
from keras_snapshot.utils import comparing, settings

_ASSUMED_ROWS, _ASSUMED_SIDE = 32, 256  # For axes of unknown length.

# They loop, keep state, or run code of the user's.
_UNSUITED = layers.RNN | layers.Bidirectional | layers.Lambda | layers.SpectralNormalization

EXECUTIONS = ("auto", "stacked", "sequential")


class CannotStackError(ValueError):
    """The members differ in more than their weights."""


class Stack:
    """The `heads` of members that differ in nothing but their weights.

    Attributes:
        columns: For each weight that the members do not share, each member's. The last member's
            layers do the work.
    """

    def __init__(self, heads: list[Program]) -> None:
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
            for inner in layer_utils.all_layers(step.operation)
        ]

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether the members draw random numbers, which in one pass would be the same for all."""
        return any(step.is_random() for step in self._head.steps)

    def wins(self, rows: int | None, limits: tuple[int, int]) -> bool:
        """Whether stacking is safe, and within the `stacking_limits` for a batch of `rows`."""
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
            stacks = [ops.stack(list(map(layer_utils.uncast, column))) for column in self.columns]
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
            with stateless_scope(self._layers, dict(zip(map(id, varied), mapped, strict=False))):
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
            layer_utils.with_mask(tensor, each["mask"][index] if "mask" in each else None)
            if "logits" in each:
                layer_utils.set_hidden_logits(tensor, each["logits"][index])
        return list(each["value"])


def _outline(head: Program) -> list[Any]:
    """What `head` does, in terms that do not depend on which member it is."""
    slots = weight_sharing.slots_in(
        [head.outputs, [(step.args, step.kwargs) for step in head.steps]]
    )
    names = {slot: f"<slot {slot}>" for slot in slots}
    made = [slot for step in head.steps for slot in step.outputs]
    names.update({slot: f"<own {index}>" for index, slot in enumerate(made)})
    steps = [
        (_step_settings(step), weight_sharing.described_arguments(step, names))
        for step in head.steps
    ]
    return [steps, weight_sharing.filled(head.outputs, names)]


def _step_settings(step: Step) -> Any:
    if step.operation is None:
        return layer_utils.input_settings(step.function.args[0])  # type: ignore[attr-defined]
    if step.is_whole and hasattr(step.operation, "members"):
        raise CannotStackError("they are ensembles themselves")
    if step.is_whole and layer_utils.lookups(step.operation):  # A trace cannot read a vocabulary.
        return id(step.operation)
    if step.is_whole:  # Its config may hold its layers' names.
        described = comparing.describe(step.operation), settings.of(step.operation)
        return type(step.operation), described
    return comparing.identity(step.operation)


def _columns(operations: list[Any]) -> list[list[keras.Variable]]:
    if not isinstance(operations[0], keras.Layer):
        return []
    for inner in zip(*map(layer_utils.all_layers, operations), strict=True):
        is_adapted = isinstance(inner[0], layers.Normalization) and inner[0].weights
        if (is_adapted or layer_utils.is_lookup(inner[0])) and len(set(map(id, inner))) > 1:
            raise CannotStackError(f"each has its own adapted layer '{inner[0].name}'")
    shapes = [[(w.shape, w.dtype) for w in operation.weights] for operation in operations]
    if any(own != shapes[0] for own in shapes):
        raise CannotStackError(f"the weights of '{operations[0].name}' differ in shape")
    return list(map(list, comparing.matched_weights(operations)))


def _is_known_to_stack(operation: Any) -> bool:
    if isinstance(operation, keras.Layer):
        is_plain = operation.activity_regularizer is None and operation.quantization_mode is None
        is_unsuited = isinstance(operation, _UNSUITED) or layer_utils.is_lookup(operation)
        if is_unsuited or not (is_plain and operation.supports_jit):
            return False
    return origins.is_stock(type(operation)) and backend.vectorizes(operation)


def _width(layer: keras.Layer) -> int:
    """The values in one row of the layer's output."""
    outputs = keras.tree.flatten(getattr(layer, "output", None))
    sides = (one.shape[1:] for one in outputs if one is not None)
    return sum(math.prod(side or _ASSUMED_SIDE for side in own) for own in sides)


def _tensors(values: Values) -> list[Any]:
    return [one for one in keras.tree.flatten(values) if one is not None]


def _with_annotations(tensor: Any) -> dict[str, Any]:
    """A tensor with what Keras keeps behind it, which `vectorized_map` would drop."""
    logits = layer_utils.hidden_logits(tensor) if backend.losses_read_hidden_logits() else None
    parts = {"value": tensor, "mask": layer_utils.mask_of(tensor), "logits": logits}
    return {name: part for name, part in parts.items() if part is not None}


class Runner:
    """Runs `members`, each through its view. It is no Keras object, so it is never saved."""

    def __init__(
        self,
        members: Sequence[keras.Model],
        views: Sequence[keras.Layer | None],
        shares_trunk: bool = True,
    ) -> None:
        self._views = list(views)
        self._has_views = any(view is not None for view in views)
        self._trunk = Program([], {INPUTS: Slot(INPUTS), MASK: Slot(MASK)})
        self._heads = weight_sharing.programs_of(members)
        if shares_trunk and not self._has_views:
            self._trunk, self._heads = weight_sharing.split(self._heads)
        self._is_subclassed = any(step.is_whole for step in self._heads[-1].steps)
        self._layers = [layer for member in members for layer in layer_utils.all_layers(member)]
        self._stacked: tuple[list[keras.Variable], Stack | str] | None = None

    def trunk(self, inputs: Any, mask: Any = None) -> Values:
        """What the members' own layers start from."""
        values: Values = self._trunk.run({INPUTS: inputs, MASK: mask})
        return values

    def head(self, index: int, values: Values) -> Any:
        """One member's outputs."""
        outputs = self._heads[index].run(self._viewed(index, values))
        return lined_up(outputs, self._views[index], values.get(INPUTS))

    def results(self, inputs: Any, mask: Any, choice: str, stacks: Any = None) -> list[Any]:
        """Every member's outputs. `stacks` are the stacked weights, if they are at hand."""
        values, places = self.trunk(inputs, mask), range(len(self._heads))
        first = next((one for one in keras.tree.flatten(inputs) if one is not None), None)
        rows = next(iter(getattr(first, "shape", ())), None)
        rows = rows if isinstance(rows, int) else None
        stack = self.stack_for(choice, rows, backend.is_traced(values))
        if stack is None:
            return [self.head(index, values) for index in places]
        if not self._has_views:
            return stack.run(values, [], stacks)
        viewed = [{INPUTS: self._viewed(index, values)[INPUTS]} for index in places]
        results = zip(stack.run(values, viewed, stacks), self._views, strict=True)
        return [lined_up(outputs, view, inputs) for outputs, view in results]

    def stack_for(
        self, choice: str, rows: int | None = None, is_traced: bool = True
    ) -> Stack | None:
        """The `Stack` to run a batch of `rows` with, or `None` to run the members one by one."""
        if choice == "sequential" or len(self._heads) == 1:
            return None
        if choice == "stacked":
            if isinstance(stack := self._stack, Stack):
                return None if stack.is_random else stack
            raise ValueError(f'The members cannot be stacked: {stack}. Use execution="auto".')
        limits = None if self._is_subclassed else backend.stacking_limits(is_traced)

        def if_faster(stack: Stack | str) -> Stack | None:
            return (
                stack if limits and isinstance(stack, Stack) and stack.wins(rows, limits) else None
            )

        # A loop is always right, so only a stack that is about to run is checked for being current.
        if not limits or (self._stacked and not if_faster(self._stacked[1])):
            return None
        return if_faster(self._stack)

    @property
    def _stack(self) -> Stack | str:
        # `enable_lora` and `quantize` give a member other weights.
        weights = [one for layer in self._layers for one in layer_utils.own_weights(layer)]
        if self._stacked is None or list(map(id, weights)) != list(map(id, self._stacked[0])):
            try:
                self._stacked = weights, Stack(self._heads)
            except CannotStackError as error:
                self._stacked = weights, str(error)
        return self._stacked[1]

    def _viewed(self, index: int, values: Values) -> Values:
        view = self._views[index]
        return values if view is None else {**values, INPUTS: view(values[INPUTS])}


def checked_execution(choice: Any) -> str:
    if choice not in EXECUTIONS:
        raise ValueError(f"`execution` must be one of {EXECUTIONS}. Received: {choice!r}.")
    return str(choice)


def lined_up(outputs: Any, view: keras.Layer | None, inputs: Any) -> Any:
    """A member's outputs for its view of `inputs`, lined up with `inputs` themselves."""

    def undone(output: Any) -> Any:
        if view is None or len(output.shape) < 3:
            return output
        if not hasattr(view, "undo"):
            raise ValueError(
                f"An output of shape {tuple(output.shape)} has spatial axes, which the view "
                f"'{view.name}' may have moved. Give the view an `undo(output, inputs)` method."
            )
        return view.undo(output, inputs)

    return outputs if view is None else keras.tree.map_structure(undone, outputs)
