"""Strict conversion of values and arrays to the Arrow types of declared columns."""

import builtins
import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors.bisection import bisect, halves
from shardwork.connectors.errors import RowError, SetupError
from shardwork.connectors.text import storable

UNCONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)
MAX_ANSWER_BYTES = 2000 << 20
"""Of one column. Arrow's offsets and Parquet's page sizes are 32-bit."""
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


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


def parsed_array(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    """As `exact_array`, but text is parsed: CSV cells and folder names are nothing else."""
    if not all(value is None or isinstance(value, str) for value in values):
        return exact_array(values, type)
    cells = [(value and value.strip()) or None for value in values]
    if pa.types.is_integer(type):
        # pandas writes 31.0 in an integer column that has nulls.
        cells = [cell and cell.removesuffix(".0") for cell in cells]
    return pa.array(cells).cast(type) if any(cells) else pa.nulls(len(cells), type)


def convert_each(
    convert: Callable[[list[Any]], pa.Array], values: Sequence[Any], type: pa.DataType
) -> tuple[pa.Array, list[int]]:
    """The converted values, and the positions of those that `convert` refuses, which are null."""
    arrays, unfit, start = [], [], 0
    for some, result in bisect(convert, list(values), UNCONVERTIBLE):
        if isinstance(result, Exception):
            unfit.append(start)
            result = pa.nulls(1, type)
        arrays.append(result)
        start += len(some)
    return pa.concat_arrays(arrays), unfit


def exact_cast(column: pa.Array, type: pa.DataType) -> pa.Array | None:
    """The column as `type`, where a cast gives what `exact_array` would give of its values."""
    if column.type == type:
        return column
    try:
        return column.cast(type) if _is_same_kind(column.type, type) else None
    except pa.ArrowException:
        return None


def is_text(type: pa.DataType) -> bool:
    return bool(pa.types.is_string(type) or pa.types.is_large_string(type))


def _is_bytes(type: pa.DataType) -> bool:
    return bool(pa.types.is_binary(type) or pa.types.is_large_binary(type))


def _is_number(type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type))


def _is_same_kind(given: pa.DataType, wanted: pa.DataType) -> bool:
    if given == wanted or pa.types.is_null(given):
        return True
    if pa.types.is_dictionary(given):
        return _is_same_kind(given.value_type, wanted)
    if type(given) in _LISTS and type(wanted) in _LISTS:
        return _is_same_kind(given.value_type, wanted.value_type)
    return any(kind(given) and kind(wanted) for kind in (is_text, _is_bytes, _is_number))


def input_batch(
    schema: pa.Schema,
    records: Callable[[], Sequence[dict[str, Any]]],
    column_of: Callable[[str], pa.Array | None] = lambda name: None,
) -> tuple[pa.RecordBatch, dict[int, RowError]]:
    """A class's `input_schema` columns, and the errors of the records that do not fit them.

    `records` is called only for a field of which `column_of` has no column of the right kind.
    """
    columns = []
    problems: dict[int, str] = {}
    for field in schema:
        name, type = field.name, field.type
        column = column_of(name)
        if column is None or (column := exact_cast(column, type)) is None:
            values = [record.get(name) for record in records()]
            column, unfit = convert_each(partial(_input_array, type=type), values, type)
            for index in unfit:
                problems.setdefault(index, f"{name!r} is not {type}: {values[index]!r:.40}")
        if column.null_count and not field.nullable:
            for index in np.flatnonzero(column.is_null()).tolist():
                problems.setdefault(index, f"{name!r} has no value")
        columns.append(column)
    errors = {
        index: RowError("invalid_record", f"The field {problem} (the class's input_schema).")
        for index, problem in problems.items()
    }
    return pa.RecordBatch.from_arrays(columns, schema=schema), errors


def _input_array(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    if is_text(type) or _is_bytes(type) or pa.types.is_dictionary(type):
        return exact_array(values, type)
    if pa.types.is_floating(type) and bool in map(builtins.type, values):
        raise ValueError("got a boolean")
    return parsed_array(values, type)


def as_table(answers: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    """Build a table from a model's answers. Raises RowError if they do not fit `schema`."""
    check_declared(set().union(*answers), schema)
    columns = []
    try:
        for field in schema:
            name = field.name
            columns.append(answer_array([answer.get(name) for answer in answers], field))
    except RowError as error:
        if error.cause != "too_large" or len(answers) == 1:
            raise
        return pa.concat_tables([as_table(half, schema) for half in halves(list(answers))])
    return pa.Table.from_arrays(columns, schema=schema)


def check_declared(names: Iterable[str], schema: pa.Schema) -> None:
    if undeclared := set(names).difference(schema.names):
        raise RowError(
            "model_error",
            f"The answer has {sorted(map(str, undeclared))}, but the columns are {schema.names}. "
            "Declare it in the class's `columns`.",
        )


def answer_array(values: pa.Array | Sequence[Any], field: pa.Field) -> pa.Array:
    """One column of a model's answers. Raises RowError if they do not fit one array of it."""
    try:
        column = _converted(values, field.type)
        if isinstance(column, pa.ChunkedArray) or column.get_total_buffer_size() > MAX_ANSWER_BYTES:
            raise pa.ArrowCapacityError
        if "not null" in str(field.type):
            # Only Parquet's writer refuses a null in a nested field that takes none.
            pq.write_table(pa.table({field.name: column}), pa.MockOutputStream())
        return column
    except pa.ArrowCapacityError:
        message = f"The answer's {field.name!r} is over {MAX_ANSWER_BYTES >> 20:,} MiB."
        raise RowError("too_large", message) from None
    except UNCONVERTIBLE as error:
        message = f"The answer's {field.name!r} is not {field.type}: {error}"
        raise RowError("model_error", message) from error


def _converted(values: pa.Array | Sequence[Any], type: pa.DataType) -> pa.Array:
    if not isinstance(values, pa.Array):
        return exact_array(values, type)
    values.validate(full=True)
    if pa.types.is_temporal(type) and values.type.id == type.id:
        # By way of Python's objects, a finer unit would be rounded.
        return values.cast(type)
    column = exact_cast(values, type)
    return exact_array(values.to_pylist(), type) if column is None else column
