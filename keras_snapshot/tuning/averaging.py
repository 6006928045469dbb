"""One network with the mean of the members' weights (Izmailov et al., 2018)."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import architecture, probabilities
from keras_snapshot.ground.batches import read_batches, rows_in
from keras_snapshot.ground.output_kinds import Output
from keras_snapshot.models import randomness
from keras_snapshot.models.member_outputs import check_is_ensemble
from keras_snapshot.models.runner import lined_up
from keras_snapshot.models.side_by_side import SideBySide
from keras_snapshot.models.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.tuning import (
    batch_statistics,
    mean_weights,
    network_temperature,
    networks,
    sampling,
)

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
        ensemble: Members of one architecture. Their weights and its temperature count. The
            network has no view.
        x, y, batch_size, steps: Training data, as for `evaluate`. Labels are not needed.
        verbose: `"auto"` shows progress on a long pass, 1 always, and 0 never.
    """
    check_is_ensemble(ensemble, "average_weights")
    shares = ensemble._counted_shares()
    members = [ensemble.members[index] for index in ensemble._counted()]
    views = [ensemble.views[index] for index in ensemble._counted()]
    # Shuffled, since `steps` may read only the first rows.
    batches = read_batches(x, y, None, batch_size, steps, verbose, shuffle=True)
    first = list(_first_rows(batches, lambda batch: batch.inputs))
    known = ensemble._signature_for(first[0].inputs)
    expected = architecture.describe(members[-1])
    for member in members[:-1]:
        if found := architecture.difference(expected, member, may_vary=True):
            raise ValueError(
                f"`average_weights` needs members of one architecture, but in '{member.name}', "
                f"{found}. Use `distill`."
            )
    network = networks.copy_of(members[-1], known, "Give its custom layers `get_config`.")
    mean_weights.assign_mean(network, members, shares)
    places = batch_statistics.learning_places(network, first[0].inputs)
    sample = sampling.mixed_batches(itertools.chain(first, batches if places else ()))
    rows, least = sum(map(rows_in, sample)), batch_statistics.least_rows(network, places)
    if rows < least:
        raise ValueError(
            f"`average_weights` cannot measure the network on {rows} samples. Pass at least "
            f"{least}, and some thousands if you have them."
        )
    batch_statistics.recompute(network, places, ensemble, sample)

    def result(model: keras.Model, view: Any, inputs: Any) -> Any:
        # By each batch's statistics, since those of members may lag behind their weights.
        viewed = inputs if view is None else view(inputs)
        return lined_up(batch_statistics.run_by_batch(model, places, viewed)[0], view, inputs)

    pairs = [*zip(members, views, strict=True), (network, None)]
    side_by_side = SideBySide(ensemble, lambda one: [result(*pair, one) for pair in pairs], network)
    stacks = list(map(side_by_side.on_batch, _first_rows(iter(sample), lambda inputs: inputs)))
    is_random = randomness.is_random(network, [known.inputs], {})
    for output, each in zip(known.outputs, zip(*stacks, strict=True), strict=True):
        _check_has_not_collapsed(output, [values for values, _ in each], shares, is_random)
    temperatures = networks.temperatures_of(ensemble, known)
    left = network_temperature.fold(network, known, temperatures, sample[0])
    return networks.as_drop_in(network_temperature.appended(network, known, left), ensemble, known)


def _first_rows(batches: Iterator[Any], inputs_of: Callable[[Any], Any]) -> Iterator[Any]:
    rows = 0
    while rows < _CHECKED_ROWS and (batch := next(batches, None)) is not None:
        rows += rows_in(inputs_of(batch))
        yield batch


def _check_has_not_collapsed(
    output: Output, batches: list[Any], shares: list[float], is_random: bool
) -> None:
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
    if np.isnan(values[:-1]).any():
        raise networks.not_finite("average_weights", f"the members' output '{output.name}' is NaN")
    values = np.where(np.isinf(values) & (values == values[0]), 0, values)  # As a mask gives.
    pooled = probabilities.pooled(values[:-1], shares)
    *members, network = (float(np.mean((own - pooled) ** 2)) for own in values)
    usual, variance = float(np.dot(shares, members)), float(pooled.var(axis=0).mean())
    if is_random:  # Its draws are its own, and those of the members are part of their mean.
        usual = usual * 4 if len(shares) > 1 else network
    if not network <= usual + _LEEWAY * variance + 1e-12:
        unit = variance or 1.0
        raise ValueError(
            f"The averaged network has collapsed: its output '{output.name}' is off the ensemble's "
            f"by {network / unit:.0%} of that one's variance, and a member by {usual / unit:.0%}. "
            "The members lie in different basins, as after `reinitialize` or separate runs, or "
            "need their views. Average fewer, newer snapshots, or use `distill`."
        )
