"""JSON Lines. Each line is parsed alone, so nothing is inferred and one bad line costs one row."""

import json
from codecs import BOM_UTF8
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import accumulate
from typing import Any, BinaryIO

import msgspec

from shardwork.connectors.errors import RowError
from shardwork.connectors.formats import base, compression
from shardwork.connectors.formats.base import Fields, InputFormat, Record, Split, ValidLines
from shardwork.connectors.stores.client import Stores

_SAMPLE_BYTES = 1 << 20

_decode = msgspec.json.Decoder(dict).decode


class JsonLines(InputFormat):
    """One JSON object a line. A record's position is its byte offset, or its number if compressed."""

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
        if compression.is_compressed(rest.uri) or rest.size <= _SAMPLE_BYTES:
            with closing(_starts(stores, rest)) as starts:
                yield from base.split_at_rows(rest, starts, max_rows, max_bytes)
            return
        # A large plain file is cut blind. A line belongs to the range in which it begins.
        sample = stores.read(rest.uri, min(rest.start, rest.size - _SAMPLE_BYTES), _SAMPLE_BYTES)
        line_bytes = _SAMPLE_BYTES / max(sample.count(b"\n"), 1)
        step = min(round(max_rows * line_bytes), max_bytes)
        for start in range(rest.start, rest.size, step):
            count = max(round(min(step, rest.size - start) / line_bytes), 1)
            end = start + step if start + step < rest.size else None
            yield rest._replace(start=start, end=end, rows=count)

    def read(self, stores: Stores, split: Split, fields: Fields) -> Generator[Record, None, None]:
        numbered = compression.is_compressed(split.uri)
        row, label = split.first_row, fields.label or ""
        try:
            with compression.text_from(
                stores, split, max(split.start - 1, 0), bool(split.end)
            ) as text:
                for offset, line in _lines(text, split):
                    record, spelling = parse_line(line), None
                    if type(record) is dict and type(record.get(label)) is float and line:
                        spelling = str(json.loads(line, parse_float=str)[label])
                    yield Record(row if numbered else offset, record, spelling)
                    row += 1
        except compression.DAMAGE as error:
            yield base.broken_off(row, error)

    def read_valid(self, stores: Stores, split: Split) -> ValidLines | None:
        """All at once: the positions, lines and records. None if any line needs a closer look."""
        # In a compressed file, the closer look would have to start again from its first byte.
        if compression.is_compressed(split.uri):
            return None
        end = split.size if split.end is None else split.end
        if end - split.start > base.MAX_RECORD_BYTES // 2:
            return None
        try:
            with compression.text_from(stores, split, max(split.start - 1, 0), False) as text:
                start = _skip_line(text, split.start - 1, end) if split.start else 0
                data = text.read(max(end - start, 0))
                rest = b"" if data.endswith(b"\n") else text.readline(_SAMPLE_BYTES)
            lines = (data + rest).removesuffix(b"\n").split(b"\n")
            records = list(map(_decode, lines)) if data and len(rest) < _SAMPLE_BYTES else []
        except (ValueError, RecursionError):
            return None
        lengths = list(map(len, lines))
        is_long = max(lengths) > 2 * base.MAX_NESTING
        if not records or (is_long and any(map(_nests_too_deep, lines, records))):
            return None
        offsets = accumulate(map((1).__add__, lengths[:-1]), initial=start)
        return ValidLines(list(offsets), lines, records)

    def positions(self, split: Split) -> range:
        if compression.is_compressed(split.uri):
            return super().positions(split)
        return range(split.start, split.size if split.end is None else split.end)


JSONL = JsonLines()


def _starts(stores: Stores, rest: Split) -> Generator[int, None, None]:
    with (
        suppress(*compression.DAMAGE),
        compression.text_from(stores, rest, max(rest.start - 1, 0), keep=True) as text,
    ):
        for offset, _ in _lines(text, rest):
            yield offset


def _lines(text: BinaryIO, part: Split) -> Iterator[tuple[int, bytes | None]]:
    """Lines that are not blank, with their offsets. A line past the limit is None."""
    end = float("inf") if part.end is None else part.end
    offset = _skip_line(text, part.start - 1, end) if part.start else 0
    readline, most = text.readline, base.MAX_RECORD_BYTES
    while offset < end and (line := readline(most + 1)):
        start, offset = offset, offset + len(line)
        if offset - start > most and not line.endswith(b"\n"):
            yield start, None
            offset = _skip_line(text, offset, end)
        # Files joined with `cat` have a byte order mark in the middle too.
        elif line := line.removeprefix(BOM_UTF8).strip():
            yield start, line


def _skip_line(text: BinaryIO, offset: int, end: float) -> int:
    while offset < end and (chunk := text.readline(_SAMPLE_BYTES)):
        offset += len(chunk)
        if chunk.endswith(b"\n"):
            break
    return offset


def parse_line(line: bytes | None) -> dict[str, Any] | RowError:
    if line is None:
        return base.too_large()
    fields: dict[str, Any] | RowError
    try:
        fields = _decode(line)
    except (ValueError, RecursionError):
        fields = _parse_leniently(line)
    if len(line) > 2 * base.MAX_NESTING and type(fields) is dict and _nests_too_deep(line, fields):
        return _too_deep()
    return fields


def _parse_leniently(line: bytes) -> dict[str, Any] | RowError:
    """Python's own parser is slower, but takes the NaN and half characters that Python writes."""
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
