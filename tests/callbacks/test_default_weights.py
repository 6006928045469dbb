"""By default the ensemble of `SnapshotCheckpoint` leaves out the snapshots that would spoil it."""

import json

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.helpers import (
    assert_snapshots,
    checkpoint,
    cosines,
    distance,
    drive,
    manifest,
    odometer,
    opened,
    saved,
)


def weights_after(run, validation_losses, **options):
    """Which snapshots count, in a run that has recorded these and a training loss of 0.1."""
    count = len(validation_losses)
    drive(odometer(), 1, count, ks.SnapshotCheckpoint(run, count, verbose=0, **options))
    recorded = manifest(run)
    for snapshot, loss in zip(recorded["snapshots"], validation_losses, strict=True):
        snapshot["metrics"] = {"loss": 0.1, "val_loss": loss}
    (run / "manifest.json").write_text(json.dumps(recorded))
    return [bool(one) for one in ks.SnapshotEnsemble.from_directory(run).member_weights]


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([0.5, 0.2, 0.1005, 0.1], [False, False, True, True]),  # Still improving.
        ([0.30, 0.31, 0.33, 0.35], [True] * 4),  # Overfitting.
        ([1.5, 0.96, 0.92, 0.9], [False, True, True, True]),  # Far above the training loss.
    ],
)
def test_snapshots_join_the_newest_by_their_validation_loss(run, losses, expected):
    assert weights_after(run, losses) == expected


def test_the_plain_mean_is_kept_on_request(run):
    assert weights_after(run, [0.9, 0.1], member_weights="equal") == [True, True]
    with pytest.raises(ValueError, match='"auto" or "equal"'):
        ks.SnapshotCheckpoint(run, member_weights=[1, 2])


def test_a_short_run_is_no_worse_than_its_newest_member(run):
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    y, model = x.sum(axis=1), keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x, y, 16, 5, verbose=0, callbacks=[ks.SnapshotCheckpoint(run, verbose=0)])
    default, mean = (
        ks.SnapshotEnsemble.from_directory(run, member_weights=one).evaluate(x, y, verbose=0)
        for one in (None, "equal")
    )
    assert default <= model.evaluate(x, y, verbose=0) * (1 + 1e-5) < mean / 5


@pytest.mark.parametrize(("lengths", "t_mul"), [([4, 8, 16], 2.0), ([41, 41], 1.0)])
def test_it_follows_kerass_own_restarts(run, lengths, t_mul):
    rate = keras.optimizers.schedules.CosineDecayRestarts(0.1, lengths[0], t_mul)
    model, ends = odometer(rate), np.cumsum(lengths).tolist()
    drive(model, ends[-1] // 2, 2, checkpoint(run))
    if t_mul == 1:  # Compiled, this one restarts a step late, which the first snapshot never sees.
        assert saved(run, "step") == ends
        assert distance(opened(run)[0]) == pytest.approx(sum(cosines(0.1, [41])), rel=1e-5)
    else:
        assert_snapshots(run, cosines(0.1, lengths), ends)
