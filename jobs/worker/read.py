"""Reads a unit's rows, and finds in each its id, its kept values and its task's input."""

import json
import math
from dataclasses import dataclass
from functools import partial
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
from shardwork.inference.rows import RowInput
from shardwork.jobs.config.job import Input, Job, task_of
from shardwork.jobs.messages import RunContext, WorkItem
from shardwork.jobs.output import source_column
from shardwork.jobs.output.schema import kept_column


class FileChanged(Exception):
    """A record file is not the version that was planned. The argument is its URI."""


@dataclass(slots=True)
class Row:
    """One row of the corpus, read but not yet preprocessed."""

    source: str
    id: str
    kept: tuple[Any, ...]
    input: RowInput | RowError
    media: str | bytes | None = None
    """A URI, or the bytes themselves."""


def rows_to_run(context: RunContext, work: WorkItem) -> list[Row]:
    """A work item's rows, without those that its part already holds for good."""
    written: set[str] = set()
    if work.has_part:
        part = context.output.read_part(work.unit, ["source"])
        written = set(part["source"].to_pylist()) - work.redo
    # A split whose placeholder row stays is not read, or its records would be there twice.
    splits = [split for split in work.splits if source_column.of_split(split) not in written]
    if context.job.reads_records:
        by_split = thread_map(partial(_read_record_file, context, work), splits)
        rows = [row for some in by_split for row in some if row.source not in written]
    else:
        rows = [_file_row(context.job.input, split, RowInput({})) for split in splits]
    if work.redo and not work.is_complete:
        rows = [row for row in rows if row.source in work.redo]
    return rows


def split_rows(stores: Stores, job: Job, split: Split, limit: int | None = None) -> list[Row]:
    """The rows of one split, or its first ones."""
    format = format_of(split)
    if format.is_one_row:
        return [_file_row(job.input, split, RowInput({}))]
    records = read_records(stores, split, _wanted_fields(job), limit)
    if format.has_own_keys:
        return [_prepared_row(job.input, split, record) for record in records]
    return _record_rows(job.input, split, records)


def media_uris(stores: Stores, job: Job, split: Split, limit: int = 2) -> list[str]:
    """A few of the objects that a split's rows point at."""
    if format_of(split).has_own_keys:
        return [split.uri]
    try:
        rows = split_rows(stores.with_attempts(3), job, split, limit)
    except StoreError:
        return []
    return [row.media for row in rows if isinstance(row.media, str)]


def _wanted_fields(job: Job) -> Fields:
    given = job.input
    if task_of(job).media.is_record or given.prepared:
        return Fields(None, given.id)
    names = [given.media, given.id, given.offset, given.duration, given.language, *given.keep]
    return Fields(frozenset(filter(None, names)), given.id)


def _read_record_file(context: RunContext, work: WorkItem, split: Split) -> list[Row]:
    """A split's rows or, if its file alone cannot be read, one failed row in their place."""

    def read(stores: Stores) -> tuple[list[Row], Entry | None]:
        return split_rows(stores, context.job, split), stores.stat(split.uri)

    def other_files() -> list[str]:
        return [other.uri for other in (*work.splits, *context.probe_splits)]

    try:
        rows, current = OutageProbe(context.output.stores, other_files).read(split.uri, read)
    except StoreError as error:
        if work.redo and source_column.of_split(split) not in work.redo:
            raise FatalError(f"The failed rows cannot be read again. {error}") from error
        return [_file_row(context.job.input, split, error)]
    if current is None or current.version != split.version:
        raise FileChanged(split.uri)
    return rows


def _file_row(given: Input, split: Split, input: RowInput | RowError) -> Row:
    """The one row of a media file, or the placeholder for a split that cannot be read."""
    source = source_column.of_split(split)
    partitions = uris.partitions(split.uri) if given.keep else {}
    kept = tuple(map(partitions.get, given.keep))
    media = split.uri if isinstance(input, RowInput) else None
    return Row(source, _default_id(given, source), kept, input, media)


def _record_rows(given: Input, split: Split, records: list[Record]) -> list[Row]:
    """Rows from records. They are built a column at a time, which takes a third of the time."""
    all_fields = [fields if type(fields) is dict else {} for _, fields, _ in records]
    sources = source_column.of_records(split, [position for position, _, _ in records])
    labels = [fields.get(given.id) for fields in all_fields] if given.id else [None] * len(records)
    ids = [
        label
        if type(label) is str and label and label.isascii()
        else record.spelling or _label_text(label) or _default_id(given, source)
        for label, record, source in zip(labels, records, sources, strict=True)
    ]
    partitions = uris.partitions(split.uri)
    kept_columns = [
        [fields.get(name, partitions.get(name)) for fields in all_fields] for name in given.keep
    ]
    kept = zip(*kept_columns, strict=True) if kept_columns else repeat(())
    inputs = [
        RowInput(fields, given.media) if isinstance(fields, dict) else fields
        for _, fields, _ in records
    ]
    rows = list(map(Row, sources, ids, kept, inputs))
    if given.media:
        for row in rows:
            _add_media(row, given, given.media, split.uri)
    return rows


def _add_media(row: Row, given: Input, media_field: str, manifest: str) -> None:
    """Give a manifest's row its media, slice and language, or the error in them."""
    if not isinstance(row.input, RowInput):
        return
    fields = row.input.record
    try:
        media = _media(media_field, fields, manifest)
        language = _language(fields, given.language)
        offset = _seconds(fields, given.offset) or 0.0
        duration = _seconds(fields, given.duration)
    except RowError as error:
        row.input = error
        return
    row.media = media
    row.input = RowInput(fields, media_field, offset, duration, language)


def _prepared_row(given: Input, split: Split, record: Record) -> Row:
    """A row as `prepare` first found it, or the failure that it met."""
    stored = record.fields
    if isinstance(stored, RowError):
        (source,) = source_column.of_records(split, [record.position])
        return Row(source, _default_id(given, source), (None,) * len(given.keep), stored)
    fields = json.loads(stored.get("record") or "{}")
    partitions = uris.partitions(stored["source"])
    kept = tuple(
        stored.get(kept_column(name), fields.get(name, partitions.get(name))) for name in given.keep
    )
    if stored["error"]:
        failure = RowError(stored["error"], stored["error_message"])
        return Row(stored["source"], stored["id"], kept, failure)
    input = RowInput(fields, given.media, language=stored.get("language"))
    return Row(stored["source"], stored["id"], kept, input, stored[MEDIA])


def _default_id(given: Input, source: str) -> str:
    return uris.below(storable(given.root or ""), source)


def _label_text(value: Any) -> str | None:
    """The value of the `input.id` field as text."""
    if value is None:
        return None
    if type(value) is int:
        return str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # Dates, decimals and UUIDs from Parquet read better without JSON's quotation marks.
    is_json = isinstance(value, str | int | float | list | dict)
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


def _language(fields: dict[str, Any], name: str | None) -> str | None:
    tag = fields.get(name) if name else None
    try:
        return None if tag in (None, "") else iso_code(str(tag))
    except ValueError as error:
        raise RowError("invalid_record", f"The field {name!r}: {error}.") from error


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
