"""CSV and TSV with a header row. Every value is text."""

import csv
import io
import json
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any, BinaryIO

from shardwork.connectors.errors import RowError
from shardwork.connectors.formats import base, compression
from shardwork.connectors.formats.base import Dialect, Fields, InputFormat, Split
from shardwork.connectors.formats.batches import Record, RowBatch, batched
from shardwork.connectors.stores.client import Stores

_BOM = BOM_UTF8.decode("latin-1")
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')

_LEGACY, _WITH_EMPTY_ROWS, _CURRENT = 1, 2, 3
_SEPARATORS = ";\t|,"
_NO_DIALECT = Dialect()

Cells = list[str] | RowError
_Row = tuple[int, int, Cells]
"""The byte offsets of a row's start and end, and its cells."""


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

    def row_has_quotes(self) -> bool:
        return any('"' in line for line in self._row)

    def peek(self) -> str:
        """The next line that is not blank, which stays unread."""
        while line := self._readline():
            if line.removeprefix(_BOM).strip():
                self._pushed_back.append(line)
                self.offset -= len(line)
                break
        return line

    def skip(self, count: int) -> None:
        while count and self._readline():
            count -= 1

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
        return line.removeprefix(_BOM)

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

    def __init__(self, extension: str, version: int, dialect: Dialect = _NO_DIALECT) -> None:
        """The row numbers of a stored plan depend on how it was read, which its name tells.

        Version 1 takes a row of quoted empty cells for a blank line. Version 3 finds the separator,
        and gives one row for a file whose header is not text.
        """
        self.name = extension + ("" if version == _LEGACY else str(version))
        if dialect != _NO_DIALECT:
            self.name += f" {json.dumps(dialect)}"
        self.label = extension.upper() if version == _CURRENT else ""
        self.extensions = frozenset({extension} if version == _CURRENT else ())
        self._extension = extension
        self._version = version
        # A TSV of one column may have any of the others in its header.
        self._finds_separator = version == _CURRENT and extension == "csv"
        self._dialect = dialect
        self._usual_separator = "\t" if extension == "tsv" else ","

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Delimited) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def matches(self, uri: str, named: bool) -> bool:
        return compression.extension(uri) in self.extensions

    def with_dialect(self, dialect: Dialect) -> "Delimited":
        return Delimited(self._extension, self._version, dialect)

    def split(
        self, stores: Stores, rest: Split, max_rows: int, max_bytes: int
    ) -> Generator[Split, None, None]:
        """A split that all versions read alike gets the legacy name, which every release knows."""
        current = Delimited(self._extension, _CURRENT, self._dialect)
        empty_rows: list[int] = []
        is_usual = self._dialect == _NO_DIALECT

        def spans() -> Generator[tuple[int, int], None, None]:
            nonlocal is_usual
            rows = current._rows(stores, rest, keep=True)
            with suppress(*compression.DAMAGE), closing(rows):
                is_usual &= _separator(current, stores, _whole(rest)) == self._usual_separator
                if not rest.start and _Header(rows).is_unreadable:
                    is_usual = False
                    yield 0, 0
                    return
                for start, end, cells in rows:
                    if _is_empty(cells):
                        empty_rows.append(start)
                    yield start, end

        with closing(spans()) as offsets:
            for split in base.split_at_rows(rest, offsets, max_rows, max_bytes):
                # The first row of the next split has been read too.
                has_empty_row = any(start != split.end for start in empty_rows)
                empty_rows[:] = [start for start in empty_rows if start == split.end]
                version = _WITH_EMPTY_ROWS if has_empty_row else _LEGACY
                oldest = Delimited(self._extension, version) if is_usual else current
                yield split._replace(format=oldest.name)

    def read(self, stores: Stores, split: Split, fields: Fields) -> Generator[RowBatch, None, None]:
        with closing(self._records(stores, split)) as records:
            yield from batched(records)

    def _records(self, stores: Stores, split: Split) -> Generator[Record, None, None]:
        row = split.first_row
        header = None
        try:
            if split.start:
                with closing(self._rows(stores, _whole(split), keep=False)) as rows:
                    header = _Header(rows)
            with closing(self._rows(stores, split, keep=bool(split.end))) as rows:
                header = header or _Header(rows)
                if header.is_unreadable and self._version == _CURRENT:
                    yield Record(row, header.fields([]))
                    return
                for start, end, cells in rows:
                    yield Record(row, header.fields(cells), end - start)
                    row += 1
        except compression.DAMAGE as error:
            yield Record(row, base.broken_off(error))

    def _rows(self, stores: Stores, split: Split, keep: bool) -> Generator[_Row, None, None]:
        separator = _separator(self, stores, _whole(split)) if split.start else None
        encoding, max_bytes = self._dialect.encoding, stores.tuning.max_record_bytes
        with compression.open_text(stores, split, split.start, keep, encoding) as text:
            lines = _OffsetLines(text, split.start, max_bytes)
            try:
                separator = separator or self._read_separator(lines)
                yield from self._parse(lines, separator, split, max_bytes)
            finally:
                lines.release()

    def _read_separator(self, lines: _OffsetLines) -> str:
        """Go to the header. One that lacks the usual separator may have exactly one other."""
        lines.skip(self._dialect.skip_rows)
        if self._dialect.delimiter or not self._finds_separator:
            return self._dialect.delimiter or self._usual_separator
        unquoted = _QUOTED.sub("", lines.peek())
        found = [one for one in _SEPARATORS if one in unquoted]
        return found[0] if len(found) == 1 else self._usual_separator

    def _parse(
        self, lines: _OffsetLines, separator: str, split: Split, max_bytes: int
    ) -> Generator[_Row, None, None]:
        """Yield the rows that are not blank.

        A spreadsheet pads with lines of bare separators, but `""` is how a writer spells a value.
        """
        csv.field_size_limit(max(csv.field_size_limit(), max_bytes))
        parsed: Iterator[list[str]] = csv.reader(lines, delimiter=separator, strict=True)
        if self._extension == "tsv" and separator == "\t":
            parsed = map(_split_tabs, lines)
        is_past_header = bool(split.start)
        cells: Cells
        while not lines.ended and (split.end is None or lines.offset < split.end):
            start = lines.begin_row()
            try:
                cells = [cell.encode("latin-1").decode() for cell in next(parsed, [])]
            except UnicodeDecodeError:
                cells = base.not_utf8(", or set input.encoding")
            except RowError as error:
                lines.push_back()
                # Its traceback would keep the line.
                cells = error.with_traceback(None)
            except csv.Error as error:
                lines.push_back()
                message = f"The row is not CSV ({error}). Is a quotation mark left open?"
                cells = RowError("invalid_record", message)
            else:
                if _is_empty(cells) and (
                    self._version == _LEGACY or not (is_past_header and lines.row_has_quotes())
                ):
                    continue
            is_past_header = True
            yield start, lines.offset, cells


