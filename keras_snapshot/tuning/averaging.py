"""One network with the mean of the members' weights (Izmailov et al., 2018)."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import architecture, copying, probabilities
from keras_snapshot.ground.batches import Batch, read_batches, rows_in
from keras_snapshot.ground.output_kinds import Output
from keras_snapshot.models.member_outputs import check_is_ensemble
from keras_snapshot.models.side_by_side import SideBySide
from keras_snapshot.models.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.tuning import batch_statistics, networks

_CHECKED_ROWS = 512
_LEEWAY = 0.1


def average_weights(
    ensemble: SnapshotEnsemble,
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: Any = "auto",
) -> keras.Model:
    """Return one network with the members' mean weights, and batch statistics that fit them.

    This works for members in one basin of the loss. If the result has collapsed, as it does for
    others, it raises. `ensemble` is left unchanged.

    ```python
    network = ks.average_weights(ensemble, x_train)
    ```

    Args:
        ensemble: Members of one architecture. Their weights in it count; views do not.
        x, y, batch_size, steps: Training data, as for `evaluate`. Labels are not needed.
        verbose: `"auto"` shows progress on a long pass, 1 always, and 0 never.
    """
    check_is_ensemble(ensemble, "average_weights")
    shares = ensemble._counted_shares()
    members = [ensemble.members[index] for index in ensemble._counted()]
    # Shuffled, since batches of one class would not have the data's statistics.
    batches = read_batches(x, y, None, batch_size, steps, verbose, shuffle=True)
    first = list(_first_rows(batches))
    known = ensemble._signature_for(first[0].inputs)
    expected = architecture.describe(members[-1])
    for member in members[:-1]:
        if found := architecture.difference(expected, member):
            raise ValueError(
                f"`average_weights` needs members of one architecture, but in '{member.name}', "
                f"{found}. Use `distill`."
            )
    network = networks.copy_of(members[-1], known, "Give its custom layers `get_config`.")
    columns = zip(*(member.weights for member in members), strict=True)
    copying.set_weights(network, (_mean(column, shares) for column in columns))
    places = batch_statistics.learning_places(network, first[0].inputs)

    def results(inputs: Any) -> list[Any]:
        # By each batch's statistics, since those of members may lag behind their weights.
        return [
            batch_statistics.run_by_batch(one, places, inputs)[0] for one in [*members, network]
        ]

    side_by_side = SideBySide(ensemble, results, network)
    stacks = [side_by_side.on_batch(batch.inputs) for batch in first]
    for output, each in zip(known.outputs, zip(*stacks, strict=True), strict=True):
        _check_has_not_collapsed(output, [values for values, _ in each], shares)
    inputs = (batch.inputs for batch in itertools.chain(first, batches))
    batch_statistics.recompute(network, places, ensemble, inputs)
    return networks.as_drop_in(network, ensemble, known)


def _first_rows(batches: Iterator[Batch]) -> Iterator[Batch]:
    rows = 0
    while rows < _CHECKED_ROWS and (batch := next(batches, None)):
        rows += rows_in(batch.inputs)
        yield batch


def _mean(column: Iterable[keras.Variable], shares: list[float]) -> Any:
    values = [np.asarray(weight.numpy()) for weight in column]
    is_real = "float" in values[-1].dtype.name
    if all(np.array_equal(one, values[-1]) for one in values) or not is_real:
        return values[-1]
    mean = sum(share * one.astype(np.float64) for share, one in zip(shares, values, strict=True))
    return np.asarray(mean).astype(values[-1].dtype)


def _check_has_not_collapsed(output: Output, batches: list[Any], shares: list[float]) -> None:
    """Raise if the network, which is the last in `batches`, strays further than members do.

    Within one basin it lies nearer to the ensemble than they. The unit is the variance of the
    ensemble's output, so a network that gives a constant scores 1.
    """
    if "float" not in batches[0].dtype.name:
        return
    if probabilities.has_classes(output):
        batches = [probabilities.of_members(values, output) for values in batches]
    width = batches[0].shape[-1] if len({one.shape[-1] for one in batches}) == 1 else 1
    width = width if batches[0].ndim > 2 else 1
    values = np.concatenate([one.reshape(len(one), -1, width) for one in batches], 1, dtype=float)
    pooled = probabilities.pooled(values[:-1], shares)
    *members, network = (float(np.mean((own - pooled) ** 2)) for own in values)
    usual, variance = float(np.dot(shares, members)), float(pooled.var(axis=0).mean())
    if not network <= usual + _LEEWAY * variance + 1e-12:
        unit = variance or 1.0
        raise ValueError(
            f"The averaged network has collapsed: its output '{output.name}' is off the ensemble's "
            f"by {network / unit:.0%} of that one's variance, and a member by {usual / unit:.0%}. "
            "The members lie in different basins, as after `reinitialize` or separate runs. "
            "Average fewer, newer snapshots, or use `distill`."
        )
