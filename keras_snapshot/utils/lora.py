"""Layers with LoRA. Keras saves their factors merged into the kernel, and loads both as zeros.

After that the layer cannot learn, since the gradient of each factor is a multiple of the other. A
quantized layer also loses, by rounding, most of what it had learned.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_snapshot.compat import layer_utils
from keras_snapshot.compat.private import patched

_GROUP = "unmerged"  # In a weights file. Keras alone passes over it.


class Adapter(NamedTuple):
    """The layer computes with `base + scale * a @ b`."""

    layer: keras.Layer
    name: str
    base: keras.Variable
    a: keras.Variable
    b: keras.Variable

    @property
    def scale(self) -> float:
        return float(self.layer.lora_alpha / self.layer.lora_rank)


def adapter_of(layer: keras.Layer) -> Adapter | None:
    for name in ("kernel", "embeddings") if getattr(layer, "lora_enabled", False) else ():
        if (a := getattr(layer, f"lora_{name}_a", None)) is not None:
            base = next(one for one in layer_utils.own_weights(layer) if one.name == name)
            return Adapter(layer, name, base, a, getattr(layer, f"lora_{name}_b"))
    return None


def adapters(model: keras.Layer) -> list[Adapter]:
    return [found for layer in layer_utils.all_layers(model) if (found := adapter_of(layer))]


def factor_ids(model: keras.Layer) -> set[int]:
    return {id(factor) for adapter in adapters(model) for factor in (adapter.a, adapter.b)}


def layout_of(layer: keras.Layer) -> list[Any]:
    """The rank and the alpha of a layer, and what in it trains. A parent's config may lack it."""
    rank, alpha = (layer.lora_rank, layer.lora_alpha) if adapter_of(layer) else (None, None)
    frozen = [
        i for i, weight in enumerate(layer_utils.made_to_train(layer)) if not weight.trainable
    ]
    return [rank, alpha, layer.trainable, frozen]


def set_layout(layer: keras.Layer, layout: list[Any]) -> None:
    """Give `layer` what `layout_of` gave. Its parents must have had theirs."""
    rank, alpha, trainable, frozen = layout
    if rank and layer.built and not adapter_of(layer):
        layer.enable_lora(rank, lora_alpha=alpha)
    if layer.trainable != trainable:
        layer.trainable = trainable
    for place, weight in enumerate(layer_utils.made_to_train(layer)):
        weight.trainable = place not in frozen


def set_layouts(model: keras.Layer, layouts: Iterable[list[Any]]) -> None:
    """Give each of the `wired_layers` its layout."""
    for layer, layout in zip(layer_utils.wired_layers(model), layouts, strict=False):
        set_layout(layer, layout)


def is_merged(adapter: Adapter) -> bool:
    return not np.any(adapter.b.numpy())


def redraw_zero_factors(model: keras.Layer) -> list[keras.Variable]:
    """Draw the first factor again where both are zero, and return those pairs. No output moves."""
    revived = []
    for seed, one in enumerate(adapters(model)):
        if is_merged(one) and not np.any(one.a.numpy()):
            one.a.assign(keras.initializers.HeUniform(seed)(one.a.shape, one.a.dtype))
            revived += [one.a, one.b]
    return revived


@contextlib.contextmanager
def keeping_factors(model: keras.Layer, but: Iterable[keras.Layer] = ()) -> Iterator[None]:
    """A scope in which Keras also saves the unmerged weights, and loads any that it finds."""
    skipped = set(map(id, but))
    with contextlib.ExitStack() as stack:
        for one in (one for one in adapters(model) if id(one.layer) not in skipped):
            stack.enter_context(patched(one.layer, **{_GROUP: _Unmerged(one)}))
        yield


@contextlib.contextmanager
def without_factors(model: keras.Layer) -> Iterator[None]:
    """A scope in which Keras saves each base as it is, and no factor."""
    with contextlib.ExitStack() as stack:
        for one in adapters(model):
            stack.enter_context(patched(one.layer, lora_enabled=False))
        yield


def keep_factors_once(model: keras.Layer) -> None:
    """As `keeping_factors`, for the load that is about to fill `model`."""
    for one in adapters(model):
        vars(one.layer)[_GROUP] = _Unmerged(one, once=True)


class _Unmerged(keras.Layer):
    """Keras saves and loads this as a part of the adapted layer, after that layer's own weights."""

    def __init__(self, adapter: Adapter, once: bool = False) -> None:
        super().__init__(name=_GROUP)
        self._adapted: Callable[[], keras.Layer] = lambda: adapter.layer  # Keras must not track it.
        self._once = once

    def save_own_variables(self, store: Any) -> None:
        for weight in layer_utils.own_weights(self._adapted()):
            store[weight.name] = weight

    def load_own_variables(self, store: Any) -> None:
        layer = self._adapted()
        weights = layer_utils.own_weights(layer)
        if all(one.name in store and store[one.name].shape == one.shape for one in weights):
            for weight in weights:
                weight.assign(store[weight.name])
        redraw_zero_factors(layer)
        if self._once:
            del vars(layer)[_GROUP]
