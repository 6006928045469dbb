"""Kill a training script at seeded random moments, and check its run after each kill.

python -m tests.store.kills --kills 100 [--best]
"""

import argparse
import collections
import contextlib
import functools
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import keras_snapshot as ks
from tests.helpers import ROOT, blobs, checkpoint, keeper, manifest, noisy

STEPS = [12, 24, 36, 48, 60]
HELD_OUT = noisy(200, seed=1)
SAVES = {
    "a snapshot": "run/.partial-snapshot*",
    "a manifest": "run/.partial-manifest.json",
    "a backup": "backup/.partial-*",
}


def train(folder, best, backup_first, save_freq):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(400, "relu") for _ in range(3)]  # So that a save takes a while.
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(0.02, momentum=0.9), "sparse_categorical_crossentropy")
    callbacks = [
        keras.callbacks.BackupAndRestore(folder / "backup", save_freq),
        keeper(folder / "run", restart=1 if save_freq == "epoch" else None)
        if best
        else checkpoint(folder / "run", len(STEPS), reinitialize=1),
    ]
    stepping = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: print(flush=True)
    )
    callbacks = [*callbacks[:: 1 if backup_first else -1], stepping]
    data = {"x": blobs(40)[0], "y": blobs(40)[1], "epochs": 6}
    if best:
        data = {"x": noisy(40)[0], "y": noisy(40)[1], "epochs": 8, "validation_data": HELD_OUT}
    sizes = {"batch_size": 4, "validation_batch_size": 200}
    return model.fit(**data, **sizes, shuffle=False, verbose=0, callbacks=callbacks)


def drafts(folder, save):
    """The half-written files of one kind, with their times, since an earlier kill leaves some."""
    try:
        return {(path, path.stat().st_mtime_ns) for path in folder.glob(SAVES[save])}
    except FileNotFoundError:
        return set()


def kill(folder, options, generator):
    """Start the script and kill it. Return where that was, or `None` if it finished first."""
    call = f"train(Path({str(folder)!r}), *{options!r})"
    command = [sys.executable, "-c", f"from tests.store.kills import *; {call}"]
    old = {save: drafts(folder, save) for save in SAVES}

    def is_saving(save):
        return drafts(folder, save) - old[save]

    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as script:
        for _ in range(generator.randint(1, 14)):
            script.stdout.readline()
        if aim := generator.choice([None, *SAVES]):
            while script.poll() is None and not is_saving(aim):
                pass
        time.sleep(generator.uniform(0, 0.03) * generator.choice([0, 1] if aim else [1]))
        script.kill()
    assert script.returncode in (0, -signal.SIGKILL)
    if script.returncode == 0:
        return None
    inside = list(filter(is_saving, SAVES))
    return f"inside the save of {inside[0]}" if inside else "elsewhere"


def checked_count(run, unbroken):
    """The snapshots of `run`, each of which is checked against that of the unbroken run."""
    count = len(manifest(run)["snapshots"]) if (run / "manifest.json").exists() else 0
    if count:
        ensemble = ks.SnapshotEnsemble.from_directory(run)
        assert [one["step"] for one in ensemble.run["snapshots"]] == STEPS[:count]
        for member, expected in zip(ensemble.members, unbroken.members, strict=False):
            for found, wanted in zip(member.get_weights(), expected.get_weights(), strict=True):
                np.testing.assert_array_equal(found, wanted)
    return count


def checked_best(folder, losses):
    """Whether the run has finished. It must be no worse than any epoch that a backup has passed."""
    run, position = folder / "run", folder / "backup/training_metadata.json"
    if not (run / "manifest.json").exists():
        return False
    is_finished = manifest(run)["status"] == "finished"
    epochs = json.loads(position.read_text())["epoch"] if position.exists() else 0
    if passed := losses[: len(losses) if is_finished else epochs]:
        found = ks.SnapshotEnsemble.from_directory(run).evaluate(*HELD_OUT, 200, verbose=0)
        assert abs(found - manifest(run)["selection"]["score"]) < 1e-5
        assert found <= min(passed) + 1e-5
    return is_finished


def survive(kills, seed, root, best=False):
    """Kill runs `kills` times in all, see each to its end, and count where the kills landed."""
    generator, tally = random.Random(seed), collections.Counter()

    def train_here(*arguments):
        with contextlib.redirect_stdout(None):
            return train(*arguments)

    @functools.cache
    def unbroken(save_freq):
        history = train_here(folder := root / f"unbroken-{save_freq}", best, True, save_freq)
        if best:
            return history.history["val_loss"]
        return ks.SnapshotEnsemble.from_directory(folder / "run")

    while tally.total() < kills:
        folder, count = Path(tempfile.mkdtemp(dir=root)), 0
        options = best, generator.random() < 0.5, generator.choice(["epoch", 3])
        while count < len(STEPS):
            if tally.total() == kills:
                train_here(folder, *options)
            elif place := kill(folder, options, generator):
                tally[place] += 1
            before = count
            if best:
                count = len(STEPS) * checked_best(folder, unbroken(options[-1]))
            else:
                count = checked_count(folder / "run", unbroken("epoch"))
            assert count >= before
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.store.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--best", action="store_true", help="under EnsembleCheckpoint")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        places = survive(arguments.kills, arguments.seed, Path(directory), arguments.best)
    print(f"No snapshot was lost, doubled or damaged. Kills: {dict(places)}")
