"""What members hold together, in the config and in the weights of a saved ensemble.

A layer or a weight is named by its member and its place among that member's `_parts`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import layer_copies, layer_utils
from keras_snapshot.compat.backend import host_view
from keras_snapshot.compat.layer_copies import CannotCopyError
from keras_snapshot.ensemble import weight_sharing
from keras_snapshot.utils import comparing, frozen

# Each is a place in one member, and the earlier member and place whose part it holds.
Ties = list[list[int]]

_TABLE = "tied"


def ties_of(members: Sequence[keras.Model]) -> list[Ties]:
    firsts: dict[int, list[int]] = {}
    found = []
    for index, parts in enumerate(map(_parts, members)):
        found.append([[p, *firsts[id(one)]] for p, one in enumerate(parts) if id(one) in firsts])
        for place, part in enumerate(parts):
            firsts.setdefault(id(part), [index, place])
    return found


def can_copy(member: keras.Model) -> bool:
    if any(map(frozen.saves_itself, layer_utils.all_layers(member))):
        return False
    try:
        layer_copies.copy_with(member, {})
    except CannotCopyError:
        return False
    return True


def tied(member: keras.Model, earlier: list[keras.Model], ties: Ties, is_copy: bool) -> keras.Model:
    """`member` with those parts of the `earlier` ones. If it `is_copy`, the rest is new too."""
    own, theirs = _parts(member), {index: _parts(earlier[index]) for index in {t[1] for t in ties}}
    twins = {id(own[place]): theirs[index][other] for place, index, other in ties}
    if not is_copy:
        is_done = all(id(twin) == key for key, twin in twins.items())
        return member if is_done else weight_sharing.with_twins(member, twins, is_ours=True)
    for weight in (one for one in member.weights if id(one) not in twins):
        twins[id(weight)] = layer_copies.weight_like(weight, host_view(weight).copy())
    copy: keras.Model = layer_copies.copy_with(member, twins)
    return copy


def overlapping(members: Sequence[keras.Model]) -> dict[tuple[int, int], keras.Layer]:
    """The layers that share a weight with another member's layer, as adapters on one base do."""
    layers: dict[int, tuple[tuple[int, int], keras.Layer]] = {}
    for index, member in enumerate(members):
        for place, layer in enumerate(layer_utils.wired_layers(member)):
            layers.setdefault(id(layer), ((index, place), layer))
    holders: dict[int, set[int]] = {}
    for (index, _), layer in layers.values():
        for weight in layer_utils.own_weights(layer):
            holders.setdefault(id(weight), set()).add(index)
    return {
        key: layer
        for key, layer in layers.values()
        if any(len(holders[id(one)]) > 1 for one in layer_utils.own_weights(layer))
        and not frozen.saves_itself(layer)
    }


def save_overlapping(members: Sequence[keras.Model], store: Any) -> None:
    """Write their weights once each, where Keras would write them again for each layer."""
    numbers: dict[int, int] = {}
    table = []
    for key, layer in overlapping(members).items():
        for place, weight in enumerate(comparing.own_in_order(layer)):
            if id(weight) not in numbers:
                store[str(numbers.setdefault(id(weight), len(numbers)))] = weight
            table.append([*key, place, numbers[id(weight)]])
        _pass_over_once(layer, "save_own_variables", store)
    if table:
        store[_TABLE] = np.array(table, "int32")


def load_overlapping(members: Sequence[keras.Model], store: Any) -> None:
    table = np.asarray(store[_TABLE]).tolist() if _TABLE in store else []
    layers, done = list(map(layer_utils.wired_layers, members if table else ())), set()
    for (index, place), rows in itertools.groupby(table, lambda row: row[:2]):
        layer = layers[index][place]
        for weight, row in zip(comparing.own_in_order(layer), rows, strict=True):
            if id(weight) not in done:
                weight.assign(store[str(row[-1])])
                done.add(id(weight))
        layer_utils.refresh_constants(layer)
        _pass_over_once(layer, "load_own_variables", store)


def _parts(member: keras.Model) -> list[Any]:
    layers, preprocessor = layer_utils.wired_layers(member), layer_utils.text_preprocessor(member)
    return [*layers, *frozen.weights_in_order(member), *([preprocessor] if preprocessor else [])]


def _pass_over_once(layer: keras.Layer, method: str, store: Any) -> None:
    """Keras comes to the layer after the ensemble, with the same `store`."""

    def once(given: Any) -> None:
        del vars(layer)[method]
        if given is not store:  # That save or load has failed, and this is a later one.
            getattr(layer, method)(given)

    vars(layer)[method] = once
