"""Parquet records, with their own types."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors.errors import RowError
from shardwork.connectors.formats import base, compression
from shardwork.connectors.formats.base import Fields, InputFormat, Record, Split
from shardwork.connectors.formats.cursors import chunks_from
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry

_DAMAGE = (pa.ArrowException, OSError, ValueError)
_BATCH_BYTES = 8 << 20


class Parquet(InputFormat):
    """A Parquet file. A record's position is its row number, from 0."""

    name = "parquet"
    label = "Parquet"
    extensions = frozenset({"parquet", "pq"})
    has_schema = True

    def matches(self, uri: str, named: bool) -> bool:
        return compression.extension(uri) in self.extensions

    def schema(self, stores: Stores, file: Entry) -> pa.Schema:
        """The file's columns; none if it is damaged."""
        try:
            return _metadata(stores, file).schema.to_arrow_schema()
        except _DAMAGE:
            return pa.schema([])

    def split(
        self, stores: Stores, rest: Split, max_rows: int, max_bytes: int
    ) -> Generator[Split, None, None]:
        """A piece takes whole row groups where it can, since a group is read from its start."""
        try:
            metadata = _metadata(stores, Entry(*rest[:3]))
        except _DAMAGE:
            yield rest
            return
        total, start, first, size = metadata.num_rows, rest.start, 0, 0

        def up_to(end: int) -> Split:
            stop = end if end < total else None
            return rest._replace(start=start, end=stop, first_row=start, rows=end - start)

        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            last, size = first + group.num_rows, size + group.total_byte_size
            if start < first < last and (last - start > max_rows or size > max_bytes):
                yield up_to(first)
                start = first
            if start >= first:
                size = group.total_byte_size
                step = max(min(max_rows, max_bytes * group.num_rows // max(size, 1)), 1)
                while last - start > step:
                    yield up_to(start + step)
                    start += step
            first = last
        yield up_to(total)

    def read(self, stores: Stores, split: Split, fields: Fields) -> Generator[Record, None, None]:
        row = split.start
        if not split.size:
            return
        try:
            with closing(_batches(stores, split, fields)) as batches:
                for batch in batches:
                    for record in _to_python(batch):
                        yield Record(row, record)
                        row += 1
        except _DAMAGE as error:
            yield base.broken_off(row, error)

    def exact_positions(self, split: Split) -> range | None:
        return range(split.start, split.start + split.rows)


class PreparedPart(Parquet):
    """A part that `prepare` wrote. Its output's state identifies it, and no extension does."""

    name = "prepared"
    label = ""
    extensions = frozenset()
    has_own_keys = True

    def exact_positions(self, split: Split) -> None:
        return None


PARQUET = Parquet()
PREPARED = PreparedPart()


@lru_cache(maxsize=2)
def _metadata(stores: Stores, file: Entry) -> pq.FileMetaData:
    with stores.open(file.uri, file.size) as opened:
        return pq.ParquetFile(opened).metadata


def _batches(stores: Stores, part: Split, wanted: Fields) -> Generator[pa.RecordBatch, None, None]:
    file = Entry(*part[:3])
    metadata = _metadata(stores, file)
    end = metadata.num_rows if part.end is None else part.end
    names = metadata.schema.to_arrow_schema().names
    # A file that lacks a wanted column is read whole, so that the error can say what it has.
    columns = sorted(wanted.only) if wanted.only and wanted.only <= set(names) else names
    last = 0
    for index in range(metadata.num_row_groups):
        first, last = last, last + metadata.row_group(index).num_rows
        if first >= end:
            return
        if last <= part.start:
            continue
        key, begin = (stores, file, index, *columns), partial(_group, stores, file, index, columns)
        with closing(chunks_from(key, part.start - first, begin, keep=end < last)) as batches:
            for at, batch in batches:
                skip = max(part.start - first - at, 0)
                yield batch.slice(skip, end - first - at - skip)
                if first + at + len(batch) >= end:
                    return


def _group(stores: Stores, file: Entry, index: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
    metadata = _metadata(stores, file)
    group = metadata.row_group(index)
    size = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), 65536)
    with stores.open(file.uri, file.size) as opened:
        # With a buffer, a row group streams instead of being loaded whole.
        table = pq.ParquetFile(opened, metadata=metadata, buffer_size=1 << 20, pre_buffer=False)
        yield from table.iter_batches(size, [index], columns, use_threads=False)


def _to_python(batch: pa.RecordBatch) -> list[dict[str, Any] | RowError]:
    try:
        rows: list[dict[str, Any] | RowError] = batch.to_pylist()
    except (ValueError, OverflowError) as error:  # bad UTF-8, or a date that Python cannot hold
        if len(batch) == 1:
            return [RowError("invalid_record", f"A value cannot be read: {error}")]
        return _to_python(batch[: len(batch) // 2]) + _to_python(batch[len(batch) // 2 :])
    return rows
