"""Result files and tables, and how their runs differ from the paper's and from each other."""

import csv
import json
import sys

from examples.snapshot_paper import methods, paper

NEEDED = {"error", "log_loss", "members", "settings", "train_images", "judged_images", "hardware"}
# The columns of a CSV table. The settings are in the order that a result has them.
SETTINGS = (
    *("network", "data", "method", "epochs", "batch_size", "learning_rate", "l2", "num_snapshots"),
    *("precision", "augment", *methods.PLAIN_CYCLES),
    *("distribute", "validation", "train_size", "seed"),
)
SCORES = ("error", "log_loss")
OTHERS = (
    *("train_images", "judged_images", "seconds", "first_epoch_seconds", "hardware", "versions"),
    *("snapshot_steps", "schedule", "correlation"),
)
COLUMNS = (
    *SETTINGS,
    "split",
    *(prefix + score for prefix in ("", "views_", "members_") for score in SCORES),
    *OTHERS,
)
TEXT_COLUMNS = {"network", "data", "method", "precision", "split", "hardware"}  # The rest are JSON.
WORDS = {
    "epochs": "{} epochs",
    "batch_size": "batch {}",
    "learning_rate": "rate {:g}",
    "l2": "L2 {:g}",
    "num_snapshots": "{} snapshots",
    "precision": "{}",
    "first_cycle": "first cycle {:.0%}",
    "reinitialize": "last {} redrawn",
    "restart_peak": "later peaks ×{:g}",
    "restart_warmup": "warm-up {:.0%}",
}
SWITCHES = {
    ("augment", True): "crops and flips",
    ("augment", False): "no augmentation",
    ("reinitialize", 0): "nothing redrawn",
    ("triangular", True): "triangular",
    ("rescale", True): "rescaled",
    ("distribute", True): "several devices",
}


def read(paths):
    """The results in these files, and in those under these directories, each one once."""
    results = []
    for path in paths:
        files = sorted([*path.rglob("*.json"), *path.rglob("*.csv")]) if path.is_dir() else [path]
        found = [result for file in files for result in _results_in(file)]
        if not found:
            sys.exit(
                f"{path} holds no result. Name a result.json, a table written by --csv, or a "
                "directory that has some."
            )
        results += [result for i, result in enumerate(found) if result not in results + found[:i]]
    return results


def _results_in(file):
    try:
        found = _read_csv(file) if file.suffix == ".csv" else [json.loads(file.read_bytes())]
    except (OSError, ValueError, KeyError, csv.Error) as error:
        sys.exit(f"{file} cannot be read as a result: {error}")
    return [one for one in found if isinstance(one, dict) and one.keys() >= NEEDED]


def _read_csv(path):
    # A directory may hold other tables, in any encoding.
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        rows = csv.DictReader(file)
        return [*map(_from_row, rows)] if set(rows.fieldnames or ()) >= set(COLUMNS) else []


def _from_row(row):
    cells = {
        key: row[key] if key in TEXT_COLUMNS else json.loads(row[key])
        for key in COLUMNS
        if row[key]
    }
    result = {key: cells[key] for key in (*SCORES, *OTHERS) if key in cells}
    result["settings"] = {key: cells[key] for key in SETTINGS if key in cells}
    members = zip(*(cells[f"members_{score}"] for score in SCORES), strict=True)
    result["members"] = [dict(zip(SCORES, member, strict=True)) for member in members]
    if "views_error" in cells:
        result["with_views"] = {score: cells[f"views_{score}"] for score in SCORES}
    return result


def write_csv(results, path):
    """A row for each run, from which `read` gives the same results back."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(_to_row, results))


def _to_row(result):
    cells = {**result, **result["settings"]}
    cells["split"] = "validation" if cells["validation"] else "test"
    for score in SCORES:
        cells[f"members_{score}"] = [member[score] for member in result["members"]]
        if "with_views" in result:
            cells[f"views_{score}"] = result["with_views"][score]
    return {
        key: cells[key] if key in TEXT_COLUMNS else json.dumps(cells[key])
        for key in COLUMNS
        if key in cells
    }


def grouped(items, key):
    groups = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_seed(results):
    """Lists of the runs that differ only by their seed, in the order of the methods."""

    def key(result):
        rest = {**result["settings"], "seed": None, "images": result["train_images"]}
        numbers = tuple(value or 0 for value in rest.values() if not isinstance(value, str))
        return methods.METHODS.index(rest["method"]), numbers, json.dumps(rest)

    return [runs for _, runs in sorted(grouped(results, key).items())]


def departures(result):
    """Phrases for whatever in this run is not the paper's recipe, or is not known to be."""
    settings = result["settings"]
    usual = {**paper.recipe(settings["network"], settings["data"]), **methods.PLAIN_CYCLES}
    usual.update(distribute=False, reinitialize=None)  # `redraw` always says what it redraws.
    if settings["method"] in methods.SINGLE_MODELS:
        usual["num_snapshots"] = 1
    phrases = [
        SWITCHES.get((key, value)) or WORDS[key].format(value)
        for key, value in settings.items()
        if value != usual.get(key, value)
    ]
    train, test = paper.SIZES.get(settings["data"], (None, None))
    if (
        settings["train_size"]
        or settings["validation"]
        or train not in (None, result["train_images"])
    ):
        phrases.append(f"{result['train_images']:,} training images")
    if held_out := methods.images_to_choose_on(settings["method"], result["train_images"]):
        phrases.append(f"{held_out:,} images held out")
    if not settings["validation"] and test not in (None, result["judged_images"]):
        phrases.append(f"{result['judged_images']:,} test images")
    return phrases
