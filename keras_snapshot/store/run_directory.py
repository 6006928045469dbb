"""Reading a run directory."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

from keras_snapshot.store.folder import Folder
from keras_snapshot.store.manifest import FILE_NAME, MAX_BYTES, Manifest, Snapshot

MANIFEST = "manifest.json"


class DamagedSnapshotError(ValueError):
    """A snapshot's file is not the one that was saved."""


class RunDirectory(Folder):
    """The directory of one run, which need not exist yet."""

    def manifest_text(self) -> bytes | None:
        return self.read_bytes(MANIFEST, limit=MAX_BYTES + 1)

    def parse(self, text: bytes | None) -> Manifest | None:
        return None if text is None else Manifest.loads(text, self.shown(MANIFEST))

    def read(self) -> Manifest | None:
        """The manifest, or `None` if no run has begun here."""
        return self.parse(self.manifest_text())

    def snapshot_files(self) -> list[str]:
        """The snapshots' files, oldest first, as their names alone show them."""
        matches = [match for match in map(FILE_NAME.fullmatch, self.names()) if match]
        if len(runs := {match["run_id"] for match in matches}) > 1:
            raise ValueError(
                f"'{self}' holds files of the runs {sorted(runs)}, and no manifest says which is "
                "meant. Move the files of one to a directory of their own."
            )
        by_cycle = {int(match["cycle"]): match[0] for match in matches}
        return [by_cycle[cycle] for cycle in sorted(by_cycle)]

    def is_whole(self, snapshot: Snapshot) -> bool:
        try:
            with self.local_file(snapshot.file, snapshot.sha256):
                return True
        except (FileNotFoundError, DamagedSnapshotError):
            return False

    @contextlib.contextmanager
    def local_file(self, name: str, checksum: str | None) -> Iterator[str]:
        """A path at which Keras can open a snapshot, once its checksum has been verified."""
        advice = "Restore it from a copy, or pass skip_damaged=True to load the others."
        with contextlib.ExitStack() as stack:
            try:
                local = stack.enter_context(self.fetched(name))
                found = sha256(local)
            except (FileNotFoundError, IsADirectoryError):
                message = f"The snapshot {self.shown(name)} is missing. {advice}"
                raise FileNotFoundError(message) from None
            if checksum not in (None, found):
                raise DamagedSnapshotError(
                    f"The snapshot {self.shown(name)} has changed since it was saved. {advice}"
                )
            yield str(local)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
