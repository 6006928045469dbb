"""Error against cost, for each way to serve a snapshot run of a convnet on CIFAR-100."""

import json

import cifar_convnet
import keras
import numpy as np
from serving_times import ON_TENSORFLOW, compare

import keras_snapshot as ks

DISTILLED_EPOCHS = 6


def cheaper_models(ensemble, training, validation, folder):
    path = folder / "distilled.keras"
    if not path.exists():
        keras.utils.set_random_seed(0)
        batches = cifar_convnet.Augmented(*training)
        ks.distill(ensemble, batches, epochs=DISTILLED_EPOCHS, verbose=2).save(path)
    newest = ks.SnapshotEnsemble.from_directory(folder / "run", last=2)
    return {
        "ensemble": ensemble,
        "cascade": ks.build_cascade(ensemble, *validation, batch_size=250, verbose=0),
        "distilled": keras.saving.load_model(path),
        "averaged": ks.average_weights(newest, training[0], batch_size=250, steps=40, verbose=0),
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
    counts = models["cascade"].count_members(x, batch_size=250, verbose=0)
    rows["cascade"]["members"] = round(float(counts.mean()), 2)
    timed = {name: models[name] for name in ("ensemble", "cascade", "distilled", "averaged")}
    times = compare(
        "CIFAR", timed, members, lambda n: x[: 128 + 384 * (n > 1)], [1, 256], scratch, seconds
    )
    own = times["SavedModel" if ON_TENSORFLOW else "predict_on_batch", 256]
    for name, row in rows.items():
        row["cost"] = round(own[name] / own["one member"], 2)
    print(json.dumps(rows, indent=1))
    plot(rows, folder / "serving.png")
