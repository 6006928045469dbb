"""The devices that a run uses, and a description of them."""

import contextlib
import importlib
import os
import platform
import sys

import keras

import keras_snapshot as ks

BACKEND = keras.backend.backend()
library = importlib.import_module(BACKEND)


def distribution(wanted, batch_size):
    """A context in which models divide each batch among the devices, if that is `wanted`."""
    if not wanted:
        return contextlib.nullcontext()
    if BACKEND == "tensorflow":
        devices = library.config.list_logical_devices("GPU")
        strategy = library.distribute.MirroredStrategy(
            devices or library.config.list_logical_devices("CPU")
        )
        count = strategy.num_replicas_in_sync
    elif BACKEND == "jax":
        strategy, count = keras.distribution.DataParallel(), library.device_count()
    else:
        sys.exit("--distribute needs KERAS_BACKEND=jax or KERAS_BACKEND=tensorflow.")
    if batch_size % count:
        sys.exit(f"--batch-size must be a multiple of the {count} devices. It is {batch_size}.")
    print(f"Training on {count} devices")
    return strategy.scope()


def hardware(distributed):
    names = []
    if BACKEND == "jax" and library.default_backend() != "cpu":
        names = [device.device_kind for device in library.devices()]
    elif BACKEND == "torch" and library.cuda.is_available():
        names = [library.cuda.get_device_name()]
    elif BACKEND == "tensorflow":
        gpus = library.config.get_visible_devices("GPU")
        names = [library.config.experimental.get_device_details(gpu)["device_name"] for gpu in gpus]
    if names:
        return f"{len(names)} × {names[0]}" if distributed else names[0]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return f"{cores} {platform.machine()} CPU core{'s' * (cores > 1)}"


def versions():
    return {
        "keras": keras.__version__,
        BACKEND: str(library.__version__),
        "keras_snapshot": ks.__version__,
    }
