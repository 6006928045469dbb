"""A run's `--out` directory, which holds one run and never loses it."""

import json
import shutil
import sys


def write_json(path, content):
    """Replace `path` whole, so that a killed process leaves no half of a file."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(content, indent=1) + "\n")
    partial.replace(path)


def _read_json(path):
    return json.loads(path.read_text()) if path.exists() else None


class Directory:
    """Refuses a `path` that holds anything but the run with these `settings`.

    `state.json` says which run that is, and once training is over, how long each epoch took.
    """

    def __init__(self, path, settings):
        if path.is_file():
            sys.exit(f"--out must be a directory, and {path} is a file.")
        self.path, self.snapshots, self.backups = path, path / "run", path / "backup"
        self.result = _read_json(path / "result.json")
        self.state = {"settings": settings, "data_checksum": None, "epoch_seconds": None}
        if self.result is None and self.manifest is None and not self.backups.exists():
            return  # A command that failed before its first step has no claim.
        earlier = _read_json(path / "state.json") or self.result or {}
        if "settings" not in earlier:
            sys.exit(f"{path} holds a run that this command did not make. Use a new --out.")
        differences = [
            f"{key} was {earlier['settings'].get(key)} and is now {value}"
            for key, value in settings.items()
            if earlier["settings"].get(key) != value
        ]
        if differences:
            sys.exit(f"{path} holds another run: {', '.join(differences)}. Use a new --out.")
        self.state.update({key: earlier.get(key) for key in self.state})

    @property
    def manifest(self):
        return _read_json(self.snapshots / "manifest.json")

    def check_data(self, checksum):
        if self.state["data_checksum"] not in (None, checksum):
            sys.exit(f"{self.path} holds a run on other data of the same name. Use a new --out.")
        self.state["data_checksum"] = checksum

    def begin_training(self):
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.path / "state.json", self.state)

    def end_training(self, epoch_seconds):
        self.state["epoch_seconds"] = [round(seconds, 3) for seconds in epoch_seconds]
        write_json(self.path / "state.json", self.state)
        shutil.rmtree(self.backups)

    def write_result(self, result):
        write_json(self.path / "result.json", result)
