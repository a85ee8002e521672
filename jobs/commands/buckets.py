"""Brings rows with the same key together, through temporary files, in bounded memory."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors.errors import FatalError

ROWS_IN_A_BUCKET = 200_000
_BYTES_IN_A_BUCKET = 48 << 20
# Each is an open file. Past this, buckets grow.
_MOST_BUCKETS = 400


def bucket_count(rows: int, row_bytes: int = 0) -> int:
    needed = max(rows / ROWS_IN_A_BUCKET, rows * row_bytes / _BYTES_IN_A_BUCKET)
    return min(math.ceil(needed), _MOST_BUCKETS) or 1


def bucketed(tables: Iterable[pa.Table], key: str, count: int) -> Iterator[pa.Table | None]:
    """That many tables, where a key's place depends on nothing else. None if there is no row."""
    with tempfile.TemporaryDirectory(prefix="shardwork-") as folder:
        paths = [str(Path(folder, str(number))) for number in range(count)]
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        writers: list[pa.RecordBatchStreamWriter] = []
        try:
            with ExitStack() as stack:
                for table in tables:
                    writers = writers or [
                        stack.enter_context(pa.ipc.new_stream(path, table.schema, options=options))
                        for path in paths
                    ]
                    keys = table[key].to_numpy(zero_copy_only=False)
                    places = pandas.util.hash_array(keys, categorize=False) % count
                    in_order, start = table.take(np.argsort(places, kind="stable")), 0
                    for place, rows in enumerate(np.bincount(places.astype(np.int64))):
                        writers[place].write_table(in_order.slice(start, rows))
                        start += rows
        except OSError as error:
            raise FatalError(f"{folder} cannot hold the rows. Set TMPDIR. {error}") from error
        for path in paths:
            yield pa.ipc.open_stream(pa.OSFile(path)).read_all() if writers else None


def repeated(tables: Iterable[pa.Table], key: str, rows: int) -> Iterator[tuple[str, int]]:
    """The keys that are there more than once, with how often."""
    for bucket in bucketed((table.select([key]) for table in tables), key, bucket_count(rows)):
        if bucket:
            counts = pc.value_counts(bucket[key])
            for found in counts.filter(pc.greater(counts.field("counts"), 1)).to_pylist():
                yield found["values"], found["counts"]
