"""What a fine-tuned ensemble costs to serve, beside one averaged network and a hand-made ensemble.

Run it from the repository's root, on Linux, as `python -m benchmarks.pretrained_serving`. The
hand-made one is the same members as ordinary Keras files, each loaded and run by itself.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
from scipy.special import softmax

import keras_snapshot as ks
from benchmarks.pretrained_quality import read
from benchmarks.pretrained_sizes import held, in_new_process, show, size
from benchmarks.serving_times import median_seconds
from keras_snapshot.compat.trainer_utils import uncompiled

ROWS = 32


def write_files(run, folder, x):
    """The paths that each way of serving needs."""
    ensemble = ks.SnapshotEnsemble.from_directory(run, verbose=0)
    members = [folder / f"{number}.keras" for number in range(len(ensemble.members))]
    for number, path in enumerate(members):
        ensemble.save_member(number, path)
    with uncompiled(averaged := ks.average_weights(ensemble, x, verbose=0)):
        averaged.save(folder / "averaged.keras")
    return {"averaged": [folder / "averaged.keras"], "ensemble": [run], "hand-made": members}


def load(paths):
    if paths[0].is_dir():
        return [ks.SnapshotEnsemble.from_directory(paths[0], verbose=0)]
    return list(map(keras.saving.load_model, paths))


def memory_of(paths):
    np.asarray(keras.ops.ones(1))
    idle, _models = held(), load(paths)
    return held() - idle


def predict(models, x):
    """On TensorFlow, `predict` would also time the random waits of tf.data's autotuner."""
    return np.mean([softmax(one.predict_on_batch(x), -1) for one in models], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a directory that `pretrained_quality` has left")
    parser.add_argument("--data", required=True, help="the .npz that it was given")
    options = parser.parse_args()
    x = read(options.data)["train"][0][:ROWS]
    with tempfile.TemporaryDirectory() as folder:
        files = write_files(options.run, Path(folder), x)
        print("Members:", len(files["hand-made"]))
        show("Disk, MiB:", {name: sum(map(size, own)) for name, own in files.items()})
        show("Memory, MiB:", {name: in_new_process(memory_of, own) for name, own in files.items()})
        loads = {name: functools.partial(load, own) for name, own in files.items()}
        show("Loading, s:", median_seconds(loads, 0, rounds=3))
        models = {name: load(own) for name, own in files.items()}
    for rows in (1, ROWS):
        calls = {name: functools.partial(predict, own, x[:rows]) for name, own in models.items()}
        times = median_seconds(calls, 3)
        show(f"A batch of {rows}, ms:", {name: 1000 * one for name, one in times.items()})


if __name__ == "__main__":
    main()
