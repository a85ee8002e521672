"""What the record readers share: a piece of a file, a record, and the limits on one."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from shardwork.connectors.errors import RowError
from shardwork.connectors.stores import Entry

MAX_RECORD_BYTES = 64 << 20
MAX_NESTING = 200
BREAKS_OFF = "The file cannot be read from here on"

Format = Literal["media", "jsonl", "csv", "tsv", "parquet", "prepared"]


class Split(NamedTuple):
    """A whole file, or the records that begin in one range of it."""

    uri: str
    size: int
    version: str
    format: Format
    rows: int
    """How many rows it holds. An estimate where it was cut without being read."""
    start: int = 0
    """A row for Parquet; otherwise a byte of the text, after any decompression."""
    end: int | None = None
    first_row: int = 0

    @classmethod
    def whole(cls, file: Entry, format: Format, rows: int = 1) -> "Split":
        return cls(file.uri, file.size, file.version, format, rows)

    @property
    def rest(self) -> "Split | None":
        """All that follows it in its file."""
        if self.end is None:
            return None
        return self._replace(rows=1, start=self.end, end=None, first_row=self.first_row + self.rows)


class Record(NamedTuple):
    position: int
    """Its byte offset in plain JSONL; otherwise its row number, from 0."""
    fields: dict[str, Any] | RowError
    spelling: str | None = None
    """The label as the file spells it, where parsing loses that: 1.10 is not 1.1."""


class Fields(NamedTuple):
    """What a reader is asked for."""

    only: frozenset[str] | None = None
    """The fields that are needed, where reading the others has a cost. None for all."""
    label: str | None = None
    """The field that names the row."""


def too_large() -> RowError:
    return RowError("too_large", f"The record is over the limit of {MAX_RECORD_BYTES >> 20} MiB.")


def not_utf8() -> RowError:
    return RowError("invalid_record", "The record is not UTF-8 text. Save the file as UTF-8.")


def broken_off(position: int, reason: object) -> Record:
    return Record(position, RowError("corrupt", f"{BREAKS_OFF}: {reason}"))


def split_at_rows(rest: Split, starts: Iterable[int], rows: int, span: int) -> Iterator[Split]:
    """Pieces of up to `rows` rows and about `span` bytes, given the byte at which each row starts.

    The last piece has no end, so whatever damage stopped `starts` is met again by its reader.
    """
    split, count = rest, 0
    for start in starts:
        if count == rows or (count and start - split.start >= span):
            yield split._replace(rows=count, end=start)
            split, count = split._replace(start=start, first_row=split.first_row + count), 0
        count += 1
    yield split._replace(rows=count)
