"""Reads the rows of an order, and finds in each its id, its kept values and its request."""

import math
from dataclasses import dataclass
from typing import Any

from shardwork.connectors import records, uris
from shardwork.connectors.errors import FatalError, RowError, SetupError, StoreError
from shardwork.connectors.records import Fields, Piece, Record
from shardwork.connectors.stores import Entry, Stores
from shardwork.connectors.text import storable
from shardwork.connectors.threads import overlapped
from shardwork.connectors.witnesses import Witnesses
from shardwork.inference.columns import as_text
from shardwork.inference.languages import iso_code
from shardwork.inference.tasks import Request
from shardwork.jobs import sources
from shardwork.jobs.spec import Input, Job
from shardwork.jobs.work import Order, Work


class FileChanged(Exception):
    """A record file is not the version that was planned. The argument is its URI."""


@dataclass(slots=True)
class Row:
    source: str
    id: str
    kept: list[Any]
    request: Request | RowError
    media: str | bytes | None = None
    """A URI, or the bytes themselves."""


def rows_to_run(work: Work, order: Order) -> list[Row]:
    settled: set[str] = set()
    if order.has_part:
        landed = work.output.read_part(order.unit, ["source"])["source"].to_pylist()
        settled = set(landed) - order.redo
    # A piece whose stand-in row stays is not read, or its records would be there twice.
    pieces = [piece for piece in order.pieces if sources.of_piece(piece) not in settled]
    if work.job.reads_records:
        found = overlapped(lambda piece: _record_rows(work, order, piece), pieces)
        rows = [row for group in found for row in group if row.source not in settled]
    else:
        rows = [_whole(work.job.input, piece, Request({})) for piece in pieces]
    if order.redo and not order.closes:
        rows = [row for row in rows if row.source in order.redo]
    return rows


def media_uris(work: Work, piece: Piece) -> list[str]:
    """A few of the objects that a piece's rows point at."""
    if piece.format == "media":
        return [piece.uri]
    try:
        found = records.read(work.output.stores.hasty(3), piece, wanted_fields(work.job), 2)
    except StoreError:
        return []
    rows = [_row(work.job, piece, record, {}) for record in found]
    return [row.media for row in rows if isinstance(row.media, str)]


def wanted_fields(job: Job) -> Fields:
    given = job.input
    names = [given.media, given.id, given.offset, given.duration, given.language, *given.keep]
    return Fields(None if job.task == "predict" else frozenset(filter(None, names)), given.id)


def _record_rows(work: Work, order: Order, piece: Piece) -> list[Row]:
    def read(stores: Stores) -> tuple[list[Record], Entry | None]:
        return records.read(stores, piece, wanted_fields(work.job)), stores.stat(piece.uri)

    def others() -> list[str]:
        return [other.uri for other in (*order.pieces, *work.witnesses)]

    try:
        found, now = Witnesses(work.output.stores, others).attend(piece.uri, read)
    except StoreError as error:
        if order.redo and sources.of_piece(piece) not in order.redo:
            raise FatalError(f"The failed rows cannot be read again. {error}") from error
        return [_whole(work.job.input, piece, error)]
    if now is None or now.version != piece.version:
        raise FileChanged(piece.uri)
    folders = uris.partitions(piece.uri)
    return [_row(work.job, piece, record, folders) for record in found]


def _whole(given: Input, piece: Piece, request: Request | RowError) -> Row:
    source, folders = sources.of_piece(piece), uris.partitions(piece.uri)
    kept = [folders.get(name) for name in given.keep]
    media = piece.uri if isinstance(request, Request) else None
    return Row(source, _default_id(given, source), kept, request, media)


def _row(job: Job, piece: Piece, record: Record, folders: dict[str, str]) -> Row:
    given, source = job.input, sources.of_record(piece, record.position)
    fields = record.fields if isinstance(record.fields, dict) else {}
    label = record.spelling or (_label(fields.get(given.id)) if given.id else None)
    kept = [fields.get(name, folders.get(name)) for name in given.keep]
    row = Row(source, label or _default_id(given, source), kept, Request(fields, given.media))
    if isinstance(record.fields, RowError):
        row.request = record.fields
    elif given.media:
        try:
            row.request = _request(given, fields)
            row.media = _media(given.media, fields, piece.uri)
        except RowError as error:
            row.request = error
    return row


def _default_id(given: Input, source: str) -> str:
    return uris.below(storable(given.root or ""), source)


def _label(value: Any) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # Dates, decimals and UUIDs from Parquet read better without JSON's quotation marks.
    is_json = value is None or isinstance(value, str | int | float | list | dict)
    return as_text(value if is_json else str(value))


def _media(name: str, fields: dict[str, Any], manifest: str) -> str | bytes:
    value = fields.get(name)
    # Hugging Face datasets store media as {bytes, path}, with either one set.
    if isinstance(value, dict):
        value = value["bytes"] if isinstance(value.get("bytes"), bytes) else value.get("path")
    if isinstance(value, bytes):
        return value
    if isinstance(value, str) and value.strip():
        try:
            return uris.resolve(value.strip(), manifest)
        except SetupError as error:
            raise RowError("invalid_record", str(error)) from error
    problem = "holds no path, URI or bytes" if name in fields else f"is not among {list(fields)}"
    raise RowError("invalid_record", f"The field {name!r} (input.media) {problem}.")


def _request(given: Input, fields: dict[str, Any]) -> Request:
    tag = fields.get(given.language) if given.language else None
    try:
        language = None if tag in (None, "") else iso_code(str(tag))
    except ValueError as error:
        raise RowError("invalid_record", f"The field {given.language!r}: {error}.") from error
    offset, duration = _seconds(fields, given.offset), _seconds(fields, given.duration)
    return Request(fields, given.media, offset or 0.0, duration, language)


def _seconds(fields: dict[str, Any], name: str | None) -> float | None:
    value = fields.get(name) if name else None
    if value is None or value == "":
        return None
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        message = f"The field {name!r} must be seconds, such as 1.5, and is {str(value)[:40]!r}."
        raise RowError("invalid_record", message)
    return seconds
