"""Snapshot ensembles for Keras 3: train once, get several models, serve them as one."""

from typing import Any

from keras_snapshot.analysis.reporting import Report, report
from keras_snapshot.models.image_view import ImageView
from keras_snapshot.models.snapshot_cascade import SnapshotCascade
from keras_snapshot.models.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.training.cosine_cycles import CosineCycles
from keras_snapshot.training.cyclic_schedule import CyclicSchedule
from keras_snapshot.training.rolloff.loss_variation import LossVariation
from keras_snapshot.training.rolloff.rolloff_sgd import RolloffSGD
from keras_snapshot.training.snapshot_checkpoint import SnapshotCheckpoint
from keras_snapshot.training.triangular_cycles import TriangularCycles
from keras_snapshot.tuning.averaging import average_weights
from keras_snapshot.tuning.calibration import calibrate
from keras_snapshot.tuning.cascading import build_cascade
from keras_snapshot.tuning.distillation import distill
from keras_snapshot.tuning.selection import select_members

__version__ = "0.1.0.dev0"

__all__ = [
    "CosineCycles",
    "CyclicSchedule",
    "ImageView",
    "LossVariation",
    "Report",
    "RolloffSGD",
    "SnapshotCascade",
    "SnapshotCheckpoint",
    "SnapshotEnsemble",
    "TriangularCycles",
    "average_weights",
    "build_cascade",
    "calibrate",
    "distill",
    "report",
    "select_members",
]


def __getattr__(name: str) -> Any:
    if name != "MultiWorkerStrategy":  # It needs TensorFlow, so it is not in `__all__`.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from keras_snapshot.training.multi_worker_strategy import MultiWorkerStrategy

    return MultiWorkerStrategy
