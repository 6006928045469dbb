"""The mean of several networks' weights, also of those that are factors or integers."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import copying, internals, lora, weights


def assign_mean(network: keras.Model, members: list[keras.Model], shares: list[float]) -> None:
    """Give `network`, a copy of the last member, the mean of what the members compute with."""
    columns = weights.side_by_side([network, *members])
    copying.set_weights(network, ((own, _mean(theirs, shares)) for own, *theirs in columns))
    for layer, *theirs in zip(*map(internals.all_layers, [network, *members]), strict=False):
        if weights.differ_in_integers(theirs):
            _requantize(layer, theirs, shares)
        if adapter := lora.adapter_of(layer):
            _mix_adapters(adapter, [one for one in map(lora.adapter_of, theirs) if one], shares)


def _mean(column: Sequence[Any], shares: list[float]) -> Any:
    values = [np.asarray(keras.ops.convert_to_numpy(weight)) for weight in column]
    is_real = "float" in values[-1].dtype.name
    if all(np.array_equal(one, values[-1]) for one in values) or not is_real:
        return values[-1]
    mean = sum(share * one.astype(np.float64) for share, one in zip(shares, values, strict=True))
    return np.asarray(mean).astype(values[-1].dtype)


def _mix_adapters(own: lora.Adapter, theirs: list[lora.Adapter], shares: list[float]) -> None:
    """The mean of the products is the product of the factors laid side by side."""
    a = np.concatenate([one.a.numpy() for one in theirs], axis=-1)
    b = np.concatenate(
        [s * one.scale * one.b.numpy() for s, one in zip(shares, theirs, strict=True)]
    )
    if own.base.dtype in ("float32", "float64"):
        own.base.assign(own.base.numpy() + a @ b)
        own.a.assign(theirs[-1].a.numpy())
        own.b.assign(np.zeros(own.b.shape, "float32"))
        return
    # Merging would round most of it away, so the rank grows instead.
    layer = own.layer
    for factor in "ab":
        delattr(layer, f"lora_{own.name}_{factor}")
    layer.lora_enabled = False
    layer.enable_lora(len(b), lora_alpha=len(b))
    for factor, value in (("a", a), ("b", b)):
        getattr(layer, f"lora_{own.name}_{factor}").assign(value)


def _requantize(layer: keras.Layer, theirs: list[keras.Layer], shares: list[float]) -> None:
    """Quantize the mean of the real kernels that the members' integers stand for."""
    kernels = list(map(internals.dequantized, theirs))
    if kernels[0] is None or layer.quantization_mode not in ("int8", "int4"):
        raise ValueError(
            f"`average_weights` cannot read the quantized weights of '{layer.name}', which differ "
            "between the members. Average the members first, and quantize the result."
        )
    plain = {"dtype": "float32", "quantization_config": None, "lora_rank": None}
    twin = layer.from_config({**layer.get_config(), **plain})
    twin.build_from_config(layer.get_build_config())
    twin.weights[0].assign(_mean(kernels, shares))
    twin.quantize(layer.quantization_mode, config=layer.quantization_config)
    quantized = {weight.name: weight for weight in twin.non_trainable_weights}
    for weight in layer.weights:
        if weight.name in quantized and weight.name != "bias":
            weight.assign(quantized[weight.name].value)
