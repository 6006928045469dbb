"""Turning JSON that may be damaged into dataclasses, by their annotations."""

import dataclasses
import json
import types
import typing
from typing import Any

_OPTIONAL = {"optional": True}


def optional(default: Any = None, compare: bool = True) -> Any:
    """A field that the JSON may lack."""
    return dataclasses.field(default=default, compare=compare, metadata=_OPTIONAL)


def fields_of(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass, less the optional ones that have their default."""
    pairs = ((field, getattr(instance, field.name)) for field in dataclasses.fields(instance))
    return {f.name: value for f, value in pairs if f.metadata != _OPTIONAL or value != f.default}


def parse(text: bytes, max_depth: int) -> Any:
    """The value of JSON that is nested no deeper than `max_depth`."""
    too_deep = ValueError(f"it is nested more than {max_depth} deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(max_depth):
        nested = [one for one in level if isinstance(one, dict | list)]
        level = [inner for one in nested for inner in (one.values() if type(one) is dict else one)]
    if level:
        raise too_deep
    return value


def convert(kind: Any, value: Any, name: str) -> Any:
    """Return `value` as a `kind`, or raise an error that says what `name` should have been."""
    outer, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any:
        return value
    if outer is types.UnionType:
        fitting = (one for one in inner if _fits(typing.get_origin(one) or one, value))
        return convert(next(fitting, inner[0]), value, name)
    if not _fits(outer, value):
        raise TypeError(f"{name} should be of type {outer.__name__}, not {type(value).__name__}")
    if outer is list:
        return [convert(inner[0], entry, f"each of {name}") for entry in value]
    if outer is dict:
        return {key: convert(inner[1], entry, key) for key, entry in value.items()}
    if dataclasses.is_dataclass(outer):
        fields = [
            f for f in dataclasses.fields(outer) if f.name in value or f.metadata != _OPTIONAL
        ]
        return kind(**{one.name: convert(one.type, value[one.name], one.name) for one in fields})
    return value


def _fits(kind: Any, value: Any) -> bool:
    if dataclasses.is_dataclass(kind):
        return type(value) is dict
    return type(value) is kind or (kind is float and type(value) is int)
