"""Disk, memory and load time of five members on a pretrained model, beside one model's.

Run it from the repository's root, on Linux, as `python -m benchmarks.pretrained_sizes`. It needs
KerasHub. Memory is what a process holds beyond its imports, and each reading has a new process.
"""

import argparse
import ctypes
import gc
import json
import multiprocessing
import re
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import keras
import keras_hub
import numpy as np

import keras_snapshot as ks
from keras_snapshot.compat.backend import without_gradients
from keras_snapshot.compat.trainer_utils import uncompiled

MIB = 2**20
MEMBERS = 5
TEXTS = [f"Card number {n} has not arrived, and I have waited {n % 7} days." for n in range(32)]


def resnet18():
    """A new head on a frozen backbone."""
    model = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", num_classes=10
    )
    model.preprocessor.image_size, model.backbone.trainable = (64, 64), False
    return model


def distilgpt2():
    """LoRA of rank 4."""
    model = keras_hub.models.CausalLM.from_preset("hf://distilbert/distilgpt2")
    model.preprocessor.sequence_length = 32
    model.backbone.enable_lora(4)
    return model


def large():
    """100 million weights, none of them frozen."""
    return keras.Sequential([keras.Input((2500,)), *(keras.layers.Dense(2500) for _ in range(16))])


MODELS = {one.__name__: one for one in (resnet18, distilgpt2, large)}


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def held():
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return memory("VmRSS")


def peak_of(task):
    held()
    Path("/proc/self/clear_refs").write_text("5")  # The peak begins again.
    return task(), memory("VmHWM")


def size(path):
    return sum(one.stat().st_size for one in [path, *path.rglob("*")] if one.is_file()) / MIB


def write_run(name, folder):
    model, seconds = MODELS[name](), []
    with uncompiled(model):
        model.save(folder / "one.keras")
    with ks.SnapshotWriter(folder / "run", output_kinds="values") as writer:
        for step in range(MEMBERS):
            for weight in model.trainable_weights:
                weight.assign(weight + 1e-3)
            start = time.perf_counter()
            writer.save(model, step)
            seconds.append(time.perf_counter() - start)
    return {
        "one model's weights, MiB": 4 * model.count_params() / MIB,
        "one model's file, MiB": size(folder / "one.keras"),
        "the run, MiB": size(folder / "run"),
        "the first snapshot, s": seconds[0],
        "a later one, s": statistics.median(seconds[1:]),
    }


def load(folder, source):
    if source == "run":
        return ks.SnapshotEnsemble.from_directory(folder / source, verbose=0)
    return keras.saving.load_model(folder / f"{source}.keras")


def use(folder, source):
    """Load a model, and unless that was the saved ensemble, save it and export it."""
    np.asarray(keras.ops.ones(1))
    idle, name = held(), "ensemble" if source == "run" else "again"
    model, peak = peak_of(lambda: load(folder, source))
    found = {"held, MiB": held() - idle, "peak of loading": peak - idle}
    if source != "ensemble":
        file, export = folder / f"{name}.keras", folder / name
        with uncompiled(model):
            found["peak of saving"] = peak_of(lambda: model.save(file))[1] - idle
        if keras.backend.backend() != "torch":
            options = ready_for_keras(model) if source == "one" else {}
            found["peak of exporting"] = (
                peak_of(lambda: model.export(export, verbose=False, **options))[1] - idle
            )
        found |= {"its file, MiB": size(file), "its export, MiB": size(export)}
    return found


def ready_for_keras(model):
    """Call a model, as Keras's own export needs, and return the options of that export."""
    is_task = hasattr(model, "backbone")
    inputs = keras.tree.map_structure(made_up, model.input if is_task else model.inputs[0])
    model(inputs)
    if not is_task or keras.backend.backend() != "jax":
        return {}
    # JAX can trace a task only at one size, and not its gradients.
    specs = keras.tree.map_structure(
        lambda one: keras.InputSpec(one.dtype.name, (None, *one.shape[1:])), inputs
    )
    return without_gradients({"input_signature": [specs]})


def made_up(tensor):
    return keras.ops.ones([1, *(side or 32 for side in tensor.shape[1:])], tensor.dtype)


def load_times(folder):
    seconds = {source: [] for source in ("one", "run", "ensemble")}
    for _ in range(3):
        for source, own in seconds.items():
            keras.backend.clear_session()
            start = time.perf_counter()
            load(folder, source)
            own.append(time.perf_counter() - start)
    return {f"loading {source}, s": statistics.median(own) for source, own in seconds.items()}


def peak_of_fit(folder, with_callback):
    model, options = distilgpt2(), {"batch_size": 8, "epochs": 4, "verbose": 0}
    model.compile(keras.optimizers.Adam(1e-3))
    callbacks = [ks.EnsembleCheckpoint(folder / "best", verbose=0)] if with_callback else []
    return peak_of(
        lambda: model.fit(TEXTS[:16], validation_data=(TEXTS[16:],), callbacks=callbacks, **options)
    )[1]


def quietly(function, *arguments):
    with warnings.catch_warnings(action="ignore"):
        return function(*arguments)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(quietly, function, *arguments).result()


def show(title, figures):
    print(title, json.dumps({key: round(value, 2) for key, value in figures.items()}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*MODELS, "fit"], default=[*MODELS, "fit"])
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if name == "fit":
                plain, ours = (in_new_process(peak_of_fit, folder, one) for one in (False, True))
                show("fit:", {"the whole process's peak, MiB": plain, "with the callback": ours})
                continue
            show(f"{name}:", in_new_process(write_run, name, folder))
            for source in "one", "run", "ensemble":
                show(f"  {source}:", in_new_process(use, folder, source))
            show(" ", in_new_process(load_times, folder))


if __name__ == "__main__":
    main()
