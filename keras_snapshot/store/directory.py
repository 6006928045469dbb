"""A run's directory, local or remote, in which each file appears whole or not at all."""

import contextlib
import hashlib
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from keras_snapshot.compat import files
from keras_snapshot.compat.files import DRAFT_PREFIX
from keras_snapshot.store.manifest import (
    FILE_NAME,
    MAX_BYTES,
    SHARED_NAME,
    Manifest,
    Snapshot,
    files_of,
    is_cut_short,
)
from keras_snapshot.store.shared_weights import SharedFile

# These have no directories, and show an upload only when it is complete.
_WHOLE_UPLOADS = {"s3", "abfs", "oss", "memory"}
# Google's zonal buckets write over a file in place, so there it is renamed.
_BUCKETS = _WHOLE_UPLOADS | {"gs"}

MANIFEST = "manifest.json"


class RunDirectory:
    """A directory that need not exist yet, named by a path or by a URL that fsspec knows.

    Attributes:
        has_locks: Whether the system can lock its files. `check_writable` finds out.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise ValueError(f"`directory` must be a path. Received: {directory!r}.")
        self._name = os.fspath(directory)
        if re.match(r"[a-z][a-z0-9]+:[/\\](?![/\\])", self._name) and self._name[:5] != "file:":
            raise ValueError(
                f"'{self}' looks like a URL that has lost a slash, as it does in a pathlib.Path. "
                "Pass it as a string, such as 'gs://bucket/run'."
            )
        self._files, self._root = _located(self._name)
        self.has_locks = self.is_local

    def __str__(self) -> str:
        return self._name

    @property
    def is_local(self) -> bool:
        return isinstance(self._files, LocalFileSystem)

    @property
    def identity(self) -> str:
        """The same text for every way of naming this directory."""
        if self.is_local:
            return Path(self._root).resolve().as_posix()
        return str(self._files.unstrip_protocol(self._root))

    def lies_in(self, other: str | os.PathLike[str]) -> bool:
        """Whether this is the directory `other`, or one inside it."""
        # From the text alone: Keras may open a URL for which fsspec has no driver installed.
        outer = files.expanded(other)
        outer = outer if files.is_url(outer) else Path(outer).resolve().as_posix()
        return f"{self.identity}/".startswith(f"{outer.rstrip('/')}/")

    def path(self, name: str) -> str:
        return posixpath.join(self._root, name)

    def shown(self, name: str) -> str:
        """The path of a file, as the user would write it."""
        return posixpath.join(self._name, name)

    def names(self) -> list[str]:
        self._files.invalidate_cache()
        try:
            return sorted(map(posixpath.basename, self._files.ls(self._root, detail=False)))
        except FileNotFoundError:
            return []

    def read_bytes(self, name: str, limit: int) -> bytes | None:
        """Up to `limit` bytes of a file, or `None` if there is no such file."""
        self._files.invalidate_cache()
        try:
            return bytes(self._files.cat_file(self.path(name), start=0, end=limit))
        except FileNotFoundError:
            return None
        except NotADirectoryError:
            raise NotADirectoryError(f"'{self}' is a file. Pass a run's directory.") from None
        except Exception:  # Not every driver's errors are an `OSError`.
            if self._files.size(self.path(name)):
                raise
            return b""  # An object store refuses to give a range of an empty file.

    @contextlib.contextmanager
    def fetched(self, name: str) -> Iterator[Path]:
        """A local path that holds the file `name`."""
        if self.is_local:
            with files.readable(self.path(name)) as path:
                yield Path(path)
            return
        self._files.invalidate_cache()
        with tempfile.TemporaryDirectory() as folder:
            self._files.get_file(self.path(name), str(Path(folder, name)))
            yield Path(folder, name)

    def check_writable(self) -> None:
        """Create the directory, and fail now if files cannot be put in it, replaced or deleted."""
        probe = f".probe-{uuid.uuid4().hex}"
        try:
            if not self._speaks(_BUCKETS):  # There it would create a misspelt bucket.
                self._files.makedirs(self._root, exist_ok=True)
            self.write_bytes(probe, b"old")
            self.has_locks = self.is_local and files.can_lock(Path(self.path(probe)))
            replaces = self._can_replace(probe)
            self._files.rm_file(self.path(probe))
        except Exception as error:  # Each driver has errors of its own.
            raise OSError(
                f"Snapshots cannot be written to '{self}': {error}. Check the path, the "
                "permissions or credentials, and the free space."
            ) from error
        if not replaces:
            raise OSError(
                f"Snapshots cannot be kept safely in '{self}': a rename there does not replace a "
                "file, so the manifest cannot be updated in one step. Train into a local "
                "directory, a mount or a bucket, and copy the run there afterwards."
            )

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.publishing(name) as draft:
            draft.write_bytes(content)

    @contextlib.contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        """Yield a local path to write, which becomes the file `name` only once it is complete."""
        target, partial = self.path(name), self.path(DRAFT_PREFIX + name)
        with contextlib.ExitStack() as stack:
            draft = Path(partial)
            if not self.has_locks:  # HDF5 would refuse to write there.
                draft = Path(stack.enter_context(tempfile.TemporaryDirectory()), name)
            if self.is_local:
                stack.callback(Path(partial).unlink, missing_ok=True)
            yield draft
            if self._speaks(_WHOLE_UPLOADS):
                self._files.put_file(str(draft), target)
                return
            if not self.has_locks:
                self._files.put_file(str(draft), partial)
            if self.is_local:
                files.move_durably(Path(partial), Path(target))
            else:
                self._files.mv(partial, target)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self.path(name))

    def manifest_text(self) -> bytes | None:
        return self.read_bytes(MANIFEST, limit=MAX_BYTES + 1)

    def parse(self, text: bytes | None) -> Manifest | None:
        return None if text is None else Manifest.loads(text, self.shown(MANIFEST))

    def read(self) -> Manifest | None:
        """The manifest, or `None` if no run has begun here."""
        return self.parse(self.manifest_text())

    def read_run(self) -> Manifest:
        if (manifest := self.read()) is None:
            raise FileNotFoundError(
                f"'{self}' holds no run: it has no manifest.json. Pass the directory that "
                "SnapshotCheckpoint or SnapshotWriter was given."
            )
        return manifest

    def recover(
        self, text: str | None, names: list[str], copy: tuple[str, str] | None
    ) -> Manifest | None:
        """The run that is here, with what only a backup knows, since an upload was lost.

        Args:
            text: The manifest, read as Latin-1.
            names: The directory's files.
            copy: The manifest that a backup holds, and the directory that it was made with.
        """
        if text is not None and copy and is_cut_short(text, copy[0]):
            text = None
        found = self.parse(None if text is None else text.encode("latin-1"))
        if copy:
            backed_up = Manifest.loads(copy[0].encode("latin-1"), "The backup's manifest")
            # An empty directory, where the copy lists much, has been cleared on purpose.
            has_run = any(map(backed_up.owns, names)) or not backed_up.snapshots[1:]
            if found is None and has_run and copy[1] == str(self):
                found = backed_up
            elif found and found.run_id == backed_up.run_id:
                found = found.completed_from(backed_up, names)
        if found is None and any(map(FILE_NAME.fullmatch, names)):
            raise ValueError(
                f"'{self}' holds snapshots but no manifest.json, so whose they are is unknown. "
                "Restore the manifest, move them away, or use a new directory."
            )
        return found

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

    def lost_files(self, snapshots: Iterable[Snapshot]) -> list[str]:
        """Of the files that these snapshots need, those that are missing or damaged."""
        lost = []
        for name, checksum in files_of(snapshots).items():
            try:
                with self.local_file(name, checksum):
                    pass
            except (FileNotFoundError, DamagedSnapshotError):
                lost.append(name)
        return lost

    def shared_file(self, shared: SharedFile) -> contextlib.AbstractContextManager[str]:
        return self.local_file(shared.file, shared.sha256)

    @contextlib.contextmanager
    def local_file(self, name: str, checksum: str | None) -> Iterator[str]:
        """A path at which Keras can open a snapshot, once its checksum has been verified."""
        what, advice = (
            "snapshot",
            "Restore it from a copy, or pass skip_damaged=True to load the others.",
        )
        if SHARED_NAME.fullmatch(name):
            what = "shared file"
            advice = "It holds the frozen weights that the snapshots need. Restore it from a copy."
        with contextlib.ExitStack() as stack:
            try:
                local = stack.enter_context(self.fetched(name))
                found = sha256(local)
            except (FileNotFoundError, IsADirectoryError):
                message = f"The {what} {self.shown(name)} is missing. {advice}"
                raise FileNotFoundError(message) from None
            if checksum not in (None, found):
                raise DamagedSnapshotError(
                    f"The {what} {self.shown(name)} has changed since it was saved. {advice}"
                )
            yield str(local)

    def size(self, name: str) -> int | None:
        """The bytes of a file, or `None` if there is no such file."""
        try:
            return int(self._files.size(self.path(name)))
        except FileNotFoundError:
            return None

    def _can_replace(self, name: str) -> bool:
        if self._speaks(_WHOLE_UPLOADS):
            return True
        with contextlib.suppress(Exception):
            self.write_bytes(name, b"new")
        self.remove(DRAFT_PREFIX + name)
        return self.read_bytes(name, limit=3) == b"new"

    def _speaks(self, protocols: set[str]) -> bool:
        own = self._files.protocol
        return bool(protocols & set([own] if isinstance(own, str) else own))


def _located(name: str) -> tuple[Any, str]:
    """The file system of a directory, and its path there, with no character read as syntax."""
    if not (files.is_url(name) or name.startswith("file:")):
        return LocalFileSystem(), Path(files.expanded(name)).absolute().as_posix()
    # fsspec takes `::` for a chain of protocols, which it is only before another URL.
    protocols, separator, path = name.rpartition("://")
    colons = uuid.uuid4().hex
    system, root = fsspec.core.url_to_fs(protocols + separator + path.replace("::", colons))
    root = root.replace(colons, "::")
    if any(root.count(mark) < path.count(mark) for mark in "?#"):
        raise ValueError(
            f"The driver of '{name}' drops what follows a '?' or a '#', so other names would reach "
            "the same directory. Choose a name without them."
        )
    return system, root


class DamagedSnapshotError(ValueError):
    """A snapshot's file is not the one that was saved."""


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
