"""Noting the weights that the user may have kept, so that a resume can tell them from another's."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_snapshot.ground import internals, weights

_SHARE_OF_TIME = 0.005


class CheckpointLog:
    """Passes the model's fingerprint to `record` whenever it is saved, and after epochs."""

    def __init__(self, record: Callable[[int], None]) -> None:
        self._record = record
        self._is_paused, self._due = False, 0.0

    def watch(self, model: keras.Model, changes: contextlib.ExitStack) -> None:
        """Note each save until `changes` is closed, which after an interruption is the next fit."""

        def noting(method: Callable[..., Any], suffixes: tuple[str, ...] = ("",)) -> Any:
            @functools.wraps(method)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if str([*args, *kwargs.values(), ""][0]).endswith(suffixes):
                    # The user's save must go through. If ours fail too, the next snapshot says so.
                    with contextlib.suppress(Exception):
                        self.note(model)
                return method(*args, **kwargs)

            return wrapper

        hooks = {
            name: noting(getattr(model, name)) for name in internals.SAVERS if hasattr(model, name)
        }
        hooks["save"] = noting(model.save, (".h5", ".hdf5"))
        changes.enter_context(internals.shadowed(model, **hooks))

    def note(self, model: keras.Model) -> None:
        if not self._is_paused:
            with self.paused():
                self._record(weights.inspect(model)[0])

    def after_epoch(self, model: keras.Model) -> None:
        """For weights that are kept by other means. Short epochs cannot all afford it."""
        if (start := time.monotonic()) >= self._due:
            self.note(model)
            self._due = start + (time.monotonic() - start) / _SHARE_OF_TIME

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A scope for the package's own saves."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before
