"""Giving one network the temperatures of its ensemble."""

from typing import Any

import keras
from keras import ops

from keras_snapshot.ground import internals, signature, trials
from keras_snapshot.ground.output_kinds import Output
from keras_snapshot.ground.signature import Signature
from keras_snapshot.models import combining

_FACTORS = ("kernel", "bias", "gamma", "beta", "lora_kernel_b")
_LAST_LAYERS = 8


def fold(
    network: keras.Model, known: Signature, temperatures: list[float], inputs: Any
) -> list[float]:
    """Scale a last layer's weights for each output where that works. Return what is left to do."""
    tensors = signature.map_inputs(ops.convert_to_tensor, inputs)
    layers = internals.all_layers(network)
    owners = {id(weight): layer for layer in layers for weight in internals.own_weights(layer)}
    last = list({id(one := owners[id(w)]): one for w in reversed(network.weights)}.values())

    def readings(temperatures: list[float]) -> list[Any]:
        with keras.StatelessScope():
            outputs = keras.tree.flatten(network(tensors, **internals.call_arguments(network)))
        return trials.arrays(list(map(_reading, outputs, known.outputs, temperatures)))

    def folds(index: int, temperature: float) -> bool:
        ones = [1.0] * len(temperatures)
        expected = readings([*ones[:index], temperature, *ones[index + 1 :]])
        for layer in last[: _LAST_LAYERS * len(ones)]:
            own = [one for one in internals.own_weights(layer) if one.name in _FACTORS]
            if own and not layer.quantization_mode:
                values = [ops.copy(one.value) for one in own]
                for weight, value in zip(own, values, strict=True):
                    weight.assign(value / temperature)
                if trials.are_close(expected, readings(ones), tolerance=1e-3):
                    return True
                for weight, value in zip(own, values, strict=True):
                    weight.assign(value)
        return False

    return [1.0 if own == 1 or folds(index, own) else own for index, own in enumerate(temperatures)]


def appended(network: keras.Model, known: Signature, temperatures: list[float]) -> keras.Model:
    """`network`, or a model that applies `temperatures` to its outputs with Keras's operations."""
    if set(temperatures) == {1}:
        return network
    inputs = signature.map_inputs(
        lambda one: keras.Input(batch_shape=one.shape, dtype=one.dtype, name=one.name), known.inputs
    )
    nest = network(inputs)
    tempered = map(combining.tempered, keras.tree.flatten(nest), known.outputs, temperatures)
    named = [
        keras.layers.Identity(name=output.name, dtype="float32", autocast=False)(value)
        for value, output in zip(tempered, known.outputs, strict=True)
    ]
    return keras.Model(inputs, keras.tree.pack_sequence_as(nest, named))


def _reading(value: Any, output: Output, temperature: float) -> Any:
    if output.kind in (None, "values"):
        return value
    return ops.exp(combining.log_probabilities(value, output, temperature))
