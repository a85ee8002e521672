"""JSON Lines. Each line is parsed alone, so nothing is inferred and one bad line fails one row."""

import json
from codecs import BOM_UTF8
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, suppress
from itertools import accumulate
from typing import Any, BinaryIO

import msgspec

from shardwork.connectors.errors import RowError
from shardwork.connectors.formats import base, compression
from shardwork.connectors.formats.base import Fields, InputFormat, Record, Split, ValidLines
from shardwork.connectors.stores.client import Stores

# The most that one call reads of a line whose end is being looked for.
_SCAN_BYTES = 1 << 20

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
            with closing(_line_offsets(stores, rest)) as starts:
                yield from base.split_at_rows(rest, starts, max_rows, max_bytes)
            return
        # A large plain file is split by bytes, unread. A line belongs to the range where it begins.
        sample = stores.read(rest.uri, min(rest.start, rest.size - sample_bytes), sample_bytes)
        line_bytes = sample_bytes / max(sample.count(b"\n"), 1)
        step = min(round(max_rows * line_bytes), max_bytes)
        for start in range(rest.start, rest.size, step):
            count = max(round(min(step, rest.size - start) / line_bytes), 1)
            end = start + step if start + step < rest.size else None
            yield rest._replace(start=start, end=end, rows=count)

    def read(self, stores: Stores, split: Split, fields: Fields) -> Generator[Record, None, None]:
        numbered = compression.is_compressed(split.uri)
        max_bytes = stores.tuning.max_record_bytes
        label = fields.label or ""
        row = split.first_row
        try:
            with _open(stores, split, keep=bool(split.end)) as text:
                for offset, line in _lines(text, split, max_bytes):
                    record = base.too_large(max_bytes) if line is None else parse_line(line)
                    spelling = None
                    if type(record) is dict and type(record.get(label)) is float and line:
                        spelling = str(json.loads(line, parse_float=str)[label])
                    yield Record(row if numbered else offset, record, spelling)
                    row += 1
        except compression.DAMAGE as error:
            yield base.broken_off(row, error)

    def read_valid(self, stores: Stores, split: Split) -> ValidLines | None:
        """Parse a whole split at once. None if any line needs the slow path of `read`."""
        # In a compressed file, the slow path would have to start again from its first byte.
        if compression.is_compressed(split.uri):
            return None
        end = split.size if split.end is None else split.end
        if end - split.start > stores.tuning.max_record_bytes // 2:
            return None
        try:
            with _open(stores, split, keep=False) as text:
                start = _skip_line(text, split.start - 1, end) if split.start else 0
                data = text.read(max(end - start, 0))
                # The last line may cross the split's end.
                tail = b"" if data.endswith(b"\n") else text.readline(_SCAN_BYTES)
            if not data or len(tail) >= _SCAN_BYTES:
                return None
            lines = (data + tail).removesuffix(b"\n").split(b"\n")
            records = list(map(_decode, lines))
        except (ValueError, RecursionError):
            return None
        lengths = list(map(len, lines))
        may_nest_too_deep = max(lengths) > 2 * base.MAX_NESTING
        if may_nest_too_deep and any(map(_nests_too_deep, lines, records)):
            return None
        offsets = accumulate([length + 1 for length in lengths[:-1]], initial=start)
        return ValidLines(list(offsets), lines, records)

    def positions(self, split: Split) -> range:
        if compression.is_compressed(split.uri):
            return super().positions(split)
        return range(split.start, split.size if split.end is None else split.end)


JSONL = JsonLines()


def _open(stores: Stores, split: Split, keep: bool) -> AbstractContextManager[BinaryIO]:
    """Open the text one byte before a split, which shows whether a line begins at its start."""
    return compression.open_text(stores, split, max(split.start - 1, 0), keep)


def _line_offsets(stores: Stores, rest: Split) -> Generator[int, None, None]:
    with suppress(*compression.DAMAGE), _open(stores, rest, keep=True) as text:
        for offset, _ in _lines(text, rest, stores.tuning.max_record_bytes):
            yield offset


def _lines(text: BinaryIO, split: Split, max_bytes: int) -> Iterator[tuple[int, bytes | None]]:
    """Yield the lines that are not blank, with their offsets. One over `max_bytes` is None."""
    end = float("inf") if split.end is None else split.end
    offset = _skip_line(text, split.start - 1, end) if split.start else 0
    readline = text.readline
    while offset < end:
        line = readline(max_bytes + 1)
        if not line:
            return
        start = offset
        offset += len(line)
        if offset - start > max_bytes and not line.endswith(b"\n"):
            yield start, None
            offset = _skip_line(text, offset, end)
            continue
        # Files joined with `cat` have a byte order mark in the middle too.
        line = line.removeprefix(BOM_UTF8).strip()
        if line:
            yield start, line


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
