"""Making one network from an ensemble, and handing it over as the ensemble's drop-in."""

import functools
import warnings
from typing import Any

import keras
from keras import ops

from keras_snapshot.compat import layer_utils
from keras_snapshot.compat.private import patched
from keras_snapshot.ensemble import combining, saving
from keras_snapshot.ensemble.exporting import export_model
from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.scoring.signature import Output, Signature
from keras_snapshot.utils import (
    copying,
    input_specs,
    lora,
    model_files,
    objectives,
    reloading,
    trials,
)

_FACTORS = ("kernel", "bias", "gamma", "beta", "lora_kernel_b")
_LAST_LAYERS = 8


def copy_of(member: keras.Model, known: Signature, advice: str) -> keras.Model:
    try:
        network = copying.copy_model(member, known.inputs)
    except Exception as error:
        message = f"Keras cannot copy the model '{member.name}'. {advice} Keras said: {error}"
        raise ValueError(message) from error
    lora.redraw_zero_factors(network)
    return network


def temperatures_of(ensemble: SnapshotEnsemble, known: Signature) -> list[float]:
    return list(map(ensemble.core.temperature_of, known.outputs))


def not_finite(caller: str, what: str) -> ValueError:
    return ValueError(
        f"`{caller}` cannot use this data: {what}. Remove the samples that have NaN or infinity "
        "in them, or fill those values in."
    )


def as_drop_in(network: keras.Model, ensemble: SnapshotEnsemble, known: Signature) -> keras.Model:
    """Give `network` the ensemble's loss and metrics, and its ways to save and to export."""
    if found := objectives.of_model(ensemble):
        # Keras cannot reload a model that has no optimizer, and this one has no state.
        fresh = objectives.with_fresh_metrics(found)
        # Keras's own, since the user's may take other arguments. The copy has what that one set.
        keras.Model.compile(network, keras.optimizers.SGD(), auto_scale_loss=False, **fresh)

    def export_with_names(
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: list[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        export_model(network, [network], known, filepath, format, verbose, input_signature, kwargs)

    def save_safely(filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> None:
        stock = functools.partial(type(network).save, network)

        def write(path: Any) -> None:
            is_archive = str(path).endswith(".keras")
            if is_archive and reloading.needs_full_form(network, known.inputs, for_keras=True):
                model_files.save(network, path, in_full=True)
            else:
                stock(path, True, *args, **kwargs)

        with patched(network, save=stock), lora.keeping_factors(network):
            saving.save_safely(filepath, overwrite, write)

    network.export, network.save = export_with_names, save_safely
    return network


def fold_temperatures(
    network: keras.Model, known: Signature, temperatures: list[float], inputs: Any
) -> list[float]:
    """Scale a last layer's weights for each output where that works. Return what is left to do."""
    tensors = input_specs.map_inputs(ops.convert_to_tensor, inputs)
    layers = layer_utils.all_layers(network)
    owners = {id(weight): layer for layer in layers for weight in layer_utils.own_weights(layer)}
    last = list({id(one := owners[id(w)]): one for w in reversed(network.weights)}.values())

    def readings(temperatures: list[float]) -> list[Any]:
        with keras.StatelessScope():
            outputs = keras.tree.flatten(network(tensors, **layer_utils.call_arguments(network)))
        return trials.arrays(list(map(_reading, outputs, known.outputs, temperatures)))

    def folds(index: int, temperature: float) -> bool:
        ones = [1.0] * len(temperatures)
        expected = readings([*ones[:index], temperature, *ones[index + 1 :]])
        for layer in last[: _LAST_LAYERS * len(ones)]:
            own = [one for one in layer_utils.own_weights(layer) if one.name in _FACTORS]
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


def with_temperatures(
    network: keras.Model, known: Signature, temperatures: list[float]
) -> keras.Model:
    """`network`, or a model that applies `temperatures` to its outputs with Keras's operations."""
    if set(temperatures) == {1}:
        return network
    if layer_utils.is_task(network):  # A model around it would not tokenize or `generate`.
        warnings.warn(
            f"The weights of '{network.name}' cannot take the ensemble's temperature, so it is "
            "not calibrated.",
            stacklevel=3,
        )
        return network
    inputs = input_specs.map_inputs(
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
