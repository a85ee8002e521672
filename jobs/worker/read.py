"""Reads the rows of an order, and finds in each its id, its kept values and its request."""

import json
import math
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, RowError, SetupError, StoreError
from shardwork.connectors.formats.base import Fields, Record, Split
from shardwork.connectors.formats.registry import format_of, read_records
from shardwork.connectors.parts import MEDIA
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.connectors.text import storable
from shardwork.connectors.threads import thread_map
from shardwork.inference.columns import as_text
from shardwork.inference.languages import iso_code
from shardwork.inference.tasks.base import RowInput
from shardwork.jobs.config.job import Input, Job
from shardwork.jobs.messages import RunContext, WorkItem
from shardwork.jobs.output import row_keys
from shardwork.jobs.output.schema import kept_column


class FileChanged(Exception):
    """A record file is not the version that was planned. The argument is its URI."""


@dataclass(slots=True)
class Row:
    source: str
    id: str
    kept: tuple[Any, ...]
    request: RowInput | RowError
    media: str | bytes | None = None
    """A URI, or the bytes themselves."""


def rows_to_run(context: RunContext, work: WorkItem) -> list[Row]:
    settled: set[str] = set()
    if work.has_part:
        landed = context.output.read_part(work.unit, ["source"])["source"].to_pylist()
        settled = set(landed) - work.redo
    # A piece whose stand-in row stays is not read, or its records would be there twice.
    splits = [split for split in work.splits if row_keys.of_split(split) not in settled]
    if context.job.reads_records:
        found = thread_map(lambda split: _record_rows(context, work, split), splits)
        rows = [row for group in found for row in group if row.source not in settled]
    else:
        rows = [_whole(context.job.input, split, RowInput({})) for split in splits]
    if work.redo and not work.is_complete:
        rows = [row for row in rows if row.source in work.redo]
    return rows


def split_rows(stores: Stores, job: Job, split: Split, most: int | None = None) -> list[Row]:
    format = format_of(split)
    if format.is_one_row:
        return [_whole(job.input, split, RowInput({}))]
    found = read_records(stores, split, wanted_fields(job), most)
    if format.has_own_keys:
        return [_prepared(job.input, split, record) for record in found]
    return _rows(job, split, found)


def media_uris(stores: Stores, job: Job, split: Split, most: int = 2) -> list[str]:
    """A few of the objects that a piece's rows point at."""
    if format_of(split).has_own_keys:
        return [split.uri]
    try:
        found = split_rows(stores.with_attempts(3), job, split, most)
    except StoreError:
        return []
    return [row.media for row in found if isinstance(row.media, str)]


def wanted_fields(job: Job) -> Fields:
    given = job.input
    names = [given.media, given.id, given.offset, given.duration, given.language, *given.keep]
    whole = job.task == "predict" or given.prepared
    return Fields(None if whole else frozenset(filter(None, names)), given.id)


def _record_rows(context: RunContext, work: WorkItem, split: Split) -> list[Row]:
    def read(stores: Stores) -> tuple[list[Row], Entry | None]:
        return split_rows(stores, context.job, split), stores.stat(split.uri)

    def others() -> list[str]:
        return [other.uri for other in (*work.splits, *context.witnesses)]

    try:
        found, now = OutageProbe(context.output.stores, others).read(split.uri, read)
    except StoreError as error:
        if work.redo and row_keys.of_split(split) not in work.redo:
            raise FatalError(f"The failed rows cannot be read again. {error}") from error
        return [_whole(context.job.input, split, error)]
    if now is None or now.version != split.version:
        raise FileChanged(split.uri)
    return found


def _whole(given: Input, split: Split, request: RowInput | RowError) -> Row:
    source, folders = row_keys.of_split(split), uris.partitions(split.uri) if given.keep else {}
    kept = tuple(map(folders.get, given.keep))
    media = split.uri if isinstance(request, RowInput) else None
    return Row(source, _default_id(given, source), kept, request, media)


def _rows(job: Job, split: Split, found: list[Record]) -> list[Row]:
    """A column at a time, which takes a third of the time of a row at a time."""
    given, folders = job.input, uris.partitions(split.uri)
    every = [fields if type(fields) is dict else {} for _, fields, _ in found]
    named = row_keys.of_records(split, [position for position, _, _ in found])
    labels = [fields.get(given.id) for fields in every] if given.id else [None] * len(found)
    ids = [
        label
        if type(label) is str and label and label.isascii()
        else record.spelling or _label(label) or _default_id(given, source)
        for label, record, source in zip(labels, found, named, strict=True)
    ]
    kept = [[fields.get(name, folders.get(name)) for fields in every] for name in given.keep]
    requests = [
        RowInput(fields, given.media) if isinstance(fields, dict) else fields
        for _, fields, _ in found
    ]
    rows = list(map(Row, named, ids, zip(*kept, strict=True) if kept else repeat(()), requests))
    for row in rows if given.media else ():
        if isinstance(row.request, RowInput) and given.media:
            try:
                row.media = _media(given.media, row.request.record, split.uri)
                row.request = _request(given, row.request.record)
            except RowError as error:
                row.request, row.media = error, None
    return rows


def _prepared(given: Input, split: Split, record: Record) -> Row:
    """A row as `prepare` first found it, or the failure that it met."""
    if isinstance(stored := record.fields, RowError):
        (source,) = row_keys.of_records(split, [record.position])
        return Row(source, _default_id(given, source), (None,) * len(given.keep), stored)
    fields = json.loads(stored.get("record") or "{}")
    folders = uris.partitions(stored["source"])
    kept = tuple(stored.get(kept_column(n), fields.get(n, folders.get(n))) for n in given.keep)
    if stored["error"]:
        failure = RowError(stored["error"], stored["error_message"])
        return Row(stored["source"], stored["id"], kept, failure)
    request = RowInput(fields, given.media, language=stored.get("language"))
    return Row(stored["source"], stored["id"], kept, request, stored[MEDIA])


def _default_id(given: Input, source: str) -> str:
    return uris.below(storable(given.root or ""), source)


def _label(value: Any) -> str | None:
    if value is None or type(value) is int:
        return value if value is None else str(value)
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


def _request(given: Input, fields: dict[str, Any]) -> RowInput:
    tag = fields.get(given.language) if given.language else None
    try:
        language = None if tag in (None, "") else iso_code(str(tag))
    except ValueError as error:
        raise RowError("invalid_record", f"The field {given.language!r}: {error}.") from error
    offset, duration = _seconds(fields, given.offset), _seconds(fields, given.duration)
    return RowInput(fields, given.media, offset or 0.0, duration, language)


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
