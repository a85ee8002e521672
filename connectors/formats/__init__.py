"""Record files: cutting one into pieces, and reading the records of a piece."""

import sys
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from typing import Protocol

from shardwork.connectors.formats import compression, delimited, jsonl, parquet
from shardwork.connectors.formats.base import Fields, Format, Record, Split
from shardwork.connectors.stores import Stores

__all__ = ["Fields", "Format", "Record", "Split", "cut", "format_of", "positions", "read"]


class _Reader(Protocol):
    def cut(
        self, stores: Stores, rest: Split, rows: int, span: int
    ) -> Generator[Split, None, None]: ...

    def read(
        self, stores: Stores, part: Split, wanted: Fields
    ) -> Generator[Record, None, None]: ...


_READERS: dict[Format, _Reader] = {
    "jsonl": jsonl,
    "csv": delimited,
    "tsv": delimited,
    "parquet": parquet,
    "prepared": parquet,
}
_FORMATS: dict[str, Format] = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "csv": "csv",
    "tsv": "tsv",
    "parquet": "parquet",
    "pq": "parquet",
}


def format_of(uri: str, named: bool) -> Format | None:
    """The format that a file's extension gives. Most `.json` files are not JSON Lines, so one
    counts only where the user named it."""
    name = uri.rpartition(".")[0] if compression.is_compressed(uri) else uri
    extension = name.rpartition(".")[2].lower()
    return "jsonl" if named and extension == "json" else _FORMATS.get(extension)


def cut(stores: Stores, rest: Split, rows: int, span: int, most: int | None = None) -> list[Split]:
    """The first pieces of the rest of a file, of about `rows` rows and at most about `span` bytes.

    They hold each record once. Only a file's last piece has no end.
    """
    with closing(_READERS[rest.format].cut(stores, rest, rows, span)) as splits:
        return list(islice(splits, most))


def positions(split: Split) -> range:
    """Where a piece's records can be. A file that breaks off has one more than was counted."""
    if split.format == "jsonl" and not compression.is_compressed(split.uri):
        return range(split.start, split.size if split.end is None else split.end)
    return range(
        split.first_row, sys.maxsize if split.end is None else split.first_row + split.rows
    )


def read(stores: Stores, split: Split, wanted: Fields, most: int | None = None) -> list[Record]:
    with closing(_READERS[split.format].read(stores, split, wanted)) as found:
        return list(islice(found, most))
