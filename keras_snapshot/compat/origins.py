"""Whose code a class or a function is."""

import dis
import functools
import inspect
import types
from typing import Any

_LIBRARIES = ("keras", "keras_hub", "keras_snapshot")


def is_stock(definition: Any) -> bool:
    """Whether a class, an instance or a function is Keras's own."""
    return _package(definition) == "keras"


def is_library(definition: Any) -> bool:
    """Whether a class or function is of a library that tests its saving, and not the user's."""
    return _package(definition) in _LIBRARIES


def is_from_hub(kind: type) -> bool:
    """Whether a class is one of KerasHub's, or a child of one."""
    return any(_package(parent) == "keras_hub" for parent in kind.__mro__)


def overrides(model: Any, method: str) -> bool:
    """Whether the user's class has this method of its own. For an ensemble, that of its members."""
    if is_library(type(model)) and hasattr(model, "members"):
        return overrides(model.members[-1], method)
    return not is_library(getattr(type(model), method, None))


@functools.cache
def arguments_of(kind: type) -> frozenset[str]:
    """The names that the constructors of a class and of its parents take."""
    constructors = (vars(parent).get("__init__") for parent in kind.__mro__[:-1])
    return frozenset[str]().union(*map(parameters, filter(inspect.isfunction, constructors)))


@functools.lru_cache(4096)
def parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def assigned_by(method: Any) -> set[str]:
    """The names of the attributes that the code of `method` sets, on whatever object."""
    if not (inspect.isfunction(method) and inspect.isfunction(code := inspect.unwrap(method))):
        return set()
    return _assigned_by(code.__code__)


@functools.lru_cache(4096)
def _assigned_by(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}


def _package(definition: Any) -> str:
    return (getattr(definition, "__module__", None) or "keras").split(".")[0]
