"""The files of an output folder, and Parquet parts as bytes."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors import tables, uris
from shardwork.connectors.errors import FatalError
from shardwork.connectors.stores.client import Stores

STATE_FOLDER = "_shardwork"
JOB = "job.json"
SUCCESS = "_SUCCESS"
MEDIA = "media"
"""The column in which a prepared part holds its rows' bytes."""

_GROUP_BYTES = 16 << 20
_ONE_REQUEST_BYTES = 4 << 20

_PART = re.compile(r"part-(\d{5,}-\d{6,})\.parquet")


def part_name(unit: str) -> str:
    return f"part-{unit}.parquet"


def unit_of(name: str) -> str | None:
    """The unit whose part has this name, if it is a part's name."""
    match = _PART.fullmatch(name)
    return match[1] if match else None


def is_output_file(name: str) -> bool:
    return name == SUCCESS or unit_of(name) is not None


def write_part(stores: Stores, uri: str, table: pa.Table) -> None:
    """Build the file in memory and store it in one call, so that no failure leaves half of it."""
    sink = pa.BufferOutputStream()
    # These hardly ever repeat, and looking for repeats takes a third of the time.
    repeating = [name for name in table.column_names if name not in ("id", "source", MEDIA)]
    with pq.ParquetWriter(
        sink, table.schema, compression="zstd", use_dictionary=repeating, write_page_checksum=True
    ) as writer:
        for group in tables.bounded_slices(tables.compact(table), _GROUP_BYTES):
            writer.write_table(group)
    stores.write(uri, sink.getvalue().to_pybytes())


def read_part(
    stores: Stores, uri: str, columns: Sequence[str] | None = None, schema: pa.Schema | None = None
) -> pa.Table:
    """Read a part. Of a large one, only the wanted columns are fetched."""
    data = stores.read(uri, 0, _ONE_REQUEST_BYTES if columns else None)
    try:
        if columns and len(data) == _ONE_REQUEST_BYTES and (large := stores.stat(uri)):
            with stores.open(uri, large.size, 1 << 16) as file:
                table = read_groups(pq.ParquetFile(file), columns)
        else:
            table = read_groups(pq.ParquetFile(pa.BufferReader(data)), columns)
        return table.cast(schema) if schema else table
    except (pa.ArrowException, OSError, ValueError) as error:
        raise FatalError(
            f"{uris.display(uri)} is damaged ({str(error)[:200]}). Run `shardwork verify --repair` "
            "on the output, and the next run redoes its rows."
        ) from error


def read_groups(file: pq.ParquetFile, columns: Sequence[str] | None = None) -> pa.Table:
    """`file.read`, which fails on a nested column that has over 2 GiB of text."""
    numbers = range(file.num_row_groups)
    groups = [file.read_row_group(number, columns, use_threads=False) for number in numbers]
    return pa.concat_tables(groups) if groups else file.read(columns)
