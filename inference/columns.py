"""Strict conversion of values and arrays to the Arrow types of declared columns."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardwork.connectors.bisection import bisect, halves
from shardwork.connectors.errors import RowError, SetupError, describe
from shardwork.connectors.field_paths import field_value
from shardwork.connectors.text import storable
from shardwork.inference.values import has_struct, is_utc, plain_values, without_extra_keys

UNCONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)
MAX_ANSWER_BYTES = 2000 << 20
"""Of one column. Arrow's offsets and Parquet's page sizes are 32-bit."""
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class UnfitAnswer(RowError):
    """A value of an answer does not fit its column. The reason may quote it."""

    def __init__(self, field: pa.Field, reason: str) -> None:
        self.without_value = f"The answer's {field.name!r} is not {field.type}"
        super().__init__("model_error", f"{self.without_value}: {reason}")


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
    array = pa.array(plain_values(values, type), type)
    if array.type != type:
        raise ValueError("its dictionary has more values than the index type can count")
    return array


def parsed_array(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    """A record's field. As `exact_array`, but text is parsed: CSV cells are nothing else."""
    if not all(value is None or isinstance(value, str) for value in values):
        if pa.types.is_floating(type) and any(map(_is_no_float, values)):
            raise ValueError("got a boolean, or an integer that would lose digits")
        return exact_array(values, type)
    cells = [(value and value.strip()) or None for value in values]
    if not any(cells):
        return pa.nulls(len(cells), type)
    if pa.types.is_integer(type):
        # pandas writes 31.0 in an integer column that has nulls.
        cells = [cell and cell.removesuffix(".0") for cell in cells]
    text = pa.array(cells)
    column = text.cast(type)
    # Arrow reads 1e99 as a float32's infinity, and 0xFF as an int8's -1.
    if pa.types.is_floating(type):
        _require_spelled(text.filter(np.isinf(column.to_numpy(zero_copy_only=False))), "inf")
    elif pa.types.is_signed_integer(type):
        _require_spelled(text.filter(pc.less(column, 0)), "-")
    return column


def kept_array(values: Sequence[Any], type: pa.DataType) -> tuple[pa.Array, list[int]]:
    """The values in a kept column's type, and the positions of those that do not fit it."""
    if is_text(type):
        return pa.array([as_text(value) for value in values], type), []
    return convert_each(partial(parsed_array, type=type), values, type)


def _is_no_float(value: Any) -> bool:
    return isinstance(value, int) and (isinstance(value, bool) or float(value) != value)


def _require_spelled(cells: pa.Array, part: str) -> None:
    if len(cells) and not pc.all(pc.match_substring(cells, part, ignore_case=True)).as_py():
        raise OverflowError("the number is out of range")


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
    if not _is_same_kind(column.type, type):
        return None
    try:
        cast = column.cast(type)
    except pa.ArrowException:
        return None
    return None if _has_infinity(cast) else cast


def _has_infinity(column: pa.Array) -> bool:
    """A cast gives one for a number that is too large for a float type."""
    if isinstance(column.type, _LISTS):
        return _has_infinity(column.flatten())
    is_float = pa.types.is_floating(column.type)
    return bool(is_float and np.isinf(column.to_numpy(zero_copy_only=False)).any())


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
    if pa.types.is_timestamp(given) and pa.types.is_timestamp(wanted):
        return bool(given.tz and wanted.tz) or (is_utc(given.tz) and is_utc(wanted.tz))
    if pa.types.is_temporal(given):
        return bool(given.id == wanted.id)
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
            values = [field_value(record, name) for record in records()]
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
    if has_struct(type):
        # As with a record's own fields, a class names only those that it reads.
        values = [without_extra_keys(value, type, set()) for value in values]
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


def as_table_unquoted(answers: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    """As `as_table`, but no error quotes what an answer holds."""
    if set().union(*answers).difference(schema.names):
        raise RowError(
            "model_error",
            f"The row has a key that is not among the columns {schema.names}. Declare it in the "
            "step's `columns`. It is not named here, since it may quote the row.",
        )
    try:
        return as_table(answers, schema)
    except UnfitAnswer as error:
        raise RowError(error.cause, f"{error.without_value}.") from None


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
    except MemoryError:
        raise RowError("unavailable", "The worker ran out of memory on the answer.") from None
    # A model's own objects can raise anything.
    except Exception as error:
        raise UnfitAnswer(field, describe(error).removeprefix("ValueError: ")) from error


def _converted(values: pa.Array | Sequence[Any], type: pa.DataType) -> pa.Array:
    if not isinstance(values, pa.Array):
        return exact_array(values, type)
    values.validate(full=True)
    if pa.types.is_time(values.type) and pa.types.is_time(type):
        # Python's times have no nanoseconds.
        return values.cast(type)
    column = exact_cast(values, type)
    return exact_array(values.to_pylist(), type) if column is None else column
