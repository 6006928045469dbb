"""Error against cost, for each way to serve a snapshot run of a convnet on CIFAR-100."""

import json

import cifar_convnet
import keras
import numpy as np
from serving_times import ON_TENSORFLOW, compare

import keras_snapshot as ks


def cheaper_models(ensemble, training, validation, folder):
    path = folder / "distilled.keras"
    if not path.exists():
        keras.utils.set_random_seed(0)
        batches = cifar_convnet.Augmented(*training)
        ks.distill(ensemble, batches, verbose=2).save(path)
    newest = ks.SnapshotEnsemble.from_directory(folder / "run", last=3)
    options = {"batch_size": 250, "verbose": 0}
    selected = ks.select_members(ensemble, *validation, **options)
    return {
        "ensemble": ensemble,
        "cascade": ks.build_cascade(ensemble, *validation, **options),
        "selected cascade": ks.build_cascade(selected, *validation, **options),
        "distilled": keras.saving.load_model(path),
        "averaged": ks.average_weights(newest, training[0], steps=40, **options),
    }


def plot(rows, path):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for name, row in rows.items():
        point = row["cost"], row["error"]
        ax.plot(*point, "o", color="C0")
        ax.annotate(name, point, (7, 0), textcoords="offset points", va="center")
    ax.set(xlabel="Time at batch 256, in members", ylabel="Test error, %", xlim=(0, 6.2))
    ax.set_title("Five snapshots of a small convnet on CIFAR-100")
    ax.margins(y=0.15)
    figure.savefig(path, dpi=110)


def measure(data, folder, scratch, seconds):
    training, validation, (x, y) = cifar_convnet.splits(data)
    cifar_convnet.train(training, folder)
    ensemble, x = ks.SnapshotEnsemble.from_directory(folder / "run"), x.astype("float32")
    models = cheaper_models(ensemble, training, validation, folder)
    members = list(ks.SnapshotEnsemble.from_directory(folder / "run").members)
    rows = {}
    for name, model in {**models, "one member": members[-1]}.items():
        found = model.predict(x, 250, verbose=0)
        error, loss = (found.argmax(axis=1) != y).mean(), -np.log(found[range(len(y)), y]).mean()
        rows[name] = {"error": round(100 * error, 2), "log_loss": round(float(loss), 3)}
    each = ensemble.predict_members(x, batch_size=250, verbose=0).argmax(axis=2)
    rows["ensemble"]["members' errors"] = (100 * (each != y).mean(axis=1)).round(2).tolist()
    for name in ("cascade", "selected cascade"):
        counts = models[name].count_members(x, batch_size=250, verbose=0)
        rows[name]["members"] = round(float(counts.mean()), 2)
    times = compare(
        "CIFAR", models, members, lambda n: x[: 64 if n == 1 else 512], [1, 256], scratch, seconds
    )
    own = times["SavedModel" if ON_TENSORFLOW else "predict_on_batch", 256]
    for name, row in rows.items():
        row["cost"] = round(own[name] / own["one member"], 2)
    print(json.dumps(rows, indent=1))
    plot(rows, folder / "serving.png")
