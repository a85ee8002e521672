"""The files of an output folder, and Parquet parts as bytes."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError
from shardwork.connectors.stores import Stores

STATE_FOLDER = "_shardwork"
SUCCESS = "_SUCCESS"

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
    pq.write_table(table, sink, compression="zstd")
    stores.write(uri, sink.getvalue().to_pybytes())


def read_part(stores: Stores, uri: str, columns: Sequence[str] | None = None) -> pa.Table:
    data = stores.read(uri)
    try:
        return pq.ParquetFile(pa.BufferReader(data)).read(columns)
    except (pa.ArrowException, OSError) as error:
        raise FatalError(
            f"{uris.shown(uri)} is damaged ({error}). Delete it, and the next run redoes its rows."
        ) from error
