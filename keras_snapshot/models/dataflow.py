"""The members as one list of steps, in which a step that several of them take appears once."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from keras_snapshot.ground import graphs, internals, likeness, signature
from keras_snapshot.models import randomness

Values = dict[int, Any]  # By slot.

INPUTS, MASK = 0, 1  # The slots of the ensemble's own arguments.


class Slot(int):
    """The place of a value that a step gives."""


@dataclasses.dataclass(eq=False)
class Step:
    """One call of an operation. Each tensor among its arguments is a `Slot`."""

    operation: Any
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Slot]
    is_whole: bool = False  # Whether its one slot takes the result as it is nested.
    is_random: Callable[[], bool] = bool  # It takes a trial to tell.

    def run(self, values: Values) -> None:
        result = self.function(*filled(self.args, values), **filled(self.kwargs, values))
        leaves = [result] if self.is_whole else keras.tree.flatten(result)
        values.update(zip(self.outputs, leaves, strict=False))


@dataclasses.dataclass
class Path:
    """Steps to take in order, and the slots that then hold the outputs, nested as those are."""

    steps: list[Step]
    outputs: Any

    def run(self, values: Values) -> Any:
        values = dict(values)
        for step in self.steps:
            step.run(values)
        return filled(self.outputs, values)


def paths_of(members: Sequence[keras.Model]) -> list[Path]:
    """Each member's inference. A subclassed member is a single step."""
    tracer = _Tracer()
    return [tracer.path_of(member) for member in members]


def split(paths: list[Path]) -> tuple[Path, list[Path]]:
    """The trunk that all of `paths` have, and the rest of each. The trunk gives `Values`."""
    common = set.intersection(*(set(path.steps) for path in paths))
    heads = [Path([s for s in path.steps if s not in common], path.outputs) for path in paths]
    read = {slot for head in heads for slot in slots_in([head.outputs, *_arguments(head.steps)])}
    made = {slot for head in heads for step in head.steps for slot in step.outputs}
    trunk = [step for step in paths[0].steps if step in common]
    return Path(trunk, {int(slot): slot for slot in sorted(read - made)}), heads


def filled(nest: Any, values: Any) -> Any:
    """`nest` with the value of each slot in its place."""
    if isinstance(nest, Slot):
        return values[nest]
    if isinstance(nest, dict):
        return {key: filled(entry, values) for key, entry in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)(filled(entry, values) for entry in nest)
    return keras.tree.map_structure(lambda one: filled(one, values), nest) if _nests(nest) else nest


def slots_in(nest: Any) -> list[Slot]:
    return [leaf for leaf in keras.tree.flatten(nest) if isinstance(leaf, Slot)]


def described_arguments(step: Step, names: Any) -> str:
    """A step's arguments as text, in which each slot has its entry in `names`."""
    arguments = filled([step.args, sorted(step.kwargs.items())], names)
    return repr(likeness.described(arguments))


def _arguments(steps: Iterable[Step]) -> list[Any]:
    return [(step.args, step.kwargs) for step in steps]


def _nests(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(slots_in(value))


class _Tracer:
    def __init__(self) -> None:
        self._steps: dict[Any, Step] = {}
        self._names = {slot: f"<slot {slot}>" for slot in (INPUTS, MASK)}

    def path_of(self, member: keras.Model) -> Path:
        self._taken: list[Step] = []
        self._repeats: collections.Counter[Any] = collections.Counter()
        inputs, mask = Slot(INPUTS), Slot(MASK)
        if not graphs.is_transparent(member):
            call = functools.partial(_call_whole, member)
            step = Step(member, call, (inputs, mask), {}, [], is_whole=True)
            step.is_random = lambda: randomness.is_random(
                member, [signature.guessed_inputs(member)], {}
            )
            return Path(self._taken, self._take(step, object(), 1)[0])
        outputs = self._through(member, inputs, mask)
        nest = keras.tree.pack_sequence_as(internals.graph_of(member).output, outputs)
        is_single = isinstance(nest, list | tuple) and len(nest) == 1
        return Path(self._taken, nest[0] if is_single else nest)

    def _through(self, model: keras.Model, inputs: Any, mask: Any) -> list[Slot]:
        graph = internals.graph_of(model)
        entry = Step(None, functools.partial(graphs.enter, model), (inputs, mask), {}, [])
        entered = self._take(entry, graphs.entry_settings(model), len(graph.inputs))
        slots = dict(zip(map(id, graph.inputs), entered, strict=True))

        def slot_of(leaf: Any) -> Any:
            return slots[id(leaf)] if isinstance(leaf, keras.KerasTensor) else leaf

        for operation, given, options, tensors in graphs.calls(model):
            args, kwargs = keras.tree.map_structure(slot_of, [given, options])
            plain = len(args) == 1 and set(kwargs) <= {"training", "mask"}
            if plain and graphs.is_transparent(operation):
                outputs = self._through(operation, args[0], kwargs.get("mask"))
            else:
                kwargs = (
                    {**kwargs, "training": False} if graphs.takes_training(operation) else kwargs
                )
                step = Step(operation, operation, tuple(args), dict(kwargs), [])
                step.is_random = functools.partial(randomness.is_random, operation, given, options)
                outputs = self._take(step, _identity(operation), len(tensors))
            slots.update(zip(map(id, tensors), outputs, strict=True))
        return [slots[id(tensor)] for tensor in graph.outputs]

    def _take(self, step: Step, identity: Any, count: int) -> list[Slot]:
        key = identity, described_arguments(step, self._names)
        self._repeats[key] += 1  # What one member does twice may differ, if it is random.
        known = self._steps.setdefault((key, self._repeats[key]), step)
        if known is step or known.is_random():  # Each member makes its own draws.
            known = step
            step.outputs = [Slot(len(self._names) + index) for index in range(count)]
            self._names.update({slot: f"<slot {slot}>" for slot in step.outputs})
        self._taken.append(known)
        return known.outputs


def _identity(operation: Any) -> Any:
    has_penalty = getattr(operation, "activity_regularizer", None) is not None
    if has_penalty or not likeness.is_all_settings(operation):
        return id(operation)
    return likeness.identity(operation)


def _call_whole(member: keras.Model, inputs: Any, mask: Any) -> Any:
    return member(inputs, **internals.call_arguments(member, False, mask))
