"""Holding a layer once, and running it once, when it is identical in several members."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from keras_snapshot.compat import layer_utils
from keras_snapshot.compat.layer_copies import CannotCopyError, Replacements
from keras_snapshot.utils import comparing, frozen, input_specs, trials
from keras_snapshot.utils.copying import layers_of_graph

Values = dict[int, Any]  # By slot.

INPUTS, MASK = 0, 1  # The slots of the ensemble's own arguments.


class PreparedMembers(list[keras.Model]):
    """Members that the ensemble leaves alone: they are tied already, or have no weights yet."""


def share_layers(
    member: keras.Model, other: keras.Model, is_ours: bool = False, are_loaded: bool = True
) -> keras.Model:
    """`member`, or a copy with the layers and weights of `other` in place of identical ones.

    A user may yet change a layer that trains, so only frozen ones are tied. If the package has just
    loaded both from one run, `is_ours` says so: then so is any with nothing to train, and `member`
    is of no further use. Single weights are tied only if both `are_loaded` by the package: when a
    user's model loads its own file, Keras merges its adapters into their base.
    """
    if member is other or hasattr(member, "members") or not (member.built and other.built):
        return member
    fixed = frozen.frozen_ids(member) | frozen.frozen_ids(other) if are_loaded else set()
    twins = _twins(member, other, is_ours, fixed)
    if not any(map(_holds_values, twins.values())):
        return member
    try:
        return with_twins(member, twins, is_ours)
    except ValueError:  # It cannot be copied, or has a layer with the name of one of the other's.
        return member


def with_twins(member: keras.Model, twins: Replacements, is_ours: bool) -> keras.Model:
    """If `member` `is_ours`, all its other layers are copied, so that none keeps it in memory."""
    own = layer_utils.all_layers(member) if is_ours else []
    try:
        return frozen.with_replacements(member, twins, set(map(id, own)))
    except CannotCopyError:
        return frozen.with_replacements(member, twins)


def _twins(own: keras.Layer, theirs: keras.Layer, is_ours: bool, fixed: set[int]) -> Replacements:
    """What is identical inside two layers. `fixed` are the weights that may be tied."""
    twins: Replacements = {}
    if type(own) is type(theirs) and not frozen.saves_itself(own):
        for one, other in zip(*map(comparing.own_in_order, (own, theirs)), strict=False):
            is_fixed = one is not other and {id(one), id(other)} <= fixed
            if is_fixed and comparing.are_equal(one, other):
                twins[id(one)] = other
    for one, other in zip(_inside(own), _inside(theirs), strict=False):
        # Keras's own stateless layers are told apart by their settings, and need no tying.
        if one is other or comparing.is_all_settings(one) or not (is_ours or _holds_values(one)):
            continue
        keeps_state = any(getattr(it, "stateful", False) for it in layer_utils.all_layers(one))
        is_free = not (one.trainable_weights if is_ours else one.trainable or other.trainable)
        if is_free and not keeps_state and comparing.are_identical(one, other, is_ours):
            twins[id(one)] = other
        elif not frozen.saves_itself(one):
            twins.update(_twins(one, other, is_ours, fixed))
    return twins


def _inside(layer: keras.Layer) -> list[keras.Layer]:
    return layers_of_graph(layer) or layer_utils.inner_layers(layer)


def _holds_values(part: Any) -> bool:
    return isinstance(part, keras.Variable) or bool(part.weights or layer_utils.lookups(part))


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
class Program:
    """Steps to take in order, and the slots that then hold the outputs, nested as those are."""

    steps: list[Step]
    outputs: Any

    def run(self, values: Values) -> Any:
        values = dict(values)
        for step in self.steps:
            step.run(values)
        return filled(self.outputs, values)


def programs_of(members: Sequence[keras.Model]) -> list[Program]:
    """Each member's inference. A subclassed member is a single step."""
    tracer = _Tracer()
    return [tracer.program_of(member) for member in members]


def split(programs: list[Program]) -> tuple[Program, list[Program]]:
    """The trunk that all of `programs` have, and the rest of each. The trunk gives `Values`."""
    common = set.intersection(*(set(program.steps) for program in programs))
    heads = [
        Program([s for s in program.steps if s not in common], program.outputs)
        for program in programs
    ]
    read = {slot for head in heads for slot in slots_in([head.outputs, *_arguments(head.steps)])}
    made = {slot for head in heads for step in head.steps for slot in step.outputs}
    trunk = [step for step in programs[0].steps if step in common]
    return Program(trunk, {int(slot): slot for slot in sorted(read - made)}), heads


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
    return repr(comparing.described(arguments))


def _arguments(steps: Iterable[Step]) -> list[Any]:
    return [(step.args, step.kwargs) for step in steps]


def _nests(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(slots_in(value))


class _Tracer:
    def __init__(self) -> None:
        self._steps: dict[Any, Step] = {}
        self._names = {slot: f"<slot {slot}>" for slot in (INPUTS, MASK)}

    def program_of(self, member: keras.Model) -> Program:
        self._taken: list[Step] = []
        self._repeats: collections.Counter[Any] = collections.Counter()
        inputs, mask = Slot(INPUTS), Slot(MASK)
        if not layer_utils.is_transparent(member):
            call = functools.partial(_call_whole, member)
            step = Step(member, call, (inputs, mask), {}, [], is_whole=True)
            step.is_random = lambda: trials.is_random(
                member, [input_specs.guessed_inputs(member)], {}
            )
            return Program(self._taken, self._take(step, object(), 1)[0])
        outputs = self._through(member, inputs, mask)
        nest = keras.tree.pack_sequence_as(layer_utils.graph_of(member).output, outputs)
        is_single = isinstance(nest, list | tuple) and len(nest) == 1
        return Program(self._taken, nest[0] if is_single else nest)

    def _through(self, model: keras.Model, inputs: Any, mask: Any) -> list[Slot]:
        graph = layer_utils.graph_of(model)
        entry = Step(
            None, functools.partial(layer_utils.standardize_inputs, model), (inputs, mask), {}, []
        )
        entered = self._take(entry, layer_utils.input_settings(model), len(graph.inputs))
        slots = dict(zip(map(id, graph.inputs), entered, strict=True))

        def slot_of(leaf: Any) -> Any:
            return slots[id(leaf)] if isinstance(leaf, keras.KerasTensor) else leaf

        for operation, given, options, tensors in layer_utils.graph_calls(model):
            args, kwargs = keras.tree.map_structure(slot_of, [given, options])
            plain = len(args) == 1 and set(kwargs) <= {"training", "mask"}
            if plain and layer_utils.is_transparent(operation):
                outputs = self._through(operation, args[0], kwargs.get("mask"))
            else:
                kwargs = (
                    {**kwargs, "training": False}
                    if layer_utils.takes_training(operation)
                    else kwargs
                )
                step = Step(operation, operation, tuple(args), dict(kwargs), [])
                step.is_random = functools.partial(trials.is_random, operation, given, options)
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
    if has_penalty or not comparing.is_all_settings(operation):
        return id(operation)
    return comparing.identity(operation)


def _call_whole(member: keras.Model, inputs: Any, mask: Any) -> Any:
    return member(inputs, **layer_utils.call_arguments(member, False, mask))
