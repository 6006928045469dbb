"""Keeping a second writer out of a directory, with a lock that a killed process does not keep."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from keras_snapshot.compat import files
from keras_snapshot.store.directory import RunDirectory

RENEWAL_SECONDS = 5.0
_MISSED_RENEWALS = 4
_POLL_SECONDS = 0.25
_CLOCK_LEEWAY_SECONDS = 120.0
_NAME = ".lock"

_held: dict[str, "Lock"] = {}  # By this process, under each directory's identity.


class Lock:
    """The right to write to `folder`, until it is released or `is_needed` turns false.

    An interrupted `fit` tells no callback, so a thread watches for that.
    """

    def __init__(self, folder: RunDirectory, is_needed: Callable[[], bool]) -> None:
        self._identity, self._is_needed = folder.identity, is_needed
        self._hold = _SystemLock(folder) if folder.has_locks else _Lease(folder)
        self._released, self._guard = threading.Event(), threading.Lock()
        if (other := _held.get(self._identity)) and not other._is_needed():
            other.release()
        if self._identity in _held or not self._hold.acquire():
            raise BlockingIOError(
                f"Another run is writing to '{folder}'. Stop it, or use another directory."
            )
        _held[self._identity] = self
        threading.Thread(target=self._watch, name="keras_snapshot lock").start()

    def release(self) -> None:
        with self._guard:
            if not self._released.is_set():
                self._released.set()
                with contextlib.suppress(Exception):  # Then it lapses, as after a kill.
                    self._hold.release()
                del _held[self._identity]

    def _watch(self) -> None:
        while not self._released.wait(_POLL_SECONDS) and self._is_needed():
            # A renewal that fails is tried again, and each write checks that it is still ours.
            with self._guard, contextlib.suppress(Exception):
                if not self._released.is_set():
                    self._hold.renew()
        self.release()


class _SystemLock:
    """The operating system's lock, which ends with the process."""

    def __init__(self, folder: RunDirectory) -> None:
        import filelock  # It takes longer to import than this whole package.

        self._folder, self._busy = folder, filelock.Timeout
        # It waits a moment, since `is_locked` may be looking.
        self._lock = filelock.FileLock(
            folder.path(_NAME), timeout=_POLL_SECONDS, thread_local=False
        )

    def acquire(self) -> bool:
        with contextlib.suppress(self._busy):
            self._lock.acquire()
        return bool(self._lock.is_locked)

    def renew(self) -> None:
        pass

    def release(self) -> None:
        try:
            self._folder.remove(_NAME)
        finally:
            self._lock.release()


class _Lease:
    """A file that its holder keeps rewriting. One that has stopped changing is free."""

    def __init__(self, folder: RunDirectory) -> None:
        self._folder, self._token = folder, uuid.uuid4().hex.encode()
        self._renewed = 0.0

    def acquire(self) -> bool:
        # Watching for a change needs no agreement between two machines' clocks.
        first, deadline = self._read(), time.monotonic() + RENEWAL_SECONDS * _MISSED_RENEWALS
        now = first
        while now is not None and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 5)
            if (now := self._read()) not in (first, None):
                return False
        self._write()
        return self._is_ours()

    def renew(self) -> None:
        if time.monotonic() - self._renewed >= RENEWAL_SECONDS:
            self._renewed = time.monotonic()
            if self._is_ours():
                self._write()

    def release(self) -> None:
        if self._is_ours():
            self._folder.remove(_NAME)

    def _read(self) -> bytes | None:
        return self._folder.read_bytes(_NAME, limit=100)

    def _write(self) -> None:
        self._renewed = time.monotonic()
        self._folder.write_bytes(_NAME, b"%s %.3f" % (self._token, time.time()))

    def _is_ours(self) -> bool:
        return (self._read() or b"").startswith(self._token)


def is_locked(folder: RunDirectory) -> bool:
    """Whether a writer seems to be at work there. This changes nothing, and does not wait."""
    if (lease := folder.read_bytes(_NAME, limit=100)) is None:
        return False
    if not lease:  # The system's lock, whose file a kill leaves behind.
        return not folder.is_local or files.is_locked(Path(folder.path(_NAME)))
    with contextlib.suppress(ValueError):
        return time.time() - float(lease.rpartition(b" ")[2]) < _CLOCK_LEEWAY_SECONDS
    return False
