"""The columns that come from a batch of records: each row's id, and its kept fields."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors import uris
from shardwork.connectors.errors import RowError
from shardwork.connectors.field_paths import is_missing
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.batches import RowBatch
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.text import storable
from shardwork.inference.columns import as_text, exact_cast, is_text, kept_array
from shardwork.jobs.config.input import Input, compares_rows, id_is_key
from shardwork.jobs.output import source_column

KeptFields = Mapping[str, pa.Field]
"""The column of each kept field."""


def default_id(given: Input, source: str) -> str:
    return uris.below(storable(given.root or ""), source)


def given_ids(given: Input, batch: RowBatch) -> pa.Array:
    """Each record's `input.id` as text, or else its key in a tar. Null where it has neither."""
    if not given.id:
        return pa.array(batch.keys(), pa.string())
    if "." in given.id and id_is_key(given):
        labels = pa.array([_label_text(one.get(given.id)) for one in batch.records()], pa.string())
    else:
        labels = _labels(batch, given.id)
    if pc.min(pc.binary_length(labels)).as_py() == 0:
        labels = pc.if_else(pc.equal(labels, ""), None, labels)
    return pc.coalesce(labels, pa.array(batch.keys(), pa.string())) if batch.errors else labels


def record_ids(
    given: Input, split: Split, batch: RowBatch, errors: dict[int, RowError]
) -> pa.Array:
    """Each record's id or, where it has none, its place below the root."""
    labels = given_ids(given, batch) if given.id or format_of(split).has_keys else None
    if labels is not None and not labels.null_count:
        return labels
    defaults = source_column.of_records(default_id(given, storable(split.uri)), batch.positions)
    if labels is None:
        return defaults
    if compares_rows(given):
        error = RowError("invalid_record", f"It has no {given.id!r}, which by_id needs.")
        errors |= dict.fromkeys(pc.indices_nonzero(labels.is_null()).to_pylist(), error)
    return pc.coalesce(labels, defaults)


def kept_from_batch(
    kept: KeptFields, split: Split, batch: RowBatch, errors: dict[int, RowError]
) -> dict[str, pa.Array]:
    """The `input_*` columns of records. A `key=value` folder stands in for a missing field."""
    partitions = uris.partitions(split.uri) if kept else {}
    columns = {}
    for name, field in kept.items():
        type = field.type
        default = partitions.get(name)
        column = _kept_without_objects(batch, name, type, default)
        if column is None:
            values = batch.values(name, default)
            if is_text(type):
                values = [None if is_missing(value) else value for value in values]
            column = kept_from_values(name, type, values, errors)
        columns[field.name] = column
    return columns


def kept_from_values(
    name: str, type: pa.DataType, values: Sequence[Any], errors: dict[int, RowError]
) -> pa.Array:
    """One `input_*` column. A row whose value does not fit its type is added to `errors`."""
    column, unfit = kept_array(values, type)
    for index in unfit:
        message = f"The kept field {name!r} is not {type}: {str(values[index])[:40]!r}."
        errors.setdefault(index, RowError("invalid_record", message))
    return column


def _kept_without_objects(
    batch: RowBatch, name: str, type: pa.DataType, default: str | None
) -> pa.Array | None:
    if not batch.may_have(name):
        one, unfit = kept_array([default], type)
        return None if unfit else pa.repeat(one[0], len(batch))
    column = batch.column(name)
    if column is None or (column.null_count and default is not None):
        return None
    if pa.types.is_integer(column.type) and is_text(type):
        return column.cast(type)
    return exact_cast(column, type)


def _labels(batch: RowBatch, name: str) -> pa.Array:
    column = batch.column(name)
    if column is not None:
        if pa.types.is_integer(column.type):
            return column.cast(pa.string())
        if (text := exact_cast(column, pa.string())) is not None:
            return text
    values = enumerate(batch.values(name))
    texts = [batch.spelling(index, name) or _label_text(value) for index, value in values]
    return pa.array(texts, pa.string())


def _label_text(value: Any) -> str | None:
    """The value of the `input.id` field as text."""
    if is_missing(value):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # Dates, decimals and UUIDs from Parquet read better without JSON's quotation marks.
    is_json = isinstance(value, str | int | float | list | dict)
    return as_text(value if is_json else str(value))
