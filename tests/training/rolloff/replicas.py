"""Trains on two replicas, and prints what was measured. The tests run this as a program."""

import json
import sys

import keras
import numpy as np

import keras_snapshot as ks
from tests.helpers import odometer


def train(batch_size, losses, weights):
    model, variation = odometer(ks.RolloffSGD(0.1, l2=0.01)), ks.LossVariation(keep_history=True)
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


if __name__ == "__main__":
    with scope():
        print(json.dumps(train(*json.loads(sys.argv[1]))))
