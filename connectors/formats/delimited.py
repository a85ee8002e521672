"""CSV and TSV with a header row. Every value is text."""

import csv
import io
import re
from codecs import BOM_UTF8
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import islice
from typing import Any, BinaryIO

from shardwork.connectors.errors import RowError
from shardwork.connectors.formats import base, compression
from shardwork.connectors.formats.base import Fields, InputFormat, Split
from shardwork.connectors.formats.batches import Record, RowBatch, batched
from shardwork.connectors.stores.client import Stores

_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')

Cells = list[str] | RowError


class _OffsetLines:
    """An iterator over the lines from one offset on, which tracks the byte offset.

    They are read as Latin-1, one character a byte, and cells are decoded later: so a count of
    characters is an offset, and bad UTF-8 fails only its own row.
    """

    def __init__(self, text: BinaryIO, offset: int, max_bytes: int) -> None:
        self._text = io.TextIOWrapper(text, "latin-1", newline="")
        self._max_bytes = max_bytes
        self.offset = self._row_start = offset
        self._row: list[str] = []
        self._pushed_back: list[str] = []
        self.ended = False

    def begin_row(self) -> int:
        """Start a new row, and return its offset."""
        self._row = []
        self._row_start = self.offset
        return self.offset

    def push_back(self) -> None:
        """Push back the row's lines after its first, which a stray quotation mark has swallowed."""
        for line in reversed(self._row[1:]):
            self._pushed_back.append(line)
            self.offset -= len(line)
            self.ended = False

    def __iter__(self) -> "_OffsetLines":
        return self

    def __next__(self) -> str:
        line = self._readline()
        if not line:
            self.ended = True
            raise StopIteration
        self._row.append(line)
        if self.offset - self._row_start > self._max_bytes:
            # Skip the rest of a single line that is too long.
            while len(self._row) == 1 and line and not line.endswith(("\n", "\r")):
                line = self._readline()
            raise base.too_large(self._max_bytes)
        return line.removeprefix(BOM_UTF8.decode("latin-1"))

    def _readline(self) -> str:
        limit = self._max_bytes + 1
        line = self._pushed_back.pop() if self._pushed_back else self._text.readline(limit)
        self.offset += len(line)
        return line

    def release(self) -> None:
        """Let go of the underlying file without closing it."""
        self._text.detach()


class Delimited(InputFormat):
    """A text table. A record's position is its row number, from 0."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.label = name.upper()
        self.extensions = frozenset({name})

    def matches(self, uri: str, named: bool) -> bool:
        return compression.extension(uri) in self.extensions

    def split(
        self, stores: Stores, rest: Split, max_rows: int, max_bytes: int
    ) -> Generator[Split, None, None]:
        def starts() -> Generator[int, None, None]:
            header_rows = 0 if rest.start else 1
            with (
                suppress(*compression.DAMAGE),
                closing(_read_rows(stores, rest, keep=True)) as rows,
            ):
                yield from (offset for offset, _ in islice(rows, header_rows, None))

        with closing(starts()) as offsets:
            yield from base.split_at_rows(rest, offsets, max_rows, max_bytes)

    def read(self, stores: Stores, split: Split, fields: Fields) -> Generator[RowBatch, None, None]:
        with closing(self._records(stores, split)) as records:
            yield from batched(records)

    def _records(self, stores: Stores, split: Split) -> Generator[Record, None, None]:
        row = split.first_row
        header = None
        try:
            if split.start:
                whole_file = split._replace(start=0, end=None)
                with closing(_read_rows(stores, whole_file, keep=False)) as rows:
                    _, header = next(rows, (0, []))
            with closing(_read_rows(stores, split, keep=bool(split.end))) as rows:
                if header is None:
                    _, header = next(rows, (0, []))
                for _, cells in rows:
                    yield Record(row, _to_fields(header, cells))
                    row += 1
        except compression.DAMAGE as error:
            yield Record(row, base.broken_off(error))


CSV = Delimited("csv")
TSV = Delimited("tsv")


def _read_rows(
    stores: Stores, split: Split, keep: bool
) -> Generator[tuple[int, Cells], None, None]:
    with compression.open_text(stores, split, split.start, keep) as text:
        yield from _parse_rows(text, split, stores.tuning.max_record_bytes)


def _parse_rows(
    text: BinaryIO, split: Split, max_bytes: int
) -> Generator[tuple[int, Cells], None, None]:
    """Yield the rows that are not blank, with their offsets."""
    csv.field_size_limit(max(csv.field_size_limit(), max_bytes))
    lines = _OffsetLines(text, split.start, max_bytes)
    parsed = csv.reader(lines, strict=True) if split.format == "csv" else map(_split_tabs, lines)
    try:
        while not lines.ended and (split.end is None or lines.offset < split.end):
            start = lines.begin_row()
            try:
                cells = [cell.encode("latin-1").decode() for cell in next(parsed, [])]
            except UnicodeDecodeError:
                yield start, base.not_utf8()
            except RowError as error:
                lines.push_back()
                yield start, error
            except csv.Error as error:
                lines.push_back()
                message = f"The row is not CSV ({error}). Is a quotation mark left open?"
                yield start, RowError("invalid_record", message)
            else:
                if any(cell.strip() for cell in cells):
                    yield start, cells
    finally:
        lines.release()


def _split_tabs(line: str) -> list[str]:
    """Split a TSV row. It is always one line: speech corpora leave quotation marks unescaped."""
    return [
        quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell
        for cell in line.rstrip("\r\n").split("\t")
    ]


def _to_fields(header: Cells, cells: Cells) -> dict[str, Any] | RowError:
    """Pair the cells of a row with the names in the header."""
    if isinstance(header, RowError):
        return RowError(header.cause, f"The header cannot be read. {header}")
    if isinstance(cells, RowError):
        return cells
    if len(cells) < len(header) or any(cells[len(header) :]):
        return RowError(
            "invalid_record",
            f"The row has {len(cells)} cells, but the header has {len(header)}: {header}. "
            "The header must be the first row, with commas in a .csv and tabs in a .tsv. Only in "
            "a .csv can a quoted cell hold the separator or a line break.",
        )
    names = [name.strip() for name in header]
    fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    if len(fields) < sum(map(bool, names)):
        return RowError("invalid_record", f"The header names a column twice: {header}")
    return fields
