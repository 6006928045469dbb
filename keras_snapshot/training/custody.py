"""One `fit` call's hold on its run directory, which only the chief process touches."""

from collections.abc import Callable

from keras_snapshot.ground.backend.distribution import Processes
from keras_snapshot.store.manifest import FILE_NAME
from keras_snapshot.store.run_directory import RunDirectory
from keras_snapshot.store.run_writer import RunWriter


class Custody:
    """Tells every process what `directory` holds, and locks it for as long as `is_needed`.

    Attributes:
        earlier: The manifest that was there, if any.
        writer: What writes to the directory, once it has been claimed.
    """

    def __init__(
        self, directory: RunDirectory, processes: Processes, is_needed: Callable[[], bool]
    ) -> None:
        self.directory, self.processes = directory, processes
        self.writer = RunWriter(directory, is_needed)
        text = processes.on_chief(self._look)
        self.earlier = directory.parse(None if text is None else text.encode("latin-1"))

    def claim(self) -> None:
        """Create and lock the directory, or fail now if it cannot be written."""
        self.processes.on_chief(self.writer.claim)

    def _look(self) -> str | None:
        # A directory that holds no run is not created until the call has passed its checks.
        if self.directory.manifest_text() is not None:
            self.writer.claim()
            self.writer.text = self.directory.manifest_text()
        elif any(map(FILE_NAME.fullmatch, self.directory.names())):
            raise ValueError(
                f"'{self.directory}' holds snapshots but no manifest.json, so whose they are is "
                "unknown. Restore the manifest, move them away, or use a new directory."
            )
        return None if self.writer.text is None else self.writer.text.decode("latin-1")
