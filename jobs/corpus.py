"""Lists a job's corpus, and looks into it for what can be known before any work."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa

from shardwork.connectors import records, uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.listing import Listing, list_corpus
from shardwork.connectors.records import Fields, Format, Piece, parquet
from shardwork.connectors.stores import Entry, Stores
from shardwork.connectors.threads import overlapped
from shardwork.inference.audio.formats import EXTENSIONS
from shardwork.jobs.cutting import UnitSize, cut_media, cut_records
from shardwork.jobs.spec import Job

_SAMPLE_FILES = 4
_SAMPLE_RECORDS = 50


def list_job(stores: Stores, job: Job) -> Listing:
    names, output = [uris.public(uri) for uri in job.input.uri], uris.public(job.output)
    if any(uris.holds(output, name) for name in names):
        raise SetupError(f"output: {uris.shown(output)} holds the input. Choose another folder.")
    if job.reads_records:
        kind = "JSONL, CSV, TSV or Parquet file"
        return list_corpus(stores, names, lambda *file: bool(records.format_of(*file)), kind)
    return list_corpus(stores, names, _is_audio, "audio file (a manifest needs input.media)")


def cut_units(
    stores: Stores, job: Job, files: Sequence[Entry], size: UnitSize
) -> list[list[Piece]]:
    if job.reads_records and files:
        return list(cut_records(stores, [(file, _format(file)) for file in files], size))
    return list(cut_media(files, size))


def kept_types(stores: Stores, job: Job, files: Sequence[Entry]) -> dict[str, pa.DataType]:
    """The type of each kept field in the first Parquet file that has it."""

    def columns(file: Entry) -> pa.Schema:
        with suppress(StoreError), stores.open(file.uri, file.size) as opened:
            return parquet.schema(opened)
        return pa.schema([])

    types: dict[str, pa.DataType] = {}
    tables = [file for file in files if job.reads_records and _format(file) == "parquet"]
    folders = {name for file in tables[:1] for name in uris.partitions(file.uri)}
    if isinstance(job.input.keep, dict) or not set(job.input.keep) - folders:
        return types
    for schema in overlapped(columns, tables):
        for column in schema:
            type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            if column.name in job.input.keep and not pa.types.is_null(type):
                types.setdefault(column.name, type)
        if set(job.input.keep) <= types.keys() | folders:
            break
    return types


def check_fields(stores: Stores, job: Job, files: Sequence[Entry], first_run: bool) -> list[str]:
    """Warnings about the fields of a few records. On a first run, a wrong `media` is an error."""
    given = job.input
    seen = {name for file in files[:_SAMPLE_FILES] for name in _field_names(stores, job, file)}
    have = f"The first records have {sorted(seen)[:30]}."
    if not seen:
        return []
    if given.media and given.media not in seen and first_run:
        semicolons = any(";" in name or "\t" in name for name in seen)
        hint = " Separate a .csv with commas and a .tsv with tabs." if semicolons else ""
        raise SetupError(f"input.media: there is no field {given.media!r}. {have}{hint}")
    warnings = [
        f"input.{setting}: no field {name!r} was seen. {have}"
        for setting in ("id", "offset", "duration", "language")
        if (name := getattr(given, setting)) and name not in seen
    ]
    if job.task == "transcribe" and "offset" in seen and not given.offset:
        warnings.append(
            "The manifest has a field 'offset', but input.offset is not set, so each recording is "
            "read from its start. For slices, set input.offset and input.duration."
        )
    return warnings


def _field_names(stores: Stores, job: Job, file: Entry) -> Iterator[str]:
    if job.reads_records and (job.input.media or job.input.id):
        # Every record of a table has the same fields.
        count = _SAMPLE_RECORDS if _format(file) == "jsonl" else 1
        with suppress(StoreError):
            for record in records.read(stores, Piece.whole(file, _format(file)), Fields(), count):
                yield from record.fields if isinstance(record.fields, dict) else ()


def _is_audio(uri: str, named: bool) -> bool:
    """A file that the user named is tried whatever its extension, unless it is a manifest."""
    if named:
        return records.format_of(uri, named) is None
    return uri.rpartition(".")[2].lower() in EXTENSIONS


def _format(file: Entry) -> Format:
    format = records.format_of(file.uri, named=True)
    assert format
    return format
