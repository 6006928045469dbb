"""Making one network from an ensemble, and handing it over as the ensemble's drop-in."""

from typing import Any

import keras

from keras_snapshot.ground import copying, objectives
from keras_snapshot.ground.signature import Signature
from keras_snapshot.models import export
from keras_snapshot.models.snapshot_ensemble import SnapshotEnsemble


def copy_of(member: keras.Model, known: Signature, advice: str) -> keras.Model:
    try:
        return copying.copy_model(member, known.inputs)
    except Exception as error:
        message = f"Keras cannot copy the model '{member.name}'. {advice} Keras said: {error}"
        raise ValueError(message) from error


def as_drop_in(network: keras.Model, ensemble: SnapshotEnsemble, known: Signature) -> keras.Model:
    """Give `network` the ensemble's loss and metrics, and the names that it exports with."""
    if found := objectives.of_model(ensemble):
        # Keras cannot reload a model that has no optimizer, and this one has no state.
        network.compile(keras.optimizers.SGD(), **objectives.with_fresh_metrics(found))

    def export_with_names(
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: list[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        export.write(network, known, filepath, format, verbose, input_signature, kwargs)

    network.export = export_with_names
    return network
