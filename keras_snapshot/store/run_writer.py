"""Writing a run directory, so that it only ever lists whole snapshots of one run."""

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

from keras_snapshot.store.locks import Lock
from keras_snapshot.store.manifest import MAX_CHECKPOINTS, Manifest, Snapshot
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

    def open(self, manifest: Manifest, earlier: Manifest | None) -> None:
        """Put `manifest` in the place of `earlier`, and delete the files that only that needed."""
        manifest.writer = uuid.uuid4().hex[:6]
        self.write(manifest)
        kept = {snapshot.file for snapshot in manifest.snapshots}
        for name in self._directory.names():
            if earlier and earlier.owns(name) and name not in kept:
                self._directory.remove(name)

    def add_snapshot(
        self, manifest: Manifest, save: Callable[[str], None], weights_only: bool, **record: Any
    ) -> Snapshot:
        """Have `save` write a snapshot, and list it in place of its cycle and later ones."""
        snapshot = self._publish(manifest, save, weights_only, record)
        kept = [one for one in manifest.snapshots if one.cycle < snapshot.cycle and one.ends_cycle]
        self._list(manifest, [*kept, snapshot])
        return snapshot

    def save_again(self, manifest: Manifest, lost: Snapshot, save: Callable[[str], None]) -> None:
        """Have `save` write a new file for a snapshot whose own is missing or damaged."""
        record = {
            name: value for name, value in vars(lost).items() if name not in ("file", "sha256")
        }
        new = self._publish(manifest, save, lost.file.endswith(".weights.h5"), record)
        self._list(manifest, [new if one == lost else one for one in manifest.snapshots])

    def add_checkpoint(self, manifest: Manifest, fingerprint: int) -> None:
        """Note weights that the model has had. After an interruption this takes the lock again."""
        if manifest.has_had(fingerprint):
            return
        manifest.checkpoints = [*(manifest.checkpoints or ()), fingerprint][-MAX_CHECKPOINTS:]
        lock = None if self._is_needed() else Lock(self._directory, lambda: True)
        try:
            self.write(manifest)
        finally:
            if lock:
                lock.release()

    def set_last_metrics(self, manifest: Manifest, metrics: dict[str, float | None]) -> None:
        """Replace the metrics of the newest snapshot."""
        if metrics != manifest.snapshots[-1].metrics:
            manifest.snapshots[-1] = dataclasses.replace(manifest.snapshots[-1], metrics=metrics)
            self.write(manifest)

    def _publish(
        self, manifest: Manifest, save: Callable[[str], None], weights_only: bool, record: Any
    ) -> Snapshot:
        name = manifest.file_name(record["cycle"], weights_only)
        with self._directory.publishing(name) as draft:
            save(str(draft))
            snapshot = Snapshot(file=name, sha256=sha256(draft), **record)
            self._check_unchanged()
        return snapshot

    def _list(self, manifest: Manifest, snapshots: list[Snapshot]) -> None:
        dropped = {one.file for one in manifest.snapshots} - {one.file for one in snapshots}
        manifest.snapshots = snapshots
        self.write(manifest)
        for file in dropped:
            self._directory.remove(file)

    def write(self, manifest: Manifest) -> None:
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
