"""Selects rows of Arrow tables, whatever their size and their columns' types.

One array holds at most 2 GiB of text, so a large table's chunks are never joined.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from shardwork.connectors.bisection import halves

T = TypeVar("T", pa.Table, pa.RecordBatch)

_MAX_COPIED_BYTES = 256 << 20


def take(table: T, indices: Any) -> T:
    """`table.take`, which joins a table's chunks, and which Arrow lacks for view types."""
    if isinstance(table, pa.RecordBatch) or _is_small(table):
        with suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):
            return table.take(indices)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    slices = [table.slice(run[0] if len(run) else 0, len(run)) for run in runs]
    if isinstance(table, pa.Table):
        return compact(pa.concat_tables(slices))
    return pa.concat_batches(slices)


def where(table: T, mask: Any) -> T:
    """`table.filter`, likewise."""
    return take(table, np.flatnonzero(np.asarray(mask, bool)))


def compact(table: pa.Table) -> pa.Table:
    """The table in one chunk, which is quicker to work on, if it is small and fits in one."""
    if _is_small(table):
        # The chunks' dictionaries may together have more values than their index type can count.
        with suppress(pa.ArrowInvalid):
            return table.combine_chunks()
    return table


def bounded_slices(table: T, max_bytes: int) -> Iterator[T]:
    """The rows in order, in slices that have at most `max_bytes` or a single row."""
    if len(table) > 1 and table.get_total_buffer_size() > max_bytes:
        size = table.nbytes
        # What the rows share, such as a dictionary, is as large in each half.
        if size > max_bytes and min(half.nbytes for half in halves(table)) < 0.75 * size:
            for half in halves(table):
                yield from bounded_slices(half, max_bytes)
            return
    yield table


def _is_small(table: pa.Table) -> bool:
    return bool(table.get_total_buffer_size() <= _MAX_COPIED_BYTES)


def with_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table's columns that the schema names, and nulls for those that it lacks."""
    present = set(table.column_names)
    columns = [
        table[field.name] if field.name in present else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)
