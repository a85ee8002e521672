"""JSON Lines. Each line is parsed alone, so nothing is inferred and one bad line fails one row."""

import io
import json
import sys
from codecs import BOM_UTF8
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, suppress
from itertools import repeat
from typing import Any, BinaryIO, Self

import msgspec
import numpy as np
import pyarrow as pa

from shardwork.connectors.errors import RowError
from shardwork.connectors.field_paths import field_value, is_missing
from shardwork.connectors.formats import base, compression
from shardwork.connectors.formats.base import Fields, InputFormat, Split
from shardwork.connectors.formats.batches import Indices, RowBatch, errors_among, failed_row
from shardwork.connectors.stores.client import Stores

# The most that one call reads of a line whose end is being looked for.
_SCAN_BYTES = 1 << 20
# A batch's dicts should stay in the CPU's cache until its columns are made.
_BATCH_BYTES = 512 << 10
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}

_decode = msgspec.json.Decoder(dict).decode


class JsonLines(InputFormat):
    """One JSON object a line. A record's position is its offset, or its number if compressed."""

    name = "jsonl"
    label = "JSONL"
    extensions = frozenset({"jsonl", "ndjson"})

    def matches(self, uri: str, named: bool) -> bool:
        # Most `.json` files are not JSON Lines, so one counts only where the user named it.
        extension = compression.extension(uri)
        return extension in self.extensions or (named and extension == "json")

    def split(
        self, stores: Stores, rest: Split, max_rows: int, max_bytes: int
    ) -> Generator[Split, None, None]:
        sample_bytes = stores.tuning.jsonl_sample_bytes
        if compression.is_compressed(rest.uri) or rest.size <= sample_bytes:
            with closing(_line_spans(stores, rest)) as spans:
                yield from base.split_at_rows(rest, spans, max_rows, max_bytes)
            return
        # A large plain file is split by bytes, unread. A line belongs to the range where it begins.
        sample = stores.read(rest.uri, min(rest.start, rest.size - sample_bytes), sample_bytes)
        line_bytes = sample_bytes / max(sample.count(b"\n"), 1)
        step = min(round(max_rows * line_bytes), max_bytes)
        for start in range(rest.start, rest.size, step):
            count = max(round(min(step, rest.size - start) / line_bytes), 1)
            end = start + step if start + step < rest.size else None
            yield rest._replace(start=start, end=end, rows=count)

    def read(self, stores: Stores, split: Split, fields: Fields) -> Generator[RowBatch, None, None]:
        numbered = compression.is_compressed(split.uri)
        max_bytes = stores.tuning.max_record_bytes
        row = split.first_row
        try:
            with _open(stores, split, keep=bool(split.end)) as text:
                for offset, lines in _runs_of_lines(text, split, max_bytes):
                    if lines is None:
                        batch = failed_row(offset, base.too_large(max_bytes))
                    else:
                        batch = JsonRows.parse(offset, lines)
                    if numbered:
                        batch.positions = np.arange(row, row + len(batch))
                    if len(batch):
                        yield batch
                    row += len(batch)
        except compression.DAMAGE as error:
            yield failed_row(row, base.broken_off(error))

    def positions(self, split: Split) -> range:
        if compression.is_compressed(split.uri):
            return super().positions(split)
        return range(split.start, split.size if split.end is None else split.end)


JSONL = JsonLines()


class JsonRows(RowBatch):
    """Lines of JSON. They are sent to another process as lines, and parsed again there."""

    def __init__(self, positions: Indices, lines: list[bytes], errors: dict[int, RowError]) -> None:
        super().__init__(positions, errors)
        self._lines = lines

    @classmethod
    def parse(cls, offset: int, lines: list[bytes]) -> Self:
        """The records of consecutive lines that start at `offset`. A blank line is none."""
        lengths = np.fromiter(map(len, lines), np.int64, len(lines))
        batch = cls(offset + np.cumsum(lengths + 1) - lengths - 1, lines, {})
        records = batch.records()
        for index in np.flatnonzero(lengths > 2 * base.MAX_NESTING).tolist():
            if _nests_too_deep(lines[index], records[index]):
                batch.errors[index], records[index] = _too_deep(), {}
        blank = [index for index in batch.errors if not _stripped(lines[index])]
        if blank:
            others = np.delete(np.arange(len(lines)), blank)
            batch = batch.take(others)
            batch._records = [records[index] for index in others.tolist()]
        return batch

    def column(self, name: str) -> pa.Array | None:
        """The field, if all its values are text, integers, floats or booleans."""
        is_path = "." in name
        values = self.values(name) if is_path else list(map(dict.get, self.records(), repeat(name)))
        # Arrow itself refuses any other JSON value as text, but would take true or 1.5 as a number.
        kinds = {str} if type(values[0]) is str else set(map(type, values)) - {type(None)}
        if not kinds:
            return pa.nulls(len(values))
        if len(kinds) > 1 or not (arrow_type := _ARROW_TYPES.get(kinds.pop())):
            return None
        try:
            return pa.array(values, arrow_type)
        except (OverflowError, UnicodeEncodeError, TypeError):
            return None

    def take(self, indices: Indices) -> Self:
        lines = [self._lines[index] for index in indices.tolist()]
        return type(self)(self.positions[indices], lines, errors_among(self.errors, indices))

    def spelling(self, index: int, name: str) -> str | None:
        value = field_value(self.records()[index], name)
        if type(value) is not float or is_missing(value):
            return None
        return str(field_value(json.loads(_stripped(self._lines[index]), parse_float=str), name))

    def _convert(self) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = []
        remaining = iter(self._lines)
        while len(records) < len(self._lines):
            try:
                # An error leaves the records before it in the list.
                records += map(_decode, remaining)
            except (ValueError, RecursionError):
                fields = parse_line(_stripped(self._lines[len(records)]))
                if isinstance(fields, RowError):
                    self.errors[len(records)], fields = fields, {}
                records.append(fields)
        return records


