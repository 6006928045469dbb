"""Holding a layer once when it is identical in several members, as a frozen backbone is."""

import keras

from keras_snapshot.ground import copying, internals, likeness, origins
from keras_snapshot.ground.copying import Twins, layers_of_graph


class AsTheyAre(list[keras.Model]):
    """Members that the ensemble leaves alone: they are tied already, or have no weights yet."""


def tied_to(member: keras.Model, other: keras.Model, is_ours: bool = False) -> keras.Model:
    """`member`, or a model of its layers with those of `other` in place of identical ones.

    A user may yet change a layer that trains, so only frozen ones are tied. If the package has just
    loaded both from one run, `is_ours` says so: then so is any with nothing to train, and `member`
    is of no further use.
    """
    twins = _twins(member, other, is_ours) if _can_rewire(member) else {}
    if not any(map(_holds_values, twins.values())):
        return member
    try:
        with internals.uncompiled(member):
            return copying.rewired(member, twins, is_ours)
    except ValueError:  # The other's layer has a name that one of this member's own has.
        return member


def _twins(graph: keras.Model, other: keras.Model, is_ours: bool) -> Twins:
    twins: Twins = {}
    for own, theirs in zip(layers_of_graph(graph), layers_of_graph(other), strict=False):
        # Keras's own stateless layers are told apart by their settings, and need no tying.
        if own is theirs or likeness.is_all_settings(own) or not (is_ours or _holds_values(own)):
            continue
        keeps_state = any(getattr(one, "stateful", False) for one in internals.all_layers(own))
        is_free = not (own.trainable_weights if is_ours else own.trainable or theirs.trainable)
        if is_free and not keeps_state and likeness.are_identical(own, theirs, is_ours):
            twins[id(own)] = theirs
        elif _can_rewire(own):
            twins.update(_twins(own, theirs, is_ours))
    return twins


def _holds_values(layer: keras.Layer) -> bool:
    return bool(layer.weights or likeness.lookups(layer))


def _can_rewire(layer: keras.Layer) -> bool:
    # A copy of a subclass would lose its class.
    return origins.is_stock(type(layer)) and internals.graph_of(layer) is not None
