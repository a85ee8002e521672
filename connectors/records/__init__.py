"""Record files: cutting one into pieces, and reading the records of a piece."""

from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO, Protocol

from shardwork.connectors.records import compression, delimited, jsonl, parquet
from shardwork.connectors.records.piece import Fields, Format, Piece, Record
from shardwork.connectors.stores import Entry, Stores

__all__ = ["Fields", "Format", "Piece", "Record", "cut", "format_of", "read"]


class _Reader(Protocol):
    def cut(self, file: BinaryIO, whole: Piece, rows: int, span: int) -> Iterator[Piece]: ...

    def read(self, file: BinaryIO, part: Piece, wanted: Fields) -> Iterator[Record]: ...


_READERS: dict[Format, _Reader] = {
    "jsonl": jsonl,
    "csv": delimited,
    "tsv": delimited,
    "parquet": parquet,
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


def cut(stores: Stores, file: Entry, format: Format, rows: int, span: int) -> list[Piece]:
    """Pieces that hold each record once, of about `rows` rows and at most about `span` bytes."""
    with stores.open(file.uri, file.size) as opened:
        return list(_READERS[format].cut(opened, Piece.whole(file, format), rows, span))


def read(stores: Stores, piece: Piece, wanted: Fields, most: int | None = None) -> list[Record]:
    with stores.open(piece.uri, piece.size) as opened:
        return list(islice(_READERS[piece.format].read(opened, piece, wanted), most))
