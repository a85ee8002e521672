"""Values forced into a declared column's type, with nothing bent on the way."""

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
    """A string as it is; anything else as JSON text."""
    if value is None or isinstance(value, str):
        return value and storable(value)
    return storable(json.dumps(value, ensure_ascii=False, default=str))


def exact_array(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    _refuse_bending(values, type)
    return pa.array(values, type)


def _refuse_bending(values: Sequence[Any], type: pa.DataType) -> None:
    """Arrow would silently make 1.5 an integer, 20240102 a count of days, and a word a list."""
    bent: list[object]
    if pa.types.is_integer(type):
        if set(map(builtins.type, values)) == {int}:
            return
        bent = [value for value in values if isinstance(value, float) and not value.is_integer()]
    elif pa.types.is_temporal(type):
        bent = [value for value in values if isinstance(value, int | float)]
    elif pa.types.is_nested(type):
        bent = [value for value in values if isinstance(value, str)]
        if pa.types.is_struct(type):
            for field in type:
                inner = [value.get(field.name) for value in values if isinstance(value, dict)]
                _refuse_bending(inner, field.type)
        elif hasattr(type, "value_type") and not pa.types.is_floating(type.value_type):
            inner = [x for value in values if isinstance(value, list | tuple) for x in value]
            _refuse_bending(inner, type.value_type)
    else:
        return
    if bent:
        raise ValueError(f"got {str(bent[0])[:40]!r}")


def as_table(answers: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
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
