"""Writing a run directory, so that it only ever lists whole snapshots of one run."""

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

import keras

from keras_snapshot.ground import internals
from keras_snapshot.store.locks import Lock
from keras_snapshot.store.manifest import Manifest, Snapshot
from keras_snapshot.store.run_directory import MANIFEST, RunDirectory, sha256


class RunWriter:
    """The one writer of a directory, for as long as `is_needed`.

    Attributes:
        text: The manifest as this writer last saw it.
    """

    def __init__(self, directory: RunDirectory, is_needed: Callable[[], bool]) -> None:
        self._directory, self._is_needed = directory, is_needed
        self._lock: Lock | None = None
        self.text: bytes | None = None

    def claim(self) -> None:
        if self._lock is None:
            self._directory.check_writable()
            self._lock = Lock(self._directory, self._is_needed)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def open(self, manifest: Manifest, earlier: Manifest | None) -> list[str]:
        """Put `manifest` in the place of `earlier`, and delete the files that only that needed.

        Returns:
            The files that it lists and the directory lacks.
        """
        manifest.writer = uuid.uuid4().hex[:6]
        self._write(manifest)
        kept = {snapshot.file for snapshot in manifest.snapshots}
        names = self._directory.names()
        for name in names:
            if earlier and earlier.owns(name) and name not in kept:
                self._directory.remove(name)
        return sorted(kept - set(names))

    def add_snapshot(
        self, manifest: Manifest, model: keras.Model, weights_only: bool, **record: Any
    ) -> Snapshot:
        """Save `model` without its optimizer, and list it in place of its cycle and later ones."""
        name = manifest.file_name(record["cycle"], weights_only)
        with self._directory.publishing(name) as draft, internals.uncompiled(model):
            (model.save_weights if weights_only else model.save)(str(draft))
            snapshot = Snapshot(file=name, sha256=sha256(draft), **record)
            self._check_unchanged()
        replaced = [one.file for one in manifest.snapshots if one.cycle >= snapshot.cycle]
        kept = manifest.snapshots[: len(manifest.snapshots) - len(replaced)]
        manifest.snapshots = [*kept, snapshot]
        self._write(manifest)
        for file in replaced:
            self._directory.remove(file)
        return snapshot

    def set_last_metrics(self, manifest: Manifest, metrics: dict[str, float | None]) -> None:
        """Replace the metrics of the newest snapshot."""
        if metrics != manifest.snapshots[-1].metrics:
            manifest.snapshots[-1] = dataclasses.replace(manifest.snapshots[-1], metrics=metrics)
            self._write(manifest)

    def _write(self, manifest: Manifest) -> None:
        text = manifest.dumps()
        self._check_unchanged()
        self._directory.write_bytes(MANIFEST, text)
        self.text = text

    def _check_unchanged(self) -> None:
        # A lock does not reach across every shared mount, and a lease can lapse.
        if self._directory.manifest_text() != self.text:
            raise BlockingIOError(
                f"{self._directory.shown(MANIFEST)} was changed or deleted during this fit, as "
                "when another run takes the directory over. This run stops, and writes no more."
            )
