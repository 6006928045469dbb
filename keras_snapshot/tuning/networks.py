"""Making one network from an ensemble, and handing it over as the ensemble's drop-in."""

import functools
from typing import Any

import keras

from keras_snapshot.ground import copying, internals, lora, model_files, objectives
from keras_snapshot.ground.signature import Signature
from keras_snapshot.models import export, saving
from keras_snapshot.models.snapshot_ensemble import SnapshotEnsemble


def copy_of(member: keras.Model, known: Signature, advice: str) -> keras.Model:
    try:
        network = copying.copy_model(member, known.inputs)
    except Exception as error:
        message = f"Keras cannot copy the model '{member.name}'. {advice} Keras said: {error}"
        raise ValueError(message) from error
    lora.revive(network)
    return network


def temperatures_of(ensemble: SnapshotEnsemble, known: Signature) -> list[float]:
    return list(map(ensemble._temperature_of, known.outputs))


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
        export.write(network, known, filepath, format, verbose, input_signature, kwargs)

    def save_safely(filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> None:
        stock = functools.partial(type(network).save, network)

        def write(path: Any) -> None:
            is_archive = str(path).endswith(".keras")
            if is_archive and model_files.needs_full_form(network, known.inputs):
                model_files.save(network, path, in_full=True)
            else:
                stock(path, True, *args, **kwargs)

        with internals.shadowed(network, save=stock), lora.keeping_factors(network):
            saving.save_safely(filepath, overwrite, write)

    network.export, network.save = export_with_names, save_safely
    return network