CSV = Delimited("csv", _CURRENT)
TSV = Delimited("tsv", _CURRENT)
LEGACY = [Delimited(name, one) for name in ("csv", "tsv") for one in (_LEGACY, _WITH_EMPTY_ROWS)]


def _whole(split: Split) -> Split:
    return Split(split.uri, split.size, split.version, split.format, 1)


@lru_cache(maxsize=8)
def _separator(format: Delimited, stores: Stores, file: Split) -> str:
    if format._dialect.delimiter or not format._finds_separator:
        return format._dialect.delimiter or format._usual_separator
    with compression.open_text(stores, file, 0, False, format._dialect.encoding) as text:
        lines = _OffsetLines(text, 0, stores.tuning.max_record_bytes)
        try:
            return format._read_separator(lines)
        finally:
            lines.release()


def _is_empty(cells: Cells) -> bool:
    return isinstance(cells, list) and not any(map(str.strip, cells))


def _split_tabs(line: str) -> list[str]:
    """Split a TSV row. It is always one line: speech corpora leave quotation marks unescaped."""
    return [
        quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell
        for cell in line.rstrip("\r\n").split("\t")
    ]


class _Header:
    """The names in a file's first row."""

    def __init__(self, rows: Iterator[_Row]) -> None:
        _, _, cells = next(rows, (0, 0, []))
        self._names = [] if isinstance(cells, RowError) else [name.strip() for name in cells]
        named = list(filter(None, self._names))
        if len(named) == 1:
            # A title above a table looks like this, and the table's other columns must not be lost.
            del self._names[self._names.index(named[0]) + 1 :]
        # Each bad row's message has this, so it is short.
        self._shown = f"{self._names[:30]!s:.500}"
        self._error = None
        self.is_unreadable = isinstance(cells, RowError)
        if isinstance(cells, RowError):
            self._error = RowError(cells.cause, f"The header cannot be read. {cells}")
        elif len(set(named)) < len(named):
            ((name, _),) = Counter(named).most_common(1)
            self._error = RowError("invalid_record", f"The header names {name!r:.100} twice.")

    def fields(self, cells: Cells) -> dict[str, Any] | RowError:
        """Pair the cells of a row with the names."""
        names = self._names
        if self._error:
            return self._error
        if isinstance(cells, RowError):
            return cells
        if len(cells) < len(names) or any(cells[len(names) :]):
            return RowError(
                "invalid_record",
                f"The row has {len(cells)} cells, but the header has {len(names)}: {self._shown}. "
                "For a title above the header set input.skip_rows, and for another separator "
                "input.delimiter. Only in a .csv can a quoted cell hold one, or a line break.",
            )
        fields = dict(zip(names, cells, strict=False))
        fields.pop("", None)
        return fields
