"""Having Keras write to a path or a URL, so that a failure leaves what was there."""

import contextlib
import importlib
import os
import posixpath
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

DRAFT_PREFIX = ".partial-"


def expanded(path: str | os.PathLike[str]) -> str:
    """`path` as text, with the user's home in place of a leading `~`."""
    return os.path.expanduser(os.fspath(path))


def is_url(path: str) -> bool:
    return "://" in path


def file_utils() -> Any:
    """Keras's own functions for paths and URLs, so that both reach the same files."""
    return keras.src.utils.file_utils


def may_overwrite(path: str) -> bool:
    """Ask the user, as Keras does for `overwrite=False`, if there is something at `path`."""
    question = f"{path} already exists. Overwrite it? [y/n]"
    return not file_utils().exists(path) or input(question).strip().lower() in ("y", "yes")


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yield a local path to write a file or a directory to, which then takes the place of `path`.

    Files of a directory that the new one lacks are kept.
    """
    with tempfile.TemporaryDirectory() as elsewhere:
        if is_url(path):
            parent, name = posixpath.split(path.rstrip("/"))
            yield os.path.join(elsewhere, name)
            _upload(Path(elsewhere), parent)
            return
        target = Path(path).resolve()
        # On the target's own file system, since no rename leaves one.
        home = target if target.is_dir() else target.parent
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=home) as beside:
            Path(beside, "probe").touch()
            folder = beside if can_lock(Path(beside, "probe")) else elsewhere
            Path(beside, "probe").unlink()
            name = os.path.basename(os.path.abspath(path))
            yield os.path.join(folder, name)
            if folder != beside:
                shutil.copytree(folder, beside, copy_function=shutil.copyfile, dirs_exist_ok=True)
            for draft in list(Path(beside).iterdir()):  # ONNX may put the weights in a second file.
                _merge(draft, target if draft.name == name else target.with_name(draft.name))


@contextlib.contextmanager
def readable(path: str, name: str | None = None) -> Iterator[str]:
    """Yield a local path that holds the file `path`, and that HDF5 can lock, as it insists on.

    Keras goes by a file's suffix, so it can be given another `name`.
    """
    own = os.path.basename(path)
    if name in (None, own) and not is_url(path) and (os.path.isdir(path) or can_lock(Path(path))):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        file_utils().copy(path, copy := os.path.join(folder, name or own))
        yield copy


def load_from_disk() -> None:
    """Keep the load that is under way from reading all its weights into memory first."""
    library = keras.src.saving.saving_lib
    own = library.is_memory_sufficient

    def once(given: keras.Model) -> bool:
        library.is_memory_sufficient = own
        return False

    library.is_memory_sufficient = once


@contextlib.contextmanager
def building_at_once() -> Iterator[None]:
    """A scope in which Keras builds what it deserializes, and not only at the very end."""
    state, name = keras.src.backend.common.global_state, "serialization_deferred_build_state"
    before = state.get_global_attribute(name)
    state.set_global_attribute(name, None)
    try:
        yield
    finally:
        state.set_global_attribute(name, before)


def can_lock(file: Path) -> bool:
    """Whether the file system has locks. NFS without its lock daemon has none, nor some mounts."""
    return sys.platform == "win32" or _try_lock(file) in (None, BlockingIOError)


def is_locked(file: Path) -> bool:
    """Whether a process holds the system's lock on `file`. Windows cannot tell, and says yes."""
    return sys.platform == "win32" or _try_lock(file) is BlockingIOError


def move_durably(draft: Path, target: Path) -> None:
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


def _merge(draft: Path, target: Path) -> None:
    if draft.is_file():
        with contextlib.suppress(OSError):  # There may be no old file, or no modes.
            shutil.copymode(target, draft)
        move_durably(draft, target)
    elif not target.exists():
        draft.rename(target)
    else:
        for entry in sorted(draft.iterdir(), key=Path.is_file):
            _merge(entry, target / entry.name)


def _upload(folder: Path, url: str) -> None:
    """Upload every file under another name, and only then rename them."""
    # The deepest first, since a server loads a SavedModel once it sees `saved_model.pb`.
    paths = sorted(filter(Path.is_file, folder.rglob("*")), key=lambda one: -len(one.parts))
    targets = {}
    try:
        for path in paths:
            target = f"{url}/{path.relative_to(folder).as_posix()}"
            parent = posixpath.dirname(target)
            draft = f"{parent}/{DRAFT_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}"
            targets[draft] = target
            file_utils().makedirs(parent)
            file_utils().copy(str(path), draft)
        for draft, target in list(targets.items()):
            _rename_remote(draft, target)
            del targets[draft]
    finally:
        for draft in targets:
            with contextlib.suppress(Exception):
                file_utils().remove(draft)


def _rename_remote(draft: str, target: str) -> None:
    """With the library that Keras uses for URLs."""
    try:
        import tensorflow as tf
    except ImportError:
        importlib.import_module("etils.epath").Path(draft).replace(target)
    else:
        tf.io.gfile.rename(draft, target, overwrite=True)


def _try_lock(file: Path) -> type[OSError] | None:
    import fcntl

    with file.open("rb") as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return type(error)
    return None
