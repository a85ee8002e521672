"""The files of an output folder, and Parquet parts as bytes."""

import base64
import re
from collections.abc import Sequence
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors import tables, uris
from shardwork.connectors.errors import FatalError, SetupError
from shardwork.connectors.stores.client import Stores

STATE_FOLDER = "_shardwork"
JOB = "job.json"
SUCCESS = "_SUCCESS"
FRAMES = ".input"
"""The folder of an output that holds the frame which it was made from."""
MEDIA = "media"
"""The column in which a prepared part holds its rows' bytes."""

_GROUP_BYTES = 16 << 20
_ONE_REQUEST_BYTES = 4 << 20

# Hive's name for the partition of rows that have no value.
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# A unit's name holds its folder, and is part of some files' names.
_MAX_FOLDER_BYTES = 135

_PART = re.compile(r"((?:[^/=._][^/=]*=[^/]*/)*)part-(\d{5,}-\d{6,})\.parquet")


def partition_folder(uri: str, keys: Sequence[str]) -> str:
    """The `key=value/` folders below an output in which the rows of an input file go."""
    if not keys:
        return ""
    values = uris.partitions(uri)
    folder = "".join(
        f"{key}={quote(values.get(key) or _NO_VALUE, safe='', errors='surrogateescape')}/"
        for key in keys
    )
    if len(folder.encode()) > _MAX_FOLDER_BYTES:
        raise SetupError(f"output.partition_by: {folder} is over {_MAX_FOLDER_BYTES} bytes long.")
    return folder


def in_folder(unit: str, folder: str) -> str:
    """The name of a unit whose part lies in a partition's folder."""
    encoded = base64.urlsafe_b64encode(folder.encode(errors="surrogateescape"))
    return f"{unit}_{encoded.decode().rstrip('=')}" if folder else unit


def part_name(unit: str) -> str:
    """The path of a unit's part below its output."""
    number, _, encoded = unit.partition("_")
    folder = base64.urlsafe_b64decode(encoded + "==").decode(errors="surrogateescape")
    return f"{folder}part-{number}.parquet"


def unit_of(name: str) -> str | None:
    """The unit whose part has this path below its output, if it is a part's."""
    match = _PART.fullmatch(name)
    return in_folder(match[2], match[1]) if match else None


def partition_values(unit: str) -> dict[str, str | None]:
    values = uris.partitions(f"{uris.LOCAL}/{part_name(unit)}")
    return {key: None if value == _NO_VALUE else value for key, value in values.items()}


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
