"""Strict conversion of Python values to the Arrow types of declared columns."""

import builtins
import json
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardwork.connectors.errors import RowError, SetupError
from shardwork.connectors.text import storable

UNCONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)


def type_named(setting: str, alias: str) -> pa.DataType:
    """Return the Arrow type that a setting names, such as `int64` or `list<float32>`."""
    if inner := re.fullmatch(r"list[<\[](.+)[>\]]", alias):
        return pa.list_(type_named(setting, inner[1]))
    try:
        return pa.type_for_alias(alias)
    except ValueError:
        raise SetupError(
            f"{setting}: {alias} is not a type. Use string, int64, float64, bool, date32, "
            "timestamp[us], list<float32> or another of Arrow's names."
        ) from None


def as_text(value: Any) -> str | None:
    """Return a string unchanged, and any other value as JSON text."""
    if value is None or isinstance(value, str):
        return value and storable(value)
    return storable(json.dumps(value, ensure_ascii=False, default=str))


def exact_array(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    """Build an array of `type`. Raises one of UNCONVERTIBLE if a value would be altered."""
    _refuse_coercion(values, type)
    return pa.array(values, type)


def _refuse_coercion(values: Sequence[Any], type: pa.DataType) -> None:
    """Raise ValueError for a value that Arrow would silently coerce.

    It would make 1.5 an integer, 20240102 a count of days, and a word a list.
    """
    coerced: list[object]
    if pa.types.is_integer(type):
        if set(map(builtins.type, values)) == {int}:
            return
        coerced = [value for value in values if isinstance(value, float) and not value.is_integer()]
    elif pa.types.is_temporal(type):
        coerced = [value for value in values if isinstance(value, int | float)]
    elif pa.types.is_nested(type):
        coerced = [value for value in values if isinstance(value, str)]
        if pa.types.is_struct(type):
            for field in type:
                inner = [value.get(field.name) for value in values if isinstance(value, dict)]
                _refuse_coercion(inner, field.type)
        elif hasattr(type, "value_type") and not pa.types.is_floating(type.value_type):
            inner = [x for value in values if isinstance(value, list | tuple) for x in value]
            _refuse_coercion(inner, type.value_type)
    else:
        return
    if coerced:
        raise ValueError(f"got {str(coerced[0])[:40]!r}")


def as_table(answers: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    """Build a table from a model's answers. Raises RowError if they do not fit `schema`."""
    if undeclared := set().union(*answers).difference(schema.names):
        raise RowError(
            "model_error",
            f"The answer has {sorted(map(str, undeclared))}, but the columns are {schema.names}. "
            "Declare it in the class's `columns`.",
        )
    columns = []
    for column in schema:
        values = [answer.get(column.name) for answer in answers]
        try:
            columns.append(exact_array(values, column.type))
        except UNCONVERTIBLE as error:
            message = f"The answer's {column.name!r} is not {column.type}: {error}"
            raise RowError("model_error", message) from error
    return pa.Table.from_arrays(columns, schema=schema)
