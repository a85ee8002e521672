"""Finds a record's field by a dotted path, such as `customer.tier`. A key with a dot wins."""

from collections.abc import Container, Iterator
from typing import Any

_MAX_LISTED_DEPTH = 6


def top_key(path: str, keys: Container[str]) -> str | None:
    """Among some keys, the longest that a path begins with."""
    while path not in keys:
        path, dot, _ = path.rpartition(".")
        if not dot:
            return None
    return path


def field_value(record: Any, path: str, default: Any = None) -> Any:
    while isinstance(record, dict) and (key := top_key(path, record)) is not None:
        if key == path:
            return record[key]
        record, path = record[key], path[len(key) + 1 :]
    return default


def with_field(record: dict[str, Any], path: str, value: Any) -> dict[str, Any]:
    """A copy of a record with one field set."""
    key = top_key(path, record)
    if key is None or key == path or not isinstance(record[key], dict):
        return {**record, path: value}
    return {**record, key: with_field(record[key], path[len(key) + 1 :], value)}


def without_field(record: dict[str, Any], path: str) -> dict[str, Any]:
    """A copy of a record without one field."""
    key = top_key(path, record)
    if key is None or key == path or not isinstance(record[key], dict):
        return {name: value for name, value in record.items() if name != path}
    return {**record, key: without_field(record[key], path[len(key) + 1 :])}


def nested_paths(record: dict[str, Any], depth: int = _MAX_LISTED_DEPTH) -> Iterator[str]:
    """The paths of the fields that lie inside others."""
    for key, value in record.items():
        if isinstance(value, dict) and depth:
            yield from (f"{key}.{path}" for path in (*value, *nested_paths(value, depth - 1)))


def is_missing(value: Any) -> bool:
    """Whether a value is null or, as pandas writes that, NaN."""
    return value is None or (isinstance(value, float) and value != value)
