"""What makes a resumed run repeat an unbroken one."""

import json
import shutil
import time

import keras
import numpy as np

from examples.snapshot_paper import machine


class Backup(keras.callbacks.BackupAndRestore):
    """`BackupAndRestore` that saves after an epoch now and then, with the time of each epoch.

    The data and the seeds can start again only at an epoch's start. So Keras writes to a scratch
    folder, and only one that ends an epoch is kept. The last epoch always has a backup,
    unless the run `ends_with_choice`, which needs `fit` to be called again after a kill.

    Attributes:
        seconds: The duration of each epoch so far. Its length is the epoch to go on from.
    """

    # It saves only between epochs. Without this, Keras waits for the device after every batch.
    async_safe = True

    def __init__(self, directory, interval, ends_with_choice=False):
        self.directory, self.scratch, self.interval = directory, directory / "scratch", interval
        self.ends_with_choice = ends_with_choice
        super().__init__(str(self.scratch))
        self.newest = max(directory.glob("epoch-*"), default=None)
        self.seconds = json.loads((self.newest / "seconds.json").read_text()) if self.newest else []

    def on_train_begin(self, logs=None):
        if self.scratch.exists():
            shutil.rmtree(self.scratch)
        if self.newest:
            shutil.copytree(self.newest, self.scratch)
        super().on_train_begin(logs)
        self.counted_to = self.saved_at = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        now = time.perf_counter()
        self.seconds.append(now - self.counted_to)
        self.counted_to = now
        # On a GPU an epoch may take under a second, not much more than a backup.
        is_last = epoch + 1 == self.params["epochs"]
        if self.ends_with_choice if is_last else now - self.saved_at < self.interval:
            return
        super().on_epoch_end(epoch, logs)
        (self.scratch / "seconds.json").write_text(json.dumps(self.seconds))
        self.newest = self.scratch.rename(self.directory / f"epoch-{epoch + 1:07}")
        for older in set(self.directory.glob("epoch-*")) - {self.newest}:
            shutil.rmtree(older)
        self.saved_at = time.perf_counter()


class SeedEachEpoch(keras.callbacks.Callback):
    """Makes crops and dropout depend on the seed and the epoch alone: Keras saves no such state."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def on_epoch_begin(self, epoch, logs=None):
        generator = np.random.default_rng([self.seed, epoch, 1])
        for variable in self.model.variables:
            if variable.name == "seed_generator_state":
                variable.assign(np.array([generator.integers(2**30), 0], variable.dtype))
        self.torch_seed = int(generator.integers(2**30))

    def on_train_batch_begin(self, batch, logs=None):
        # PyTorch's dropout uses the global generator, from which a loader draws when it starts.
        if batch == 0 and machine.BACKEND == "torch":
            machine.library.manual_seed(self.torch_seed)
