"""The weights that a run's snapshots have in its ensemble, unless the user gives others.

Under a convex loss, an ensemble's loss is the mean of its members', less a gain from their
disagreeing. So snapshots join the newest while the gain to be expected covers their excess.
"""

from keras_snapshot.store.manifest import Manifest, Snapshot

_GAIN_FROM_NOISE = 0.01  # As a share of the loss.
_GAIN_FROM_OVERFITTING = 0.07  # As a share of how far the validation loss is above the training's.


def default_shares(run: Manifest, files: list[str]) -> list[float]:
    """For these of its members, oldest first. They need not sum to 1."""
    snapshots = [one for one in run.members if one.file in files]
    if not (run.weighs_by_loss and snapshots):
        return [one.weight or 1.0 for one in snapshots]
    *earlier, newest = snapshots
    # `EarlyStopping` leaves a newest snapshot with no metrics, and with the best weights.
    measured = [one for one in snapshots if one.metrics]
    name = "val_loss" if all("val_loss" in one.metrics for one in measured) else "loss"
    losses = {
        i: loss for i, one in enumerate(snapshots) if (loss := one.metrics.get(name)) is not None
    }
    if not losses:
        return [1.0] * len(snapshots)
    own = losses.pop(len(earlier), min(losses.values()))
    gain = _GAIN_FROM_NOISE * abs(own) + _GAIN_FROM_OVERFITTING * _gap(newest)
    shares, excess = [0.0] * len(earlier) + [1.0], 0.0
    for index in sorted(losses, key=losses.__getitem__):
        excess += losses[index] - own
        if excess > gain * sum(shares):
            break
        shares[index] = 1.0
    return shares


def _gap(snapshot: Snapshot) -> float:
    trained, validated = map(snapshot.metrics.get, ("loss", "val_loss"))
    return 0.0 if trained is None or validated is None else max(validated - trained, 0.0)
