"""What adding `EnsembleCheckpoint` to a tuned training script gains, on ten tasks.

    python -m benchmarks.one_line FOLDER --csv one_line.csv --plot one_line.png

FOLDER has a file `TASK.npz` for each task. Each run is kept under --out, so the same command goes
on after an interruption, and processes with different --tasks can run side by side.
"""

import argparse
import csv
import json
import math
import warnings
from pathlib import Path

import keras

import keras_snapshot as ks
from benchmarks import one_line_tables, tasks

RATES = (0.001, 0.003, 0.01)
TUNING_SEED = 100
DEEP_ENSEMBLE = 5


class BestEpoch(keras.callbacks.Callback):
    """Holds the weights that `ModelCheckpoint(save_best_only=True)` would save."""

    loss = math.inf

    def on_epoch_end(self, epoch, logs=None):
        if logs["val_loss"] < self.loss:
            self.loss, self.weights = logs["val_loss"], self.model.get_weights()


class Task:
    def __init__(self, name, folder, out):
        self.name, self.data, self.out = name, tasks.load(folder, name), out / name
        self.has_classes = self.data["train"][1].dtype.kind != "f"

    def rows(self, seeds):
        for seed in range(seeds):
            for script in one_line_tables.SCRIPTS:
                found = self.run(script, self.tuned(script), seed, watched=True)
                yield from self._rows(script, seed, found, ("single", "calibrated", "ensemble"))
            found = self.run("held", self.tuned("held"), seed, watched=True)
            yield from self._rows("held", seed, found, ("single", "calibrated", "ensemble"))
            for budget in (1, 2):
                found = self.run("restart", self.tuned("restart"), seed, budget, watched=True)
                yield from self._rows(f"restart x{budget}", seed, found, ("ensemble",))
            found = self.run("cosine", self.tuned("cosine"), seed, budget=2)
            yield from self._rows("cosine x2", seed, found, ("single", "calibrated"))
        yield from self._rows("deep ensemble", 0, self.deep_ensemble(), ("calibrated", "ensemble"))

    def tuned(self, script):
        """The rate with the least validation loss. Only our recipes go by their ensemble."""
        is_ours = script not in one_line_tables.SCRIPTS
        runs = {one: self.run(script, one, TUNING_SEED, watched=is_ours) for one in RATES}
        return min(runs, key=lambda rate: runs[rate]["val_loss"])

    def run(self, script, rate, seed, budget=1, watched=False):
        folder = self._folder(script, rate, seed, budget, watched)
        return _kept(folder, lambda: self._train(folder, script, rate, seed, budget, watched))

    def deep_ensemble(self):
        """Separate cosine runs, each at its best epoch, beside the mean score of one of them."""
        rate, seeds = self.tuned("cosine"), range(DEEP_ENSEMBLE)

        def measure():
            each = [self.run("cosine", rate, seed)["calibrated"] for seed in seeds]
            paths = [self._folder("cosine", rate, seed) / "best.keras" for seed in seeds]
            mean = [sum(column) / len(each) for column in zip(*each, strict=True)]
            pooled = self._scores(self._calibrated(ks.SnapshotEnsemble.from_files(paths)))
            return {"rate": rate, "calibrated": mean, "ensemble": pooled}

        return _kept(self.out / "deep-ensemble", measure)

    def _folder(self, script, rate, seed, budget=1, watched=False):
        return self.out / f"{script}-x{budget}-{rate}-{seed}{'-watched' * watched}"

    def _train(self, folder, script, rate, seed, budget, watched):
        keras.backend.clear_session()
        keras.utils.set_random_seed(seed)
        (x, y), epochs, schedule = self.data["train"], budget * tasks.epochs_of(self.name), rate
        callbacks = [best := BestEpoch()]
        steps = epochs * math.ceil(len(x) / tasks.BATCH_SIZE)
        if script == "cosine":
            schedule = keras.optimizers.schedules.CosineDecay(rate, steps)
        elif script == "held":
            schedule = ks.WarmupStableDecay(rate, steps)
        elif script == "plateau":
            epochs *= 2  # As a limit.
            callbacks.append(keras.callbacks.ReduceLROnPlateau(factor=0.3, patience=3))
            callbacks.append(keras.callbacks.EarlyStopping(patience=8, restore_best_weights=True))
        if watched:
            restart = "all" if script == "restart" else None
            callbacks.append(ks.EnsembleCheckpoint(folder / "run", restart=restart, overwrite=True))
        model = tasks.build(self.name, self.data, schedule)
        options = {"validation_data": self.data["val"], "callbacks": callbacks, "verbose": 0}
        model.fit(x, y, tasks.BATCH_SIZE, epochs, **options)
        found = {"rate": rate, "val_loss": best.loss}
        if watched:
            ensemble = ks.SnapshotEnsemble.from_directory(folder / "run")
            found["val_loss"] = self._scores(ensemble, "val")[0]
        if seed != TUNING_SEED:
            model.set_weights(best.weights)
            model.save(folder / "best.keras")
            found["single"] = self._scores(model)
            found["calibrated"] = self._scores(self._calibrated(ks.SnapshotEnsemble([model])))
            found["ensemble"] = self._scores(ensemble) if watched else None
        return found

    def _calibrated(self, ensemble):
        if not self.has_classes:
            return ensemble
        return ks.calibrate(ensemble, *self.data["val"], batch_size=4096, verbose=0)

    def _scores(self, model, part="test"):
        """The loss, and the error rate or the absolute error."""
        loss, metric = model.evaluate(*self.data[part], batch_size=4096, verbose=0)
        return loss, 1 - metric if self.has_classes else metric

    def _rows(self, script, seed, found, models):
        run = {"task": self.name, "script": script, "rate": found["rate"], "seed": seed}
        for model in models:
            loss, error = (float(f"{value:.6g}") for value in found[model])
            yield {**run, "model": model, "loss": loss, "error": error}


def _kept(folder, measure):
    if not (path := folder / "result.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def main(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.one_line",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=tasks.TASKS, default=tasks.TASKS)
    parser.add_argument("--seeds", type=int, choices=range(1, 11), default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/one_line"))
    parser.add_argument("--csv", type=Path, help="where to write a row for each model")
    parser.add_argument("--plot", type=Path, help="where to write the figure")
    options = parser.parse_args(arguments)
    if missing := [one for one in options.tasks if not (options.folder / f"{one}.npz").exists()]:
        parser.error(f"{options.folder} has no .npz file for {missing}. Name others in --tasks.")
    warnings.filterwarnings("ignore", "Skipping variable loading")
    each = (Task(name, options.folder, options.out) for name in options.tasks)
    rows = [row for task in each for row in task.rows(options.seeds)]
    print(one_line_tables.as_text(rows))
    if options.csv:
        with options.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    if options.plot:
        one_line_tables.figure(rows).savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
