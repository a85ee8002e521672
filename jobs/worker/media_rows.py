"""Rows that are preprocessed one by one: each with its media, its slice and its language."""

import json
import math
from typing import Any, NamedTuple

from shardwork.connectors import uris
from shardwork.connectors.errors import RowError, SetupError, StoreError
from shardwork.connectors.field_paths import field_value, is_missing, top_key
from shardwork.connectors.formats.base import Fields, Split
from shardwork.connectors.formats.batches import Record
from shardwork.connectors.formats.registry import format_of, read_records
from shardwork.connectors.parts import MEDIA
from shardwork.connectors.stores.client import Stores
from shardwork.inference.languages import iso_code
from shardwork.inference.rows import RowInput
from shardwork.jobs.config.input import Input
from shardwork.jobs.config.job import Job, task_of
from shardwork.jobs.output import source_column
from shardwork.jobs.worker.chained_rows import KEY_FIELDS


class Row(NamedTuple):
    """One row of the corpus, read but not yet preprocessed."""

    source: str
    input: RowInput | RowError
    media: str | bytes | None = None
    """A URI, or the bytes themselves."""


def wanted_fields(job: Job) -> Fields:
    given = job.input
    if task_of(job).reads_whole_records or given.prepared:
        return None
    names = [given.media, given.id, given.offset, given.duration, given.language, *given.keep]
    names += [given.text, *(KEY_FIELDS if given.output else ())]
    return frozenset(filter(None, names))


def split_rows(stores: Stores, job: Job, split: Split, limit: int | None = None) -> list[Row]:
    """The rows of one split, or its first ones."""
    if format_of(split).is_one_row:
        return [file_row(job.input, split)]
    records = read_records(stores, split, wanted_fields(job), limit)
    return [record_row(job.input, split, record) for record in records]


def media_uris(stores: Stores, job: Job, split: Split, limit: int = 2) -> list[str]:
    """A few of the objects that a split's rows point at."""
    if job.input.prepared or format_of(split).has_keys:
        return [split.uri]
    try:
        rows = split_rows(stores.with_attempts(3), job, split, limit)
    except StoreError:
        return []
    return [row.media for row in rows if isinstance(row.media, str)]


def file_row(given: Input, split: Split) -> Row:
    return Row(
        source_column.of_split(split), RowInput({}, audio_track=given.audio_track), split.uri
    )


def record_row(given: Input, split: Split, record: Record) -> Row:
    """A manifest's row, or the error in its media, slice or language."""
    source = source_column.of_record(split.source_name, record.position)
    fields = record.fields
    if isinstance(fields, RowError):
        return Row(source, fields)
    if given.prepared:
        return _prepared_row(given, fields)
    manifest = split.uri
    if given.output:
        # Its paths are as the earlier job's manifest had them.
        source = fields["source"]
        manifest = source.rpartition("#")[0] or source
    if not given.media:
        return Row(source, RowInput(fields, text_field=given.text))
    try:
        media = _media(
            given.media, fields, f"{given.media_root}/" if given.media_root else manifest
        )
        language = _language(fields, given.language)
        offset = _seconds(fields, given.offset) or 0.0
        # As NeMo reads them, 0 and -1 are the whole file.
        is_whole = _value(fields, given.duration) in (-1, "-1", "-1.0")
        duration = None if is_whole else _seconds(fields, given.duration) or None
    except RowError as error:
        return Row(source, error)
    input = RowInput(fields, given.media, offset, duration, language, audio_track=given.audio_track)
    return Row(source, input, media)


def prepared_record(stored: dict[str, Any]) -> dict[str, Any]:
    """The record that `prepare` has kept of a row."""
    return dict(json.loads(stored.get("record") or "{}"))


def _prepared_row(given: Input, stored: dict[str, Any]) -> Row:
    """A row as `prepare` first found it, or the failure that it met."""
    if stored["error"]:
        return Row(stored["source"], RowError(stored["error"], stored["error_message"]))
    input = RowInput(
        prepared_record(stored),
        given.media,
        language=stored.get("language"),
        audio_track=given.audio_track,
        text_field=given.text,
    )
    return Row(stored["source"], input, stored[MEDIA])


def _media(name: str, fields: dict[str, Any], manifest: str) -> str | bytes:
    value = field_value(fields, name)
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
    problem = (
        "holds no path, URI or bytes" if top_key(name, fields) else f"is not among {list(fields)}"
    )
    raise RowError("invalid_record", f"The field {name!r} (input.media) {problem}.")


def _value(fields: dict[str, Any], name: str | None) -> Any:
    value = field_value(fields, name) if name else None
    return None if is_missing(value) or value == "" else value


def _language(fields: dict[str, Any], name: str | None) -> str | None:
    tag = _value(fields, name)
    try:
        return None if tag is None else iso_code(str(tag))
    except ValueError as error:
        raise RowError("invalid_record", f"The field {name!r}: {error}.") from error


def _seconds(fields: dict[str, Any], name: str | None) -> float | None:
    value = _value(fields, name)
    if value is None or value in ("nan", "NaN"):
        return None
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        message = f"The field {name!r} must be seconds, such as 1.5, and is {str(value)[:40]!r}."
        raise RowError("invalid_record", message)
    return seconds
