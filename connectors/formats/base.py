"""The interface of an input format, and the splits into which it divides a file."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from shardwork.connectors.errors import RowError
from shardwork.connectors.formats.batches import RowBatch
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.text import storable

MAX_NESTING = 200
BREAKS_OFF = "The file cannot be read from here on"
"""The start of the message for a truncated file. It is stored, and `verify` matches it."""


class Split(NamedTuple):
    """A whole file, or the records that begin in one range of it."""

    uri: str
    size: int
    version: str
    format: str
    """The name of its `InputFormat`."""
    rows: int
    """How many rows it holds. An estimate where it was split without being read."""
    start: int = 0
    """A row number for Parquet; otherwise a byte offset in the text, after any decompression."""
    end: int | None = None
    first_row: int = 0
    decoded_bytes: int = 0
    """About what a file's last split holds, where splitting has shown that. It is not stored."""
    planned_uri: str | None = None
    """Where the file was when it was planned, if the corpus has moved since."""
    only: str | None = None
    """The packed positions of the records that it holds, if not all of its range's."""
    revision: int = 0
    """Tells the positions in this version of the file from those in earlier ones."""

    @property
    def source_uri(self) -> str:
        """The file's name in the plan."""
        return self.planned_uri or self.uri

    @property
    def source_name(self) -> str:
        """The file's name in its rows' `source`."""
        return storable(self.source_uri) + (f"@{self.revision}" if self.revision else "")

    @classmethod
    def whole(cls, file: Entry, format: str, rows: int = 1) -> "Split":
        """The split that covers all of a file."""
        return cls(file.uri, file.size, file.version, format, rows)

    @property
    def rest(self) -> "Split | None":
        """The split that covers all that follows it in its file. None if nothing does."""
        if self.end is None:
            return None
        return self._replace(rows=1, start=self.end, end=None, first_row=self.first_row + self.rows)


class Dialect(NamedTuple):
    """How a CSV or TSV file is written."""

    delimiter: str | None = None
    encoding: str | None = None
    skip_rows: int = 0


Fields = frozenset[str] | None
"""The fields that a reader is asked for, where reading the others has a cost. None for all."""


class InputFormat(ABC):
    """One kind of input file: how it is recognised, split and read.

    A new format needs `name`, `label`, `extensions` and `read`. A record that is invalid is given
    as an error in its batch, and only a failing store raises.
    """

    name: str
    """Stored in the plan."""
    label: str = ""
    """Its name in messages."""
    extensions: frozenset[str] = frozenset()

    is_one_row = False
    """The whole file is one row, so that row can be read again after the file has changed."""
    has_own_keys = False
    """Its rows bring their own `source` and `id`, which do not name this file."""
    has_schema = False
    """The file declares the names and types of its fields."""
    has_keys = False
    """Its records have keys, which are their ids unless the job names a field."""

    def matches(self, uri: str, named: bool) -> bool:
        """Whether a file has this format. `named` if the user gave its name or its extension."""
        return uri.rpartition(".")[2].lower() in self.extensions

    def with_dialect(self, dialect: Dialect) -> "InputFormat":
        """The format for text tables that are written in this way. Any other stays as it is."""
        return self

    @abstractmethod
    def read(self, stores: Stores, split: Split, fields: Fields) -> Generator[RowBatch, None, None]:
        """The records of a split, in order. No batch is empty."""

    def split(
        self, stores: Stores, rest: Split, max_rows: int, max_bytes: int
    ) -> Generator[Split, None, None]:
        """Divide the rest of a file into splits of about this size. By default it stays whole.

        The splits hold each record once, and only the last has no end.
        """
        yield rest._replace(rows=sum(map(len, self.read(stores, rest, None))))

    def schema(self, stores: Stores, file: Entry) -> pa.Schema:
        """The fields that the file declares. Empty if it declares none, or is damaged."""
        return pa.schema([])

    def positions(self, split: Split) -> range:
        """The range in which the positions of a split's records lie."""
        # A truncated file has one more record than was counted: the error.
        end = sys.maxsize if split.end is None else split.first_row + split.rows
        return range(split.first_row, end)

    def exact_positions(self, split: Split) -> range | None:
        """The position of every record of a split, if that is known without reading it."""
        return None


def too_large(max_bytes: int) -> RowError:
    return RowError("too_large", f"The record is over the limit of {max_bytes >> 20} MiB.")


def not_utf8(advice: str = "") -> RowError:
    message = f"The record is not UTF-8 text. Save the file as UTF-8{advice}."
    return RowError("invalid_record", message)


def broken_off(reason: object) -> RowError:
    """The error of the row that stands for the unreadable rest of a file."""
    return RowError("corrupt", f"{BREAKS_OFF}: {reason}")


def split_at_rows(
    rest: Split, spans: Iterable[tuple[int, int]], max_rows: int, max_bytes: int
) -> Iterator[Split]:
    """Yield splits of up to `max_rows` and about `max_bytes`, given each row's byte offsets.

    The last split has no end, so its reader meets whatever damage ended `spans`.
    """
    split = rest
    count = size = 0
    for start, end in spans:
        if count == max_rows or (count and start - split.start >= max_bytes):
            yield split._replace(rows=count, end=start)
            split = split._replace(start=start, first_row=split.first_row + count)
            count = 0
        count += 1
        size = end - split.start
    yield split._replace(rows=count, decoded_bytes=size)
