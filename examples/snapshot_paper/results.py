"""Reading result files, and saying how their runs differ from the paper's and from each other."""

import json
import sys

from examples.snapshot_paper import methods, paper

NEEDED = {"error", "log_loss", "members", "settings", "train_images", "judged_images", "hardware"}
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
        files = sorted(path.rglob("*.json")) if path.is_dir() else [path]
        found = [result for result in map(_result_in, files) if result]
        if not found:
            sys.exit(f"{path} holds no result. Name a result.json, or a directory that has some.")
        results += [result for i, result in enumerate(found) if result not in results + found[:i]]
    return results


def _result_in(file):
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"{file} cannot be read as a result: {error}")
    return content if isinstance(content, dict) and content.keys() >= NEEDED else None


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
    usual.update(distribute=False, reinitialize=None)  # `best` always says what it redraws.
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
    if not settings["validation"] and test not in (None, result["judged_images"]):
        phrases.append(f"{result['judged_images']:,} test images")
    return phrases
