"""Leaves out what a model adds to a task's own structs, whose fields never change."""

import logging
from typing import Any

import pyarrow as pa

from shardwork.connectors.text import abbreviated_list
from shardwork.inference.values import without_extra_keys

_MAX_WARNED_KEYS = 20

_log = logging.getLogger(__name__)
_warned: set[tuple[str, str]] = set()


def known_keys_only(value: Any, column: pa.Field) -> Any:
    """A value of one of a task's columns. This process warns once of the keys that it drops."""
    dropped: set[str] = set()
    value = without_extra_keys(value, column.type, dropped)
    new = {(column.name, key) for key in dropped} - _warned
    if new and len(_warned) < _MAX_WARNED_KEYS:
        _warned.update(new)
        _log.warning(
            "Warning: `%s` has no field for %s, which the model gave, so that is not stored. To "
            "keep it, declare a column of your own in the class's `columns`.",
            column.name,
            abbreviated_list(sorted(key for _, key in new)),
        )
    return value
