"""Holding a layer once when it is identical in several members, as a frozen backbone is."""

import keras

from keras_snapshot.ground import copying, graphs, internals, likeness

Twins = dict[int, keras.Layer]  # By the `id` of a layer, the one that takes its place.


class AsTheyAre(list[keras.Model]):
    """Members that the ensemble leaves alone: they are tied already, or have no weights yet."""


def tied_to(member: keras.Model, other: keras.Model, is_ours: bool = False) -> keras.Model:
    """`member`, or a model of its layers with those of `other` in place of identical ones.

    A user may yet change a layer that trains, so only frozen ones are tied, unless the package has
    just loaded both from one run and `is_ours` says so. Then `member` is of no further use.
    """
    twins = _twins(member, other, is_ours) if _can_rewire(member) else {}
    if not any(map(_holds_values, twins.values())):
        return member
    try:
        with internals.uncompiled(member):
            return rewired(member, twins, is_ours)
    except ValueError:  # The other's layer has a name that one of this member's own has.
        return member


def rewired(layer: keras.Layer, twins: Twins, is_ours: bool = True) -> keras.Layer:
    """`layer` with `twins` in their places. If it `is_ours`, the layers replaced are let go."""
    if id(layer) in twins:
        return twins[id(layer)]
    if not any(id(inner) in twins for inner in _leaves_and_graphs(layer)):
        return layer
    for inner in _inner(layer) if is_ours else []:
        if id(inner) not in twins:
            graphs.forget_calls(inner)
    return copying.clone_graph(layer, lambda one: rewired(one, twins, is_ours))


def _twins(graph: keras.Model, other: keras.Model, is_ours: bool) -> Twins:
    twins: Twins = {}
    if not _is_graph(other):
        return twins
    for own, theirs in zip(_inner(graph), _inner(other), strict=False):
        # Keras's own stateless layers are told apart by their settings, and need no tying.
        if own is theirs or likeness.is_all_settings(own) or not (is_ours or _holds_values(own)):
            continue
        keeps_state = any(getattr(one, "stateful", False) for one in internals.all_layers(own))
        is_free = is_ours or not (own.trainable or theirs.trainable)
        if is_free and not keeps_state and likeness.are_identical(own, theirs, is_ours):
            twins[id(own)] = theirs
        elif _can_rewire(own):
            twins.update(_twins(own, theirs, is_ours))
    return twins


def _holds_values(layer: keras.Layer) -> bool:
    return bool(layer.weights or likeness.lookups(layer))


def _leaves_and_graphs(layer: keras.Layer) -> list[keras.Layer]:
    return [layer, *(one for inner in _inner(layer) for one in _leaves_and_graphs(inner))]


def _inner(layer: keras.Layer) -> list[keras.Layer]:
    layers = layer.layers if _is_graph(layer) else []
    return [inner for inner in layers if not isinstance(inner, keras.layers.InputLayer)]


def _is_graph(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Sequential | keras.Function)


def _can_rewire(layer: keras.Layer) -> bool:
    # A copy of a subclass would lose its class.
    return copying.is_stock(type(layer)) and internals.graph_of(layer) is not None
