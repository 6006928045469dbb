"""A new ensemble from the members of another."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_snapshot.ground import objectives
from keras_snapshot.models import tying
from keras_snapshot.models.snapshot_ensemble import SnapshotEnsemble


def derive(
    ensemble: SnapshotEnsemble,
    *,
    indices: Sequence[int] | None = None,
    member_weights: Sequence[float] | None = None,
    temperatures: Mapping[str, float] | None = None,
    make: Callable[..., Any] | None = None,
) -> SnapshotEnsemble:
    """An ensemble like `ensemble` in all that is not given here. The members are not copied.

    Args:
        ensemble: It is left unchanged.
        indices: The members to keep, in their new order. Their views, weights and records in the
            run's history go with them.
        member_weights: A weight for each member that is kept.
        temperatures: By output name. The other outputs keep theirs.
        make: What makes the new model, if it is not of the ensemble's class.
    """
    kept = range(len(ensemble.members)) if indices is None else indices
    notes, run = ensemble._notes, ensemble.run
    if member_weights is None:
        member_weights = [ensemble.member_weights[index] for index in kept]
    derived = (make or functools.partial(type(ensemble), execution=ensemble.execution))(
        tying.AsTheyAre(ensemble.members[index] for index in kept),
        member_weights=member_weights,
        views=[ensemble.views[index] for index in kept],
        output_kinds=notes.output_kinds,
    )
    derived._notes.activations, derived._notes.loss_problem = notes.activations, notes.loss_problem
    derived._notes.temperatures = {**notes.temperatures, **(temperatures or {})}
    derived._restore(
        notes.signature.to_json() if notes.signature else None,
        run and {**run, "snapshots": [run["snapshots"][index] for index in kept]},
    )
    if found := objectives.of_model(ensemble):
        derived.compile(optimizer=None, **objectives.with_fresh_metrics(found))
    derived.run_eagerly = ensemble.run_eagerly
    derived.jit_compile = ensemble.jit_compile and derived.supports_jit
    return derived
