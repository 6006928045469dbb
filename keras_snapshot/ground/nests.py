"""Nested lists, tuples and dicts as JSON that tells them apart from their leaves."""

from collections.abc import Callable
from typing import Any


def to_json(nest: Any, encode: Callable[[Any], Any]) -> dict[str, Any]:
    """Return `nest` as plain data, with `encode` applied to each leaf."""
    if isinstance(nest, dict):
        return {"dict": {key: to_json(value, encode) for key, value in nest.items()}}
    if isinstance(nest, list | tuple):
        container = "list" if isinstance(nest, list) else "tuple"
        return {container: [to_json(value, encode) for value in nest]}
    return {"leaf": None if nest is None else encode(nest)}


def from_json(data: dict[str, Any], decode: Callable[[Any], Any]) -> Any:
    """Undo `to_json`, with `decode` applied to each leaf."""
    ((container, content),) = data.items()
    if container == "dict":
        return {key: from_json(value, decode) for key, value in content.items()}
    if container == "leaf":
        return None if content is None else decode(content)
    values = [from_json(value, decode) for value in content]
    return values if container == "list" else tuple(values)
