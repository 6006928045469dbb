"""Reading and writing a run directory, so that it only ever lists whole snapshots."""

import contextlib
import dataclasses
import hashlib
import os
import posixpath
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import fsspec
import keras
from fsspec.implementations.local import LocalFileSystem

from keras_snapshot.ground import internals
from keras_snapshot.store.manifest import Manifest, Snapshot

_MANIFEST = "manifest.json"


class RunDirectory:
    """The directory of one run, which need not exist yet."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise ValueError(f"`directory` must be a path. Received: {directory!r}.")
        self._name = os.fspath(directory)
        self._files, self._root = fsspec.core.url_to_fs(self._name)

    def __str__(self) -> str:
        return self._name

    def shown(self, name: str) -> str:
        """The path of a file, as the user would write it."""
        return posixpath.join(self._name, name)

    def read(self) -> Manifest | None:
        """The manifest, or `None` if no run has begun here."""
        try:
            text = self._files.cat_file(self._path(_MANIFEST))
        except FileNotFoundError:
            return None
        except NotADirectoryError:
            raise NotADirectoryError(f"'{self}' is a file. Pass a run's directory.") from None
        return Manifest.loads(text, self.shown(_MANIFEST))

    def check_writable(self) -> None:
        """Create the directory, and fail now if files cannot be put in it."""
        self._files.makedirs(self._root, exist_ok=True)
        probe = self._path(f".probe-{uuid.uuid4().hex}")
        self._files.pipe_file(probe, b"")
        self._files.rm_file(probe)

    def lies_in(self, other: str | os.PathLike[str]) -> bool:
        """Whether this is the directory `other`, or one inside it."""
        paths = self._root, RunDirectory(other)._root
        inner, outer = (Path(path).resolve() for path in paths)
        return inner.is_relative_to(outer)

    def write(self, manifest: Manifest) -> None:
        """Replace the manifest, whole."""
        with self._publishing(_MANIFEST) as draft:
            draft.write_text(manifest.dumps(), encoding="utf-8")

    def remove_unlisted(self, run: Manifest, keep: list[Snapshot]) -> None:
        """Delete the files that `run` wrote, apart from those of `keep`."""
        kept = {snapshot.file for snapshot in keep}
        for path in self._files.ls(self._root, detail=False):
            name = posixpath.basename(path)
            if run.owns(name) and name not in kept:
                self._files.rm_file(path)

    def add_snapshot(
        self,
        manifest: Manifest,
        model: keras.Model,
        *,
        cycle: int,
        step: int,
        epoch: int,
        metrics: dict[str, float | None],
        weights_only: bool,
    ) -> Snapshot:
        """Save `model` without its optimizer, and then list it."""
        name = manifest.file_name(cycle, weights_only)
        with self._publishing(name) as draft, internals.uncompiled(model):
            (model.save_weights if weights_only else model.save)(str(draft))
            checksum = _sha256(draft)
        manifest.snapshots.append(Snapshot(cycle, step, epoch, name, checksum, metrics))
        self.write(manifest)
        return manifest.snapshots[-1]

    def set_last_metrics(self, manifest: Manifest, metrics: dict[str, float | None]) -> None:
        """Replace the metrics of the newest snapshot."""
        manifest.snapshots[-1] = dataclasses.replace(manifest.snapshots[-1], metrics=metrics)
        self.write(manifest)

    @contextlib.contextmanager
    def local_file(self, snapshot: Snapshot) -> Iterator[str]:
        """A path at which Keras can open a snapshot, once its checksum has been verified."""
        path, shown = self._path(snapshot.file), self.shown(snapshot.file)
        advice = "Restore it from a copy, or pass `last=` to load only newer snapshots."
        if not self._files.isfile(path):
            raise FileNotFoundError(f"The snapshot {shown} is missing. {advice}")
        with tempfile.TemporaryDirectory() as folder:
            local = Path(path) if self._is_local else Path(folder, snapshot.file)
            if not self._is_local:
                self._files.get_file(path, str(local))
            if _sha256(local) != snapshot.sha256:
                raise ValueError(f"The snapshot {shown} has changed since it was saved. {advice}")
            yield str(local)

    @property
    def _is_local(self) -> bool:
        return isinstance(self._files, LocalFileSystem)

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name)

    @contextlib.contextmanager
    def _publishing(self, name: str) -> Iterator[Path]:
        """Yield a local path to write, which becomes the file `name` only once it is complete."""
        if not self._is_local:
            with tempfile.TemporaryDirectory() as folder:
                yield Path(folder, name)
                self._files.put_file(str(Path(folder, name)), self._path(name))
            return
        draft = Path(self._path(f".partial-{name}"))
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(self._path(name))
        finally:
            draft.unlink(missing_ok=True)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
