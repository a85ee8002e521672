"""Parquet records, with their own types."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors.errors import RowError
from shardwork.connectors.records import piece
from shardwork.connectors.records.piece import Fields, Piece, Record
from shardwork.connectors.stores import Entry, Stores

_DAMAGE = (pa.ArrowException, OSError, ValueError)
_BATCH_BYTES = 8 << 20
_MEDIA_ROW_BYTES = 16 << 10
_CUTS_PER_GROUP = 4


def schema(stores: Stores, file: Entry) -> pa.Schema:
    """The file's columns; none if it is damaged."""
    with stores.open(file.uri, file.size) as opened:
        try:
            return pq.ParquetFile(opened).schema_arrow
        except _DAMAGE:
            return pa.schema([])


def cut(file: BinaryIO, whole: Piece, rows: int, span: int) -> Iterator[Piece]:
    try:
        metadata = pq.ParquetFile(file).metadata
    except _DAMAGE:
        yield whole
        return
    total = metadata.num_rows
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    row_bytes = sum(group.total_byte_size for group in groups) / max(total, 1)
    step = max(min(rows, int(span / max(row_bytes, 1))), 1)
    starts = [*range(0, max(total, 1), step)]
    if row_bytes > _MEDIA_ROW_BYTES:
        # A piece may have to read its whole row group, so heavy ones are cut only a few times.
        starts, first = [], 0
        for count in (group.num_rows for group in groups):
            starts += range(first, first + count, max(step, math.ceil(count / _CUTS_PER_GROUP)))
            first += count
    for start, end in pairwise([*(starts or [0]), total]):
        yield whole._replace(start=start, end=end, first_row=start, rows=end - start)


def read(file: BinaryIO, part: Piece, wanted: Fields) -> Iterator[Record]:
    row = part.start
    if not part.size:
        return
    try:
        for batch in _batches(file, part, wanted):
            for fields in _to_python(batch):
                yield Record(row, fields)
                row += 1
    except _DAMAGE as error:
        yield piece.broken_off(row, error)


def _batches(file: BinaryIO, part: Piece, wanted: Fields) -> Iterator[pa.RecordBatch]:
    # With a buffer, a row group streams instead of being loaded whole.
    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    end = table.metadata.num_rows if part.end is None else part.end
    names = table.schema_arrow.names
    # A file that lacks a wanted column is read whole, so that the error can say what it has.
    columns = list(wanted.only) if wanted.only and wanted.only <= set(names) else names
    first = 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        row, first = first, first + group.num_rows
        if first <= part.start or row >= end:
            continue
        size = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), 65536)
        for batch in table.iter_batches(size, [index], columns, use_threads=False):
            skip = max(part.start - row, 0)
            if skip < len(batch):
                yield batch.slice(skip, end - row - skip)
            row += len(batch)
            if row >= end:
                return


def _to_python(batch: pa.RecordBatch) -> list[dict[str, Any] | RowError]:
    try:
        rows: list[dict[str, Any] | RowError] = batch.to_pylist()
    except (ValueError, OverflowError) as error:  # bad UTF-8, or a date that Python cannot hold
        if len(batch) == 1:
            return [RowError("invalid_record", f"A value cannot be read: {error}")]
        return _to_python(batch[: len(batch) // 2]) + _to_python(batch[len(batch) // 2 :])
    return rows
