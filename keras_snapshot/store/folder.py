"""Files in a local or remote directory, each of which appears whole or not at all."""

import contextlib
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

# These have no directories, show an upload only when it is complete, and cannot rename.
_OBJECT_STORES = {"s3", "gs", "abfs", "oss", "memory"}


class Folder:
    """A directory that need not exist yet, named by a path or by a URL that fsspec knows."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise ValueError(f"`directory` must be a path. Received: {directory!r}.")
        self._name = os.fspath(directory)
        if re.match(r"[a-z][a-z0-9]+:[/\\](?![/\\])", self._name) and self._name[:5] != "file:":
            raise ValueError(
                f"'{self}' looks like a URL that has lost a slash, as it does in a pathlib.Path. "
                "Pass it as a string, such as 'gs://bucket/run'."
            )
        self._files, self._root = fsspec.core.url_to_fs(self._name)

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
        outer = str(other) if "://" in str(other) else Path(other).resolve().as_posix()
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
        except OSError:
            if self._files.size(self.path(name)):
                raise
            return b""  # An object store refuses to give a range of an empty file.

    @contextlib.contextmanager
    def fetched(self, name: str) -> Iterator[Path]:
        """A local path that holds the file `name`."""
        if self.is_local:
            yield Path(self.path(name))
            return
        self._files.invalidate_cache()
        with tempfile.TemporaryDirectory() as folder:
            self._files.get_file(self.path(name), str(Path(folder, name)))
            yield Path(folder, name)

    def check_writable(self) -> None:
        """Create the directory, and fail now if files cannot be put in it or deleted."""
        probe = f".probe-{uuid.uuid4().hex}"
        try:
            if not self._is_object_store:  # There it would create a misspelt bucket.
                self._files.makedirs(self._root, exist_ok=True)
            self.write_bytes(probe, b"probe")
            self._files.rm_file(self.path(probe))
        except Exception as error:  # Each driver has errors of its own.
            raise OSError(
                f"Snapshots cannot be written to '{self}': {error}. Check the path, the "
                "permissions or credentials, and the free space."
            ) from error

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.publishing(name) as draft:
            draft.write_bytes(content)

    @contextlib.contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        """Yield a local path to write, which becomes the file `name` only once it is complete."""
        target, partial = self.path(name), self.path(f".partial-{name}")
        if self.is_local:
            try:
                yield Path(partial)
                _move_durably(Path(partial), Path(target))
            finally:
                Path(partial).unlink(missing_ok=True)
            return
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, name)
            self._files.put_file(f"{folder}/{name}", target if self._is_object_store else partial)
            if not self._is_object_store:
                self._files.mv(partial, target)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self.path(name))

    @property
    def _is_object_store(self) -> bool:
        protocol = self._files.protocol
        return bool(_OBJECT_STORES & set([protocol] if isinstance(protocol, str) else protocol))


def _move_durably(draft: Path, target: Path) -> None:
    """Rename a file so that a power cut cannot undo it and keep what was written later."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    draft.replace(target)
    with contextlib.suppress(OSError):  # Windows and some mounts cannot flush a directory.
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
