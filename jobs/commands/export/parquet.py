"""Exports to Parquet: one file, a folder of files, or Hive partitions."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors.errors import FatalError, SetupError
from shardwork.jobs.commands.export.target import ExportTarget
from shardwork.jobs.output.reader import BATCH_ROWS

_MAX_PARTITIONS = 100_000


@dataclass(frozen=True)
class ExportSizes:
    """The sizes in which an export reads rows and writes Parquet."""

    batch_rows: int = BATCH_ROWS
    row_group_bytes: int = 64 << 20
    file_bytes: int = 512 << 20


DEFAULT_SIZES = ExportSizes()


def write_files(target: ExportTarget, sizes: ExportSizes) -> None:
    schema = target.rows.schema
    groups = _row_groups(target.tables(), sizes.row_group_bytes)
    first_group = next(groups, schema.empty_table())
    written: set[str] = set()
    while first_group is not None:
        uri = f"{target.uri}/data-{len(written):05}.parquet" if target.is_folder else target.uri
        with target.staged(uri) as path, pq.ParquetWriter(path, schema, compression="zstd") as file:
            for group in chain([first_group], groups):
                file.write_table(group)
                if target.is_folder and path.stat().st_size >= sizes.file_bytes:
                    break
        written.add(uri)
        first_group = next(groups, None)
    if target.is_folder:
        target.delete_stale_parquet(written)


def write_partitions(target: ExportTarget, keys: Sequence[str]) -> None:
    import pyarrow.dataset as ds

    schema, written = target.rows.schema, set()
    if nested := [key for key in keys if pa.types.is_nested(schema.field(key).type)]:
        raise SetupError(f"--partition-by: {nested[0]} has lists, and not single values.")
    if len(keys) == len(schema):
        raise SetupError("--partition-by leaves no column for the files. Add one to --columns.")
    with tempfile.TemporaryDirectory(prefix="shardwork-") as folder:
        parts = (batch for table in target.tables() for batch in table.to_batches())
        try:
            ds.write_dataset(
                pa.RecordBatchReader.from_batches(schema, parts),
                folder,
                format="parquet",
                partitioning=list(keys),
                partitioning_flavor="hive",
                file_options=ds.ParquetFileFormat().make_write_options(compression="zstd"),
                max_partitions=_MAX_PARTITIONS,
                max_open_files=128,
            )
        except (pa.ArrowException, OSError) as error:
            raise FatalError(f"--partition-by: the folders cannot be written. {error}") from error
        for place, _, names in os.walk(folder):
            for number, name in enumerate(sorted(names)):
                uri = f"{target.uri}{place.removeprefix(folder)}/data-{number:05}.parquet"
                target.stores.upload(Path(place, name), uri)
                written.add(uri)
    target.result.files = len(written)
    target.delete_stale_parquet(written, keys)


def _row_groups(tables: Iterable[pa.Table], min_bytes: int) -> Iterator[pa.Table]:
    buffered: list[pa.Table] = []
    size = 0
    for table in tables:
        buffered.append(table)
        if (size := size + table.nbytes) >= min_bytes:
            yield pa.concat_tables(buffered)
            buffered, size = [], 0
    if buffered:
        yield pa.concat_tables(buffered)
