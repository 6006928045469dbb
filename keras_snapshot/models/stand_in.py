"""Running a method of the members' own class, such as `test_step`, for the whole ensemble.

The newest member runs it. While it does, calling that member calls the ensemble, and its compiled
loss and metrics are the ensemble's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_snapshot.ground import internals
from keras_snapshot.ground.backend import steps


@contextlib.contextmanager
def standing_in(
    member: keras.Model, ensemble: keras.Model, call: Callable[..., Any] | None = None
) -> Iterator[list[None]]:
    """A scope in which `member` is `ensemble`. It gives a list with an entry for each call."""
    own, calls = member.call, list[None]()

    @functools.wraps(own)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        calls.append(None)
        with internals.shadowed(member, call=own):
            inputs = [*args, *kwargs.values()][0]
            return (call or ensemble.call)(inputs, kwargs.get("training"), kwargs.get("mask"))

    with internals.compiled_as(member, ensemble), internals.shadowed(member, call=redirected):
        yield calls


def run_step(member: keras.Model, ensemble: keras.Model, name: str, data: Any) -> tuple[Any, bool]:
    """The result of the member's step around the ensemble, and whether it called that at all."""
    own = set(map(id, member.variables))
    others = [variable for variable in ensemble.variables if id(variable) not in own]
    call, take_back = steps.lending(others, ensemble.call)
    with standing_in(member, ensemble, call) as calls:
        result = steps.run(member, name, data)
    take_back()
    return result, bool(calls)
