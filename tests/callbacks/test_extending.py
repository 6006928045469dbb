"""A finished run takes more cycles, and keeps the snapshots that it has."""

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.helpers import (
    CrashError,
    checkpoint,
    cosines,
    crash_after,
    distance,
    drive,
    manifest,
    odometer,
    ones,
    opened,
    saved,
)


def assert_cycles(run, *cycles):
    """Assert that an odometer was saved after each cycle, given as its peak and its length."""
    expected = np.cumsum([sum(cosines(peak, [length])) for peak, length in cycles])
    assert saved(run, "cycle") == list(range(1, len(cycles) + 1))
    np.testing.assert_allclose([distance(model) for model in opened(run)], expected, rtol=1e-5)


@pytest.fixture
def model(run):
    model = odometer()
    drive(model, 4, 2, checkpoint(run, 2))
    return model


def from_newest_snapshot(run, rate=0.1):
    model = odometer(rate)
    model.set_weights(opened(run)[1].get_weights())
    return model


@pytest.mark.parametrize("epochs", [(2, 5), (0, 3)], ids=["initial_epoch", "a call of its own"])
def test_the_new_cycles_fill_the_call(run, model, epochs):
    before = manifest(run)["snapshots"]
    drive(model, 4, epochs[1], checkpoint(run, 4), initial_epoch=epochs[0])
    assert manifest(run)["snapshots"][:2] == before
    assert_cycles(run, (0.1, 4), (0.1, 4), (0.1, 6), (0.1, 6))
    drive(model, 4, 1, checkpoint(run, 5))
    assert saved(run, "step") == [4, 8, 14, 20, 24]
    assert len(ks.SnapshotEnsemble.from_directory(run).members) == 5


def test_from_the_newest_snapshot_with_a_new_optimizer(run, model):
    drive(from_newest_snapshot(run, 0.05), 3, 1, checkpoint(run, 3))
    assert_cycles(run, (0.1, 4), (0.1, 4), (0.05, 3))


def test_with_a_longer_schedule_of_ones_own(run, model):
    model.optimizer.learning_rate = ks.CosineCycles(0.1, 16, 4)
    drive(model, 4, 4, checkpoint(run), initial_epoch=2)
    assert_cycles(run, *[(0.1, 4)] * 4)


def test_by_the_same_script_with_more_epochs_and_a_kept_backup(run, tmp_path):
    for count in (2, 2, 3):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", delete_checkpoint=False)
        drive(odometer(), 4, count, backup, checkpoint(run, count))
    assert_cycles(run, *[(0.1, 4)] * 3)


@pytest.mark.parametrize("crash", [1, 4, 8])
def test_an_extension_resumes(run, model, tmp_path, crash):
    def script(*more):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        drive(from_newest_snapshot(run), 6, 2, backup, checkpoint(run, 6), *more)

    with pytest.raises(CrashError):
        script(crash_after(crash))
    script()
    assert_cycles(run, (0.1, 4), (0.1, 4), *[(0.1, 3)] * 4)


def test_an_extension_begins_with_a_redraw(run, model):
    drive(model, 4, 1, checkpoint(run, 3, reinitialize="all"))
    assert distance(opened(run)[-1]) == pytest.approx(sum(cosines(0.1, [4])))


def test_another_model_does_not_extend_a_run(run, model):
    with pytest.raises(ValueError, match=f"load the weights of .*{saved(run, 'file')[1]}"):
        drive(odometer(), 4, 4, checkpoint(run, 4))


def test_asking_for_no_more_snapshots_says_how_to_extend(run, model):
    with pytest.raises(ValueError, match="ask for more than its 2 snapshots"):
        drive(model, 4, 2, checkpoint(run))


def test_the_schedule_is_plotted_through_every_extension(run, model):
    drive(from_newest_snapshot(run, 0.05), 3, 1, checkpoint(run, 3))
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    steps, rates = ks.report(ensemble, ones(2), ones(2)).plot_schedule().lines[0].get_data()
    assert list(steps) == list(range(1, 12))
    np.testing.assert_allclose(rates, cosines(0.1, [4, 4]) + cosines(0.05, [3]), rtol=1e-5)
