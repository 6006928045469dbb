"""One process of a distributed job: python -m tests.distribution.job SETUP FOLDER RANK PORT..."""

import contextlib
import json
import os
import sys
from pathlib import Path

import keras
import numpy as np

import keras_snapshot as ks
from keras_snapshot.compat.distribution import whole_batch
from tests.helpers import CrashError, blobs, checkpoint, crash_after, keeper

X, Y = blobs(32)


class Batches(keras.utils.PyDataset):
    """Global batches of 8, of which this process takes the rows `own`."""

    def __init__(self, own=slice(None)):
        super().__init__()
        self.own = own

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[8 * index : 8 * index + 8][self.own], Y[8 * index : 8 * index + 8][self.own]


def fit(data, *callbacks, scope=contextlib.nullcontext, **options):
    keras.utils.set_random_seed(0)
    with scope():
        hidden = keras.layers.Dense(8, "tanh", name="hidden")
        model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(4, "softmax")])
        optimizer = keras.optimizers.SGD(0.1, momentum=0.9, use_ema=True, ema_momentum=0.5)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    keras.utils.set_random_seed(0)
    options = {"epochs": 3, "shuffle": False, "verbose": 0, **options}
    model.fit(data, callbacks=list(callbacks), **options)
    return model


def snapshots(directory):
    """Every third step, so mostly in mid-epoch, with a redraw at each."""
    return checkpoint(directory, 4, reinitialize=2)


def rounds(data, directory, *callbacks, **options):
    """A run that only ever gets worse, so that it restarts."""
    ours = keeper(directory, restart=1, monitor="val_loss", mode="max")
    return fit(data, ours, *callbacks, epochs=5, validation_data=data, **options)


def on_tensorflow(setup, rank, ports):
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    if setup == "mirrored":
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    else:
        cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
        task = {"type": "worker", "index": rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        stock = tf.distribute.MultiWorkerMirroredStrategy
        strategy = (stock if setup == "stock" else ks.MultiWorkerStrategy)()
    # Split each batch, so that the global batches are those of one device.
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).with_options(options), strategy.scope


def on_jax(setup, rank, ports):
    import jax

    jax.config.update("jax_num_cpu_devices", 4 // len(ports))
    if ports[1:]:
        address = f"127.0.0.1:{ports[0]}"
        jax.distributed.initialize(address, len(ports), rank, cluster_detection_method="deactivate")
    if setup == "data":
        distribution = keras.distribution.DataParallel(auto_shard_dataset=False)
        data = Batches(slice(rank * 8 // len(ports), (rank + 1) * 8 // len(ports)))
    else:  # The model's axis runs across the processes, so that none holds a whole kernel.
        layouts = keras.distribution.LayoutMap(
            keras.distribution.DeviceMesh((2, 2), ["model", "batch"])
        )
        layouts[".*kernel"] = (None, "model")
        distribution = keras.distribution.ModelParallel(
            layout_map=layouts, batch_dim_name="batch", auto_shard_dataset=False
        )
        data = Batches()
    keras.distribution.set_distribution(distribution)
    return data, contextlib.nullcontext


def whole_batches(model):
    """Of types that no collective operation takes. The last batch leaves some replicas empty."""
    import tensorflow as tf

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    columns = np.arange(250, 255, dtype="uint8"), list("abcde"), np.arange(5) > 2
    data = tf.data.Dataset.from_tensor_slices(columns).batch(4).with_options(options)
    batches = model.distribute_strategy.experimental_distribute_dataset(data)
    whole = zip(*(whole_batch(model, one) for one in batches), strict=True)
    return [str(np.concatenate(column).tolist()) for column in whole]


def error_of(task):
    try:
        task()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main(setup, folder, rank, *ports):
    folder, rank = Path(folder), int(rank)
    start = on_jax if keras.backend.backend() == "jax" else on_tensorflow
    data, scope = start(setup, rank, ports)
    if setup == "stock":
        return {"error": error_of(lambda: fit(data, scope=scope))}
    run = folder / f"run{rank}"  # A directory each, to show who writes.

    def script(*more):
        backup = keras.callbacks.BackupAndRestore(folder / "backup", save_freq=2)
        return fit(data, backup, snapshots(run), *more, scope=scope)

    def fill_disk(epoch, logs):
        if epoch == 2 and rank == 0:
            (run / ".partial-manifest.json").symlink_to("/dev/full")

    found = {"unwritable": error_of(lambda: fit(data, snapshots("/proc/run"), scope=scope))}
    with contextlib.suppress(CrashError):
        script(crash_after(3))
    found["full"] = error_of(lambda: script(keras.callbacks.LambdaCallback(fill_disk)))
    model = script()
    with scope(), ks.SnapshotWriter(folder / f"own{rank}") as writer:
        found["own"] = [Path(writer.save(model, 12)).name, writer.last_step]
    backup = keras.callbacks.BackupAndRestore(folder / "backup")
    with contextlib.suppress(CrashError):
        rounds(data, folder / f"best{rank}", backup, crash_after(6), scope=scope)
    found["single"] = rounds(data, folder / f"best{rank}", backup, scope=scope).evaluate(
        data, verbose=0
    )
    with scope():
        ensemble = ks.SnapshotEnsemble.from_directory(folder / "run0")
    found["predictions"] = np.asarray(ensemble.predict(data, verbose=0)).tolist()
    if start is on_tensorflow:
        found["whole"] = whole_batches(model)
    found["scores"] = ensemble.evaluate(data, verbose=0)
    return found


if __name__ == "__main__":
    Path(sys.argv[2], f"result{sys.argv[3]}.json").write_text(json.dumps(main(*sys.argv[1:])))
