"""JSON Lines. Each line is parsed alone, so nothing is inferred and one bad line costs one row."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from shardwork.connectors.errors import RowError
from shardwork.connectors.records import compression, piece
from shardwork.connectors.records.piece import Fields, Piece, Record

_SAMPLE_BYTES = 1 << 20


def cut(file: BinaryIO, whole: Piece, rows: int, span: int) -> Iterator[Piece]:
    if compression.is_compressed(whole.uri) or whole.size <= _SAMPLE_BYTES:
        yield from piece.cut_at_rows(whole, _starts(file, whole), rows, span)
        return
    # A large plain file is cut blind. A line belongs to the range in which it begins.
    line_bytes = _SAMPLE_BYTES / max(file.read(_SAMPLE_BYTES).count(b"\n"), 1)
    step = min(round(rows * line_bytes), span)
    for start in range(0, whole.size, step):
        end = min(start + step, whole.size)
        yield whole._replace(start=start, end=end, rows=max(round((end - start) / line_bytes), 1))


def read(file: BinaryIO, part: Piece, wanted: Fields) -> Iterator[Record]:
    numbered = compression.is_compressed(part.uri)
    row, label = part.first_row, wanted.label or ""
    try:
        for offset, line in _lines(file, part):
            fields, spelling = parse_line(line), None
            if line and isinstance(fields, dict) and isinstance(fields.get(label), float):
                spelling = str(json.loads(line, parse_float=str)[label])
            yield Record(row if numbered else offset, fields, spelling)
            row += 1
    except compression.DAMAGE as error:
        yield piece.broken_off(row, error)


def _starts(file: BinaryIO, whole: Piece) -> Iterator[int]:
    with suppress(*compression.DAMAGE):
        for offset, _ in _lines(file, whole):
            yield offset


def _lines(file: BinaryIO, part: Piece) -> Iterator[tuple[int, bytes | None]]:
    """Lines that are not blank, with their offsets. A line past the limit is None."""
    text = compression.decompressed(file, part.uri)
    end = float("inf") if part.end is None else part.end
    offset = _skip_line(text, text.seek(part.start - 1), end) if part.start else 0
    while offset < end and (line := text.readline(piece.MAX_RECORD_BYTES + 1)):
        start, offset = offset, offset + len(line)
        if len(line) > piece.MAX_RECORD_BYTES and not line.endswith(b"\n"):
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
        return piece.too_large()
    try:
        fields = json.loads(line.decode())
    except UnicodeDecodeError:
        return piece.not_utf8()
    except RecursionError:
        return _too_deep()
    except ValueError as error:
        return RowError("invalid_record", f"The line is not JSON: {error}")
    if not isinstance(fields, dict):
        return RowError("invalid_record", "The line is JSON, but not an object such as {...}.")
    if len(line) > 2 * piece.MAX_NESTING and _nests_too_deep(line, fields):
        return _too_deep()
    return fields


def _nests_too_deep(line: bytes, fields: dict[str, Any]) -> bool:
    if line.count(b"{") + line.count(b"[") <= piece.MAX_NESTING:
        return False
    level: list[Any] = [fields]
    for _ in range(piece.MAX_NESTING):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    return bool(level)


def _too_deep() -> RowError:
    return RowError("too_large", f"The record nests deeper than {piece.MAX_NESTING} levels.")
