"""Having Keras write to a path or a URL, so that a failure leaves what was there."""

import contextlib
import os
import posixpath
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from keras.src.utils import file_utils, io_utils, module_utils

DRAFT_PREFIX = ".partial-"


def expanded(path: str | os.PathLike[str]) -> str:
    """`path` as text, with the user's home in place of a leading `~`."""
    return os.path.expanduser(os.fspath(path))


def is_url(path: str) -> bool:
    return "://" in path


def may_overwrite(path: str) -> bool:
    """Ask the user, as Keras does for `overwrite=False`, if there is something at `path`."""
    return not file_utils.exists(path) or bool(io_utils.ask_to_proceed_with_overwrite(path))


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
        file_utils.copy(path, copy := os.path.join(folder, name or own))
        yield copy


def can_lock(file: Path) -> bool:
    """Whether the file system has locks. NFS without its lock daemon has none, nor some mounts."""
    if sys.platform == "win32":
        return True
    import fcntl

    with file.open("rb") as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return True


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
            file_utils.makedirs(parent)
            file_utils.copy(str(path), draft)
        for draft, target in list(targets.items()):
            if module_utils.gfile.available:
                module_utils.gfile.rename(draft, target, overwrite=True)
            else:
                module_utils.epath.Path(draft).replace(target)
            del targets[draft]
    finally:
        for draft in targets:
            with contextlib.suppress(Exception):
                file_utils.remove(draft)
