"""One `fit` call's hold on its run directory, which only the chief process touches."""

from collections.abc import Callable

from keras_snapshot.ground.backend.distribution import Processes
from keras_snapshot.store.manifest import FILE_NAME, Manifest
from keras_snapshot.store.run_directory import RunDirectory
from keras_snapshot.store.run_writer import RunWriter
from keras_snapshot.training.backups import Restored


class Custody:
    """Tells every process what `directory` holds, and locks it for as long as `is_needed`.

    Attributes:
        earlier: The manifest that was there, if any, with what only the copy in a backup has.
        writer: What writes to the directory, once it has been claimed.
    """

    def __init__(
        self,
        directory: RunDirectory,
        processes: Processes,
        is_needed: Callable[[], bool],
        backup: Restored | None,
    ) -> None:
        self.directory, self.processes = directory, processes
        self.writer = RunWriter(directory, is_needed)
        text, names = processes.on_chief(self._look)
        if text is not None and backup and _is_cut_short(text, backup.manifest):
            text = None
        self.earlier = directory.parse(None if text is None else text.encode("latin-1"))
        if backup and backup.manifest and backup.bookmark:
            copy = Manifest.loads(backup.manifest.encode("latin-1"), backup.directory)
            # An empty directory, where the copy lists much, has been cleared on purpose.
            has_run = any(map(copy.owns, names)) or not copy.snapshots[1:]
            if self.earlier is None and has_run and backup.bookmark.directory == str(directory):
                self.earlier = copy
            elif self.earlier and self.earlier.run_id == copy.run_id:
                self.earlier = self.earlier.completed_from(copy, names)
        if self.earlier is None and any(map(FILE_NAME.fullmatch, names)):
            raise ValueError(
                f"'{directory}' holds snapshots but no manifest.json, so whose they are is "
                "unknown. Restore the manifest, move them away, or use a new directory."
            )

    @property
    def text(self) -> str | None:
        """On the chief, the manifest as it now stands in the directory."""
        return None if self.writer.text is None else self.writer.text.decode("latin-1")

    def claim(self) -> None:
        """Create and lock the directory, or fail now if it cannot be written."""
        self.processes.on_chief(self.writer.claim)

    def _look(self) -> tuple[str | None, list[str]]:
        # A directory that holds no run is not created until the call has passed its checks.
        if self.directory.manifest_text() is not None:
            self.writer.claim()
            self.writer.text = self.directory.manifest_text()
        return self.text, self.directory.names()


def _is_cut_short(text: str, copy: str | None) -> bool:
    """Whether `text` is only the beginning of a manifest, and of the same run as `copy`."""
    identity = text.partition('"snapshots"')[0]
    return copy is not None and copy.startswith(identity) and not text.endswith("\n}")
