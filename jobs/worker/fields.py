"""The columns that come from a batch of records: each row's id, and its kept fields."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors import uris
from shardwork.connectors.errors import RowError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.batches import RowBatch
from shardwork.connectors.text import storable
from shardwork.inference.columns import as_text, exact_cast, is_text, kept_array
from shardwork.inference.rows import kept_column
from shardwork.jobs.config.job import Input
from shardwork.jobs.output import source_column

KeptTypes = Mapping[str, pa.DataType]


def default_id(given: Input, source: str) -> str:
    return uris.below(storable(given.root or ""), source)


def record_ids(given: Input, split: Split, batch: RowBatch) -> pa.Array:
    """Each record's `input.id` as text or, where it has none, its place below the root."""
    labels = _labels(batch, given.id) if given.id else None
    if labels is not None and not labels.null_count and pc.min(pc.binary_length(labels)).as_py():
        return labels
    defaults = source_column.of_records(default_id(given, storable(split.uri)), batch.positions)
    if labels is None:
        return defaults
    return pc.if_else(pc.equal(labels.fill_null(""), ""), defaults, labels)


def kept_from_batch(
    types: KeptTypes, split: Split, batch: RowBatch, errors: dict[int, RowError]
) -> dict[str, pa.Array]:
    """The `input_*` columns of records. A `key=value` folder stands in for a missing field."""
    partitions = uris.partitions(split.uri) if types else {}
    columns = {}
    for name, type in types.items():
        default = partitions.get(name)
        column = _kept_without_objects(batch, name, type, default)
        if column is None:
            values = [record.get(name, default) for record in batch.records()]
            column = kept_from_values(name, type, values, errors)
        columns[kept_column(name)] = column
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
    values = enumerate(record.get(name) for record in batch.records())
    texts = [batch.spelling(index, name) or _label_text(value) for index, value in values]
    return pa.array(texts, pa.string())


def _label_text(value: Any) -> str | None:
    """The value of the `input.id` field as text."""
    if value is None:
        return None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # Dates, decimals and UUIDs from Parquet read better without JSON's quotation marks.
    is_json = isinstance(value, str | int | float | list | dict)
    return as_text(value if is_json else str(value))
