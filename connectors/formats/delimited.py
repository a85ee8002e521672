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
from shardwork.connectors.formats.base import Fields, InputFormat, Record, Split
from shardwork.connectors.stores.client import Stores

_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')

Cells = list[str] | RowError


class _Lines:
    """Lines from one offset on, counting bytes.

    They are read as Latin-1, one character a byte, and cells are decoded later: so a count of
    characters is an offset, and bad UTF-8 costs only its own row.
    """

    def __init__(self, text: BinaryIO, offset: int) -> None:
        self._text = io.TextIOWrapper(text, "latin-1", newline="")
        self.offset = self._row_start = offset
        self._row: list[str] = []
        self._returned: list[str] = []
        self.ended = False

    def begin_row(self) -> int:
        self._row, self._row_start = [], self.offset
        return self.offset

    def give_back(self) -> None:
        """Read again all but the row's first line, which a stray quotation mark has swallowed."""
        for line in reversed(self._row[1:]):
            self._returned.append(line)
            self.offset -= len(line)
            self.ended = False

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._readline()
        if not line:
            self.ended = True
            raise StopIteration
        self._row.append(line)
        if self.offset - self._row_start > base.MAX_RECORD_BYTES:
            while len(self._row) == 1 and line and not line.endswith(("\n", "\r")):
                line = self._readline()
            raise base.too_large()
        return line.removeprefix(BOM_UTF8.decode("latin-1"))

    def _readline(self) -> str:
        limit = base.MAX_RECORD_BYTES + 1
        line = self._returned.pop() if self._returned else self._text.readline(limit)
        self.offset += len(line)
        return line

    def release(self) -> None:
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
            with suppress(*compression.DAMAGE), closing(_rows_of(stores, rest, True)) as found:
                yield from (offset for offset, _ in islice(found, 0 if rest.start else 1, None))

        with closing(starts()) as offsets:
            yield from base.split_at_rows(rest, offsets, max_rows, max_bytes)

    def read(self, stores: Stores, split: Split, fields: Fields) -> Generator[Record, None, None]:
        row, header = split.first_row, None
        try:
            if split.start:
                with closing(_rows_of(stores, split._replace(start=0, end=None), False)) as found:
                    _, header = next(found, (0, []))
            with closing(_rows_of(stores, split, bool(split.end))) as found:
                if header is None:
                    _, header = next(found, (0, []))
                for _, cells in found:
                    yield Record(row, _named(header, cells))
                    row += 1
        except compression.DAMAGE as error:
            yield base.broken_off(row, error)


CSV = Delimited("csv")
TSV = Delimited("tsv")


def _rows_of(stores: Stores, part: Split, keep: bool) -> Generator[tuple[int, Cells], None, None]:
    with compression.text_from(stores, part, part.start, keep) as text:
        yield from _rows(text, part)


def _rows(text: BinaryIO, part: Split) -> Generator[tuple[int, Cells], None, None]:
    """Rows that are not blank, with their offsets."""
    csv.field_size_limit(max(csv.field_size_limit(), base.MAX_RECORD_BYTES))
    lines = _Lines(text, part.start)
    parsed = csv.reader(lines, strict=True) if part.format == "csv" else map(_split_tabs, lines)
    try:
        while not lines.ended and (part.end is None or lines.offset < part.end):
            start = lines.begin_row()
            try:
                cells = [cell.encode("latin-1").decode() for cell in next(parsed, [])]
            except UnicodeDecodeError:
                yield start, base.not_utf8()
            except RowError as error:
                lines.give_back()
                yield start, error
            except csv.Error as error:
                lines.give_back()
                message = f"The row is not CSV ({error}). Is a quotation mark left open?"
                yield start, RowError("invalid_record", message)
            else:
                if any(cell.strip() for cell in cells):
                    yield start, cells
    finally:
        lines.release()


def _split_tabs(line: str) -> list[str]:
    """A TSV row is one line, since speech corpora leave quotation marks in sentences unescaped."""
    return [
        quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell
        for cell in line.rstrip("\r\n").split("\t")
    ]


def _named(header: Cells, cells: Cells) -> dict[str, Any] | RowError:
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
