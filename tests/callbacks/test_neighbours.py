"""The callback beside Keras's own, under KerasTuner, and with a DataLoader."""

import csv

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.helpers import (
    HAS_TENSORFLOW,
    assert_snapshots,
    checkpoint,
    distance,
    drive,
    equation_2,
    odometer,
    ones,
    opened,
    saved,
)

RATES = equation_2(0.1, 12, 2)


@pytest.mark.parametrize("order", [1, -1])
def test_beside_all_of_the_usual_callbacks(run, tmp_path, order):
    callbacks = [
        checkpoint(run, 2),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.EarlyStopping("val_loss", patience=3, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
        keras.callbacks.TerminateOnNaN(),
        *([keras.callbacks.TensorBoard(tmp_path / "board")] if HAS_TENSORFLOW else []),
    ]
    model = odometer()
    drive(model, 3, 4, *callbacks[::order], validation_data=(ones(1), ones(1)))
    assert_snapshots(run, RATES, [6, 12])
    with (tmp_path / "log.csv").open() as file:
        logged = [float(row["learning_rate"]) for row in csv.DictReader(file)]
    assert logged[:3] == pytest.approx([RATES[3], RATES[6], RATES[9]])
    best = keras.saving.load_model(tmp_path / "best.keras")
    assert distance(best) == distance(model) == pytest.approx(sum(RATES))


def test_early_stopping_keeps_the_snapshots_so_far_and_the_best_weights(run):
    stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)
    model = odometer()
    drive(model, 3, 4, stop, checkpoint(run, 2))
    assert saved(run, "step") == [6, 9]
    assert [distance(one) for one in opened(run)] == pytest.approx([sum(RATES[:6]), sum(RATES[:3])])
    assert distance(model) == pytest.approx(sum(RATES[:3]))


def test_terminate_on_nan_keeps_the_finite_snapshots(run):
    y = ones(12)
    y[8] = np.nan
    drive(odometer(), 12, 1, keras.callbacks.TerminateOnNaN(), checkpoint(run, 2), y=y)
    assert_snapshots(run, RATES, [6])


@pytest.mark.backends("torch")
def test_a_data_loader_trains_and_tunes(run):
    import torch

    rows = torch.utils.data.TensorDataset(torch.ones(3, 1), torch.ones(3, 1))
    loader = torch.utils.data.DataLoader(rows, shuffle=True)
    odometer().fit(loader, epochs=4, shuffle=False, verbose=0, callbacks=[checkpoint(run, 2)])
    assert_snapshots(run, RATES, [6, 12])
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    mean = (sum(RATES[:6]) + sum(RATES)) / 2
    assert ensemble.evaluate(loader, verbose=0) == pytest.approx(-mean)
    assert distance(ks.distill(ensemble, loader, label_weight=0, verbose=0)) < sum(RATES)


@pytest.mark.backends("tensorflow")
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_each_trial_of_keras_tuner_gets_a_run_of_its_own(run, tmp_path):
    import keras_tuner

    tuner = keras_tuner.GridSearch(
        lambda hp: odometer(hp.Choice("rate", [0.1, 0.2])), "loss", directory=tmp_path
    )
    callbacks = [checkpoint(run, 2)]
    tuner.search(ones(3), ones(3), batch_size=1, epochs=4, verbose=0, callbacks=callbacks)
    trials = tuner.oracle.trials
    assert len(trials) == 2
    for name, trial in trials.items():
        assert_snapshots(run / name, equation_2(trial.hyperparameters["rate"], 12, 2), [6, 12])
        assert saved(run / name, "epoch") == [2, 4]
