"""Snapshot ensembles for Keras 3: train once, get several models, serve them as one."""

from typing import Any

from keras_snapshot.analysis.reporting import Report, report
from keras_snapshot.callbacks.ensemble_checkpoint import EnsembleCheckpoint
from keras_snapshot.callbacks.snapshot_checkpoint import SnapshotCheckpoint
from keras_snapshot.ensemble.image_view import ImageView
from keras_snapshot.ensemble.snapshot_cascade import SnapshotCascade
from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.momentum.loss_variation import LossVariation
from keras_snapshot.momentum.rolloff_sgd import RolloffSGD
from keras_snapshot.schedules import (
    CosineCycles,
    CyclicSchedule,
    TriangularCycles,
    WarmupStableDecay,
)
from keras_snapshot.store.writer import SnapshotWriter
from keras_snapshot.tuning.averaging import average_weights
from keras_snapshot.tuning.conformalization import conformalize
from keras_snapshot.tuning.distillation import distill
from keras_snapshot.tuning.selection import build_cascade, calibrate, select_members

__version__ = "0.1.0.dev0"

__all__ = [
    "CosineCycles",
    "CyclicSchedule",
    "EnsembleCheckpoint",
    "ImageView",
    "LossVariation",
    "Report",
    "RolloffSGD",
    "SnapshotCascade",
    "SnapshotCheckpoint",
    "SnapshotEnsemble",
    "SnapshotWriter",
    "TriangularCycles",
    "WarmupStableDecay",
    "average_weights",
    "build_cascade",
    "calibrate",
    "conformalize",
    "distill",
    "report",
    "select_members",
]


def __getattr__(name: str) -> Any:
    if name != "MultiWorkerStrategy":  # It needs TensorFlow, so it is not in `__all__`.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from keras_snapshot.compat.multi_worker import MultiWorkerStrategy

    return MultiWorkerStrategy