def _stripped(line: bytes) -> bytes:
    # Files joined with `cat` have a byte order mark in the middle too.
    return line.removeprefix(BOM_UTF8).strip()


def _open(stores: Stores, split: Split, keep: bool) -> AbstractContextManager[BinaryIO]:
    """Open the text one byte before a split, which shows whether a line begins at its start."""
    return compression.open_text(stores, split, max(split.start - 1, 0), keep)


def _line_spans(stores: Stores, rest: Split) -> Generator[tuple[int, int], None, None]:
    with suppress(*compression.DAMAGE), _open(stores, rest, keep=True) as text:
        for offset, lines in _runs_of_lines(text, rest, stores.tuning.max_record_bytes):
            if lines is None:
                # A line that is too long is not held.
                yield offset, offset
            for line in lines or ():
                end = offset + len(line) + 1
                if _stripped(line):
                    yield offset, end
                offset = end


def _runs_of_lines(
    text: BinaryIO, split: Split, max_bytes: int
) -> Iterator[tuple[int, list[bytes] | None]]:
    """Yield consecutive lines, with the offset of the first. A line over `max_bytes` is None."""
    assert isinstance(text, io.BufferedReader)
    end = sys.maxsize if split.end is None else split.end
    offset = _skip_line(text, split.start - 1, end) if split.start else 0
    unfinished = b""
    while offset < end:
        first = unfinished + text.readline(max_bytes + 1 - len(unfinished))
        unfinished = b""
        if not first:
            return
        if len(first) > max_bytes and not first.endswith(b"\n"):
            yield offset, None
            offset = _skip_line(text, offset + len(first), end)
            continue
        lines = [first.removesuffix(b"\n")]
        try:
            more = text.read1(max(min(end - offset - len(first), max_bytes, _BATCH_BYTES), 0))
        except compression.DAMAGE:
            yield offset, lines
            raise
        lines += more.split(b"\n")
        unfinished = lines.pop()
        yield offset, lines
        offset += len(first) + len(more) - len(unfinished)


def _skip_line(text: BinaryIO, offset: int, end: float) -> int:
    """Read past the next line break, or until `end`, and return the new offset."""
    while offset < end:
        chunk = text.readline(_SCAN_BYTES)
        offset += len(chunk)
        if not chunk or chunk.endswith(b"\n"):
            break
    return offset


def parse_line(line: bytes) -> dict[str, Any] | RowError:
    """The JSON object on a line, or the error that fails its row."""
    fields: dict[str, Any] | RowError
    try:
        fields = _decode(line)
    except (ValueError, RecursionError):
        fields = _parse_leniently(line)
    if len(line) > 2 * base.MAX_NESTING and type(fields) is dict and _nests_too_deep(line, fields):
        return _too_deep()
    return fields


def parse_json(data: bytes) -> Any:
    """Any JSON document. Raises ValueError, or RowError if it nests too deep."""
    try:
        value = json.loads(data)
    except RecursionError:
        raise _too_deep() from None
    if _nests_too_deep(data, {"": value}):
        raise _too_deep()
    return value


def _parse_leniently(line: bytes) -> dict[str, Any] | RowError:
    """Parse with `json`, which is slower but accepts the NaN and lone surrogates that it writes."""
    try:
        fields = json.loads(line.decode())
    except UnicodeDecodeError:
        return base.not_utf8()
    except RecursionError:
        return _too_deep()
    except ValueError as error:
        return RowError("invalid_record", f"The line is not JSON: {error}")
    if not isinstance(fields, dict):
        return RowError("invalid_record", "The line is JSON, but not an object such as {...}.")
    return fields


def _nests_too_deep(line: bytes, fields: dict[str, Any]) -> bool:
    if line.count(b"{") + line.count(b"[") <= base.MAX_NESTING:
        return False
    level: list[Any] = [fields]
    for _ in range(base.MAX_NESTING):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    return bool(level)


def _too_deep() -> RowError:
    return RowError("too_large", f"The record nests deeper than {base.MAX_NESTING} levels.")
