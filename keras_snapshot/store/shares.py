"""The weights that a run's snapshots have in its ensemble, unless the user gives others."""

from keras_snapshot.store.manifest import Manifest


def default_shares(run: Manifest, files: list[str]) -> list[float]:
    """For these of its members, oldest first. They need not sum to 1."""
    snapshots = [one for one in run.members if one.file in files]
    return [one.weight or 1.0 for one in snapshots]
