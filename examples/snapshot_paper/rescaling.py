"""The variation `--rescale`, in which redrawn weights keep their old norms."""

import json
from pathlib import Path

from keras import ops

import keras_snapshot as ks


class RescalingCheckpoint(ks.SnapshotCheckpoint):
    """Before a normalization, a weight's norm sets how fast it learns. This keeps that speed."""

    restarts = ()

    def on_train_batch_begin(self, batch, logs=None):
        manifest = Path(self.directory, "manifest.json")
        if not self.restarts and manifest.exists():
            self.restarts = json.loads(manifest.read_text())["plan"]["snapshot_steps"]
        restarting = int(self.model.optimizer.iterations.numpy()) in self.restarts
        weights = self.model.trainable_weights if restarting else []
        norms = [_norm(weight) for weight in weights]
        super().on_train_batch_begin(batch, logs)
        for weight, old in zip(weights, norms, strict=True):
            if new := _norm(weight):
                weight.assign(weight * (old / new))


def _norm(weight):
    return float(ops.convert_to_numpy(ops.sqrt(ops.sum(ops.square(weight)))))
