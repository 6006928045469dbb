"""Making an ensemble's confidence match its accuracy."""

import itertools
from typing import Any

from keras_snapshot.ground.batches import read_batches
from keras_snapshot.ground.predictions import predictions_of
from keras_snapshot.models.deriving import derive
from keras_snapshot.models.member_outputs import member_outputs
from keras_snapshot.models.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.tuning.temperature import fit_temperature


def calibrate(
    ensemble: SnapshotEnsemble,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    output: str | int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: Any = "auto",
) -> SnapshotEnsemble:
    """Return an ensemble with the temperature that has the least log loss on validation data.

    The logits of the members' mean probability are divided by the temperature, so no predicted
    class changes. The new ensemble shares its members with `ensemble`, which is left unchanged.

    ```python
    ensemble = ks.calibrate(ensemble, x_val, y_val)
    print(ensemble.temperature)
    ```

    Args:
        ensemble: An ensemble that gives class probabilities or logits. An earlier temperature of
            the same output is replaced.
        x, y, sample_weight, batch_size, steps: Data unseen in training, as for `evaluate`.
        output: The name or index of the output, if several have classes.
        verbose: `"auto"` shows progress on a long pass, 1 always, and 0 never.
    """
    batches = read_batches(x, y, sample_weight, batch_size, steps, verbose)
    outputs = member_outputs(ensemble, batches, "calibrate", output=output, needs_classes=True)
    first = next(outputs)
    parts = predictions_of(itertools.chain([first], outputs))
    temperature = fit_temperature(parts, ensemble.member_weights)
    return derive(ensemble, temperatures={first.output.name: temperature})
