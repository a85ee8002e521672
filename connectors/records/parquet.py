"""Parquet records, with their own types."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors.errors import RowError
from shardwork.connectors.records import piece
from shardwork.connectors.records.piece import Fields, Piece, Record

_DAMAGE = (pa.ArrowException, OSError, ValueError)
_BATCH_BYTES = 8 << 20


def schema(file: BinaryIO) -> pa.Schema:
    """The file's columns; none if it is damaged."""
    try:
        return pq.ParquetFile(file).schema_arrow
    except _DAMAGE:
        return pa.schema([])


def cut(file: BinaryIO, whole: Piece, rows: int, span: int) -> Iterator[Piece]:
    try:
        metadata = pq.ParquetFile(file).metadata
    except _DAMAGE:
        yield whole
        return
    total = metadata.num_rows
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    step = max(min(rows, span * total // max(size, 1)), 1)
    for start in range(0, max(total, 1), step):
        end = min(start + step, total)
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
