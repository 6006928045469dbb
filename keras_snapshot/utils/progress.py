"""Telling the user what a long call is doing. A short one says nothing."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

QUIET_SECONDS = 3.0


def check_verbose(verbose: Any) -> None:
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f'`verbose` must be "auto", 0, 1 or 2. Received: {verbose!r}.')


@contextlib.contextmanager
def stages(verbose: Any) -> Iterator[Callable[[str], None]]:
    """Yield a function that names each stage as it begins, for a line on standard error.

    With `"auto"`, the lines begin once the call has proved long, with the stage then under way.
    """
    check_verbose(verbose)
    start, lock, waiting = time.monotonic(), threading.Lock(), list[str]()
    is_due = threading.Event()

    def show(*stage: str) -> None:
        with lock:
            waiting[:] = stage or waiting
            if not stage:
                is_due.set()
            if is_due.is_set() and waiting:
                print(f"{waiting.pop()} ({time.monotonic() - start:.0f} s)", file=sys.stderr)

    timer = threading.Timer(QUIET_SECONDS, show)
    if verbose == "auto":
        timer.start()
    elif verbose:
        show()
    try:
        yield show
    finally:
        timer.cancel()
