"""Parquet records, with their own types."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors.field_paths import top_key
from shardwork.connectors.formats import base, compression, parquet_sizes
from shardwork.connectors.formats.base import Fields, InputFormat, Split
from shardwork.connectors.formats.batches import RowBatch, TableRows, failed_row
from shardwork.connectors.formats.cursors import chunks_from
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry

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
        except parquet_sizes.DAMAGE:
            return pa.schema([])

    def split(
        self, stores: Stores, rest: Split, max_rows: int, max_bytes: int
    ) -> Generator[Split, None, None]:
        """Split at row groups where possible, since a group is read from its start."""
        try:
            metadata = _metadata(stores, _file_of(rest))
        except parquet_sizes.DAMAGE:
            yield rest
            return
        sizes = _group_sizes(stores, _file_of(rest))

        def rows_between(start: int, end: int) -> Split:
            stop = end if end < metadata.num_rows else None
            return rest._replace(start=start, end=stop, first_row=start, rows=end - start)

        start = rest.start
        split_bytes = 0
        group_end = 0
        for index, group_bytes in enumerate(sizes):
            group = metadata.row_group(index)
            group_start = group_end
            group_end += group.num_rows
            split_bytes += group_bytes
            overflows = group_end - start > max_rows or split_bytes > max_bytes
            if start < group_start < group_end and overflows:
                yield rows_between(start, group_start)
                start = group_start
            if start >= group_start:
                # The split begins in this group, which may itself be too large for one.
                split_bytes = group_bytes
                step = max(min(max_rows, max_bytes * group.num_rows // max(split_bytes, 1)), 1)
                while group_end - start > step:
                    yield rows_between(start, start + step)
                    start += step
        yield rows_between(start, metadata.num_rows)._replace(decoded_bytes=split_bytes)

    def read(self, stores: Stores, split: Split, fields: Fields) -> Generator[RowBatch, None, None]:
        row = split.start
        if not split.size:
            return
        try:
            with closing(_batches(stores, split, fields)) as batches:
                for batch in filter(len, batches):
                    yield TableRows(np.arange(row, row + len(batch)), batch)
                    row += len(batch)
        except parquet_sizes.DAMAGE as error:
            yield failed_row(row, base.broken_off(error))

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


class OutputPart(PreparedPart):
    """A part of another job's output, whose rows are records."""

    name = "output"


PARQUET = Parquet()
OUTPUT_PART = OutputPart()
PREPARED = PreparedPart()


def _file_of(split: Split) -> Entry:
    return Entry(split.uri, split.size, split.version)


@lru_cache(maxsize=2)
def _metadata(stores: Stores, file: Entry) -> pq.FileMetaData:
    with stores.open(file.uri, file.size) as opened:
        return pq.ParquetFile(opened).metadata


@lru_cache(maxsize=32)
def _group_sizes(stores: Stores, file: Entry) -> list[int]:
    with stores.open(file.uri, file.size) as opened:
        return parquet_sizes.all_group_bytes(opened, _metadata(stores, file))


def _batches(stores: Stores, split: Split, fields: Fields) -> Generator[pa.RecordBatch, None, None]:
    """Yield the rows of a split as record batches."""
    file = _file_of(split)
    metadata = _metadata(stores, file)
    end = metadata.num_rows if split.end is None else split.end
    names = metadata.schema.to_arrow_schema().names
    # A file that lacks a wanted column is read whole, so that the error can say what it has.
    wanted = {top_key(path, names) or path for path in fields or ()}
    columns = sorted(wanted) if wanted and wanted <= set(names) else names
    group_end = 0
    for index in range(metadata.num_row_groups):
        group_start = group_end
        group_end += metadata.row_group(index).num_rows
        if group_start >= end:
            return
        if group_end <= split.start:
            continue
        key = (stores, file, index, *columns)
        open_group = partial(_group_batches, stores, file, index, columns)
        batches = chunks_from(key, split.start - group_start, open_group, keep=end < group_end)
        with closing(batches):
            for offset, batch in batches:
                batch_start = group_start + offset
                skip = max(split.start - batch_start, 0)
                yield batch.slice(skip, end - batch_start - skip)
                if batch_start + len(batch) >= end:
                    return


def _group_batches(
    stores: Stores, file: Entry, index: int, columns: list[str]
) -> Iterator[pa.RecordBatch]:
    """Yield one row group from its start, in batches of about `_BATCH_BYTES`."""
    metadata = _metadata(stores, file)
    group = metadata.row_group(index)
    with stores.open(file.uri, file.size) as opened:
        size = parquet_sizes.group_bytes(opened, metadata, index, frozenset(columns))
        batch_rows = min(max(_BATCH_BYTES * group.num_rows // max(size, 1), 1), 65536)
        # With a buffer, a row group streams instead of being loaded whole.
        table = pq.ParquetFile(opened, metadata=metadata, buffer_size=1 << 20, pre_buffer=False)
        yield from table.iter_batches(batch_rows, [index], columns, use_threads=False)
