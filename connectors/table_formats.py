"""Refuses a Delta, Iceberg or Hudi table whose Parquet files may hold rows that it has deleted."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.parts import read_part
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.threads import thread_map

_MAX_FOLDERS = 8
_HUDI_FILE = re.compile(r"(.+)_[\d-]+_\d+\.parquet")


def refuse_rewritten_tables(stores: Stores, folders: Iterable[str], files: Iterable[str]) -> None:
    """Raise SetupError for such a table in one of the folders, or around one of the files."""
    parquet = [file for file in files if file.lower().endswith(".parquet")]
    around = list(dict.fromkeys(uris.above_partitions(file) for file in parquet))
    if not around:
        return
    around = around[:: len(around) // _MAX_FOLDERS + 1]
    holders = [one for one in dict.fromkeys(folders) if uris.holds(one, parquet[0])]
    tables = dict.fromkeys([*around, *holders, *(one.removesuffix("/data") for one in around)])
    checks = [(table, name) for table in tables for name in _HAS_OLD_ROWS]

    def has_old_rows(check: tuple[str, str]) -> bool:
        # Permission to read a folder need not cover those around it.
        with suppress(StoreError, ValueError, LookupError, TypeError):
            return _HAS_OLD_ROWS[check[1]](stores.with_attempts(3), check[0])
        return False

    for (table, name), is_refused in zip(checks, thread_map(has_old_rows, checks), strict=True):
        if is_refused:
            raise SetupError(
                f"input.uri: {uris.display(table)} is a table in the {name} format, in which rows "
                "were deleted or rewritten. Its files still hold the old ones. Write its live rows "
                "to plain Parquet, or pass them to shardwork.run as a frame."
            )


def _delta(stores: Stores, table: str) -> bool:
    def removes(uri: str) -> bool:
        if uri.endswith(".json"):
            return any(
                "remove" in json.loads(line) for line in stores.read(uri).splitlines() if line
            )
        if not uri.endswith(".parquet"):
            return False
        checkpoint = read_part(stores, uri).flatten()
        marks = {"remove.path", "add.deletionVector"} & set(checkpoint.column_names)
        return any(_has_values(checkpoint[name]) for name in marks)

    return any(thread_map(removes, [file.uri for file in stores.list(f"{table}/_delta_log/")]))


def _has_values(column: pa.ChunkedArray) -> bool:
    return bool(column.null_count < len(column))


def _iceberg(stores: Stores, table: str) -> bool:
    def removes(uri: str) -> bool:
        snapshots = json.loads(stores.read(uri)).get("snapshots", ())
        return any(snapshot["summary"]["operation"] != "append" for snapshot in snapshots)

    listed = (file.uri for file in stores.list(f"{table}/metadata/"))
    versions = [uri for uri in listed if uri.endswith(".metadata.json")]
    newest = sorted(versions, key=lambda uri: (len(uri), uri))[-1:]
    return any(map(removes, newest))


def _hudi(stores: Stores, table: str) -> bool:
    """A change is a log file, a commit that replaces files, or a second version of a file."""
    if not stores.has_any(f"{table}/.hoodie/"):
        return False
    seen = set()
    for file in stores.list(f"{table}/"):
        name = uris.name(file.uri)
        if "/.hoodie/" in file.uri:
            if name.endswith(".replacecommit"):
                return True
        elif match := _HUDI_FILE.fullmatch(file.uri):
            if match[1] in seen:
                return True
            seen.add(match[1])
        elif ".log." in name:
            return True
    return False


_HAS_OLD_ROWS: dict[str, Callable[[Stores, str], bool]] = {
    "Delta": _delta,
    "Iceberg": _iceberg,
    "Hudi": _hudi,
}
