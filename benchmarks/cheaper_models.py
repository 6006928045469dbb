"""What a cascade, `max_members=1` and `distill` keep of an ensemble's gain, on ten tasks.

Run it from the repository's root, as `python -m benchmarks.cheaper_models FOLDER`. The control is
the student of `distill`, trained as long on the labels alone. With `--times`, it times cascades.
"""

import tempfile
from pathlib import Path

import keras

import keras_snapshot as ks
from benchmarks import kept_runs, serving_times, tasks

QUIET = {"batch_size": 1024, "verbose": 0}
SERVED_BATCH = 256


def scores(model, data):
    """The test loss, and the error rate or the absolute error."""
    loss, metric = model.evaluate(*data["test"], **QUIET)
    return {"loss": loss, "error": metric if data["test"][1].dtype.kind == "f" else 1 - metric}


def models(options, task, data):
    """Yield each one with its name."""
    own, ensemble = kept_runs.trained(options, task)
    yield "own", own
    yield "ensemble", ensemble
    yield "max_members=1", (single := kept_runs.trained(options, task, max_members=1)[1])
    for name, share in ("distilled", 0.5), ("control", 1):
        keras.utils.set_random_seed(0)
        how = {"label_weight": share, "batch_size": tasks.BATCH_SIZE, "verbose": 0}
        yield name, ks.distill(ensemble, *data["train"], **how)
    if data["val"][1].dtype.kind != "f":
        yield from cascades(ensemble, single, data["val"]).items()


def cascades(ensemble, single, held_out):
    """By default, with a tolerance for the total alone, and with the single network in it."""
    # With half of the weight, it is the likeliest first stage.
    members, shares = [*ensemble.members, *single.members], [*ensemble.member_weights, 1]
    joined = ks.calibrate(ks.SnapshotEnsemble(members, member_weights=shares), *held_out, **QUIET)
    joined.compile(loss=ensemble.loss, metrics=["accuracy"])
    return {
        "cascade": ks.build_cascade(ensemble, *held_out, **QUIET),
        "cascade, total": ks.build_cascade(ensemble, *held_out, per_class=False, **QUIET),
        "cascade, single": ks.build_cascade(joined, *held_out, **QUIET),
    }


def rows(options):
    for task in options.tasks:
        data = tasks.load(options.folder, task)
        for name, model in models(options, task, data):
            members = len(getattr(model, "members", [model]))
            if isinstance(model, ks.SnapshotCascade):
                members = float(model.count_members(data["test"][0], **QUIET).mean())
            yield {"task": task, "model": name, "members": members, **scores(model, data)}


def time_cascades(options):
    for task in options.tasks:
        data, ensemble = tasks.load(options.folder, task), kept_runs.trained(options, task)[1]
        each = cascades(ensemble, kept_runs.trained(options, task, max_members=1)[1], data["val"])
        x = data["test"][0][: 32 * SERVED_BATCH]
        with tempfile.TemporaryDirectory() as folder:
            how = lambda _, x=x: x, [SERVED_BATCH], Path(folder), 5
            serving_times.compare(task, each, list(ensemble.members), *how)


if __name__ == "__main__":
    parser = kept_runs.parser(__doc__)
    parser.add_argument("--times", action="store_true")
    arguments = parser.parse_args()
    if arguments.times:
        time_cascades(arguments)
    else:
        kept_runs.write(rows(arguments), arguments.csv)
