"""Trains on two replicas, and prints what was measured. The tests run this as a program."""

import json
import sys

import keras
import numpy as np

import keras_snapshot as ks
from tests.helpers import odometer
from tests.momentum.common import replay


def train(batch_size, losses, weights):
    optimizer = keras.optimizers.LossScaleOptimizer(ks.RolloffSGD(0.1, l2=0.01))
    model, variation = odometer(optimizer), ks.LossVariation(keep_history=True)
    x, y = np.ones((len(losses), 1), "float32"), np.float32(losses)[:, None]
    options = {"sample_weight": np.float32(weights), "validation_data": (x, y), "shuffle": False}
    logs = model.fit(x, y, batch_size, 2, 0, [variation], **options).history
    after = model.evaluate(x, y, batch_size, verbose=0)
    return {**variation.history, "epochs": logs["loss_cv"], "after": after}


def scope():
    if keras.backend.backend() == "jax":
        assert len(keras.distribution.list_devices("cpu")) == 2
        return keras.distribution.DataParallel(
            devices=keras.distribution.list_devices("cpu")
        ).scope()
    import tensorflow as tf

    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()


def train_one_rank(rank, meeting_place, losses):
    """Under PyTorch each replica is a process, which brings its own half of every batch."""
    import torch.distributed

    torch.distributed.init_process_group("gloo", meeting_place, world_size=2, rank=rank)
    history = replay(odometer(ks.RolloffSGD(0.1)), losses[rank::2], 4)
    torch.distributed.destroy_process_group()
    return history


if __name__ == "__main__" and keras.backend.backend() == "torch":
    print(json.dumps(train_one_rank(*json.loads(sys.argv[1]))))
elif __name__ == "__main__":
    with scope():
        print(json.dumps(train(*json.loads(sys.argv[1]))))
