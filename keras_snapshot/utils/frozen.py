"""The weights that training leaves alone, and which members can therefore hold together."""

from collections.abc import Collection
from typing import Any

import keras

from keras_snapshot.compat import layer_copies, layer_utils, origins
from keras_snapshot.utils import comparing, lora


def frozen_ids(model: keras.Layer) -> set[int]:
    """The `id` of each weight that is frozen, and is no statistic or state."""
    found = {id(one.base) for one in lora.adapters(model) if not one.base.trainable}
    for layer in layer_utils.all_layers(model):
        own = layer_utils.own_weights(layer)
        if layer.trainable:
            codes = [one for one in own if layer.quantization_mode and "int" in one.dtype]
            own = [*layer_utils.made_to_train(layer), *codes]
        if not getattr(layer, "stateful", False):
            found.update(id(one) for one in own if not one.trainable)
    return found


def changing_weights(model: keras.Layer) -> list[keras.Variable]:
    frozen = frozen_ids(model)
    return [weight for weight in model.weights if id(weight) not in frozen]


def weights_in_order(model: keras.Layer) -> list[keras.Variable]:
    """Each weight once, in an order that is the same after loading, and on every backend."""
    layers = layer_utils.wired_layers(model)
    return list({id(w): w for one in layers for w in comparing.own_in_order(one)}.values())


def saving_methods(layer: keras.Layer) -> list[Any]:
    return [getattr(type(layer), name, None) for name in ("save_own_variables", "save_assets")]


def saves_itself(layer: keras.Layer) -> bool:
    """Whether it may have state that is no weight, and that training may change."""
    is_known = all(map(origins.is_library, saving_methods(layer)))
    return not is_known or isinstance(layer, keras.layers.TorchModuleWrapper)


def copy_sharing(
    model: keras.Model, values: dict[int, Any], own_layers: Collection[int] = ()
) -> keras.Model:
    """A copy of `model` that has weights of its own for `values`, and shares all else that it can.

    `values` and `own_layers`, which are not shared either, go by the `id` of the original.
    """
    replacements = {
        id(weight): layer_copies.weight_like(weight, values[id(weight)])
        for weight in model.weights
        if id(weight) in values
    }
    return with_replacements(model, replacements, {id(model), *own_layers})


def with_replacements(
    model: keras.Model, replacements: layer_copies.Replacements, own_layers: Collection[int] = ()
) -> keras.Model:
    """`model` with `replacements`. Only the layers that hold one, and `own_layers`, are copied."""
    known, has_changed = dict(replacements), dict[int, bool]()

    def changes(layer: keras.Layer) -> bool:
        if id(layer) not in has_changed:
            has_changed[id(layer)] = id(layer) in replacements or id(layer) in own_layers
            inner = [] if id(layer) in replacements else layer_utils.inner_layers(layer)
            weights = (id(one) in replacements for one in layer_utils.own_weights(layer))
            has_changed[id(layer)] |= any([*map(changes, inner), *weights])
            if not has_changed[id(layer)]:
                known[id(layer)] = layer
        return has_changed[id(layer)]

    changes(model)
    if (
        isinstance(preprocessor := getattr(model, "preprocessor", None), keras.Layer)
        and not preprocessor.weights
    ):
        known.setdefault(id(preprocessor), preprocessor)
    copy = layer_copies.copy_with(model, known)
    layer_utils.refresh_constants(copy)
    return copy
