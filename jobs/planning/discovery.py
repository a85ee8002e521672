"""Lists a job's corpus, and reads what the plan and the schema need from it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.formats.base import InputFormat, Split
from shardwork.connectors.formats.media_file import MEDIA_FILE
from shardwork.connectors.formats.parquet import PREPARED
from shardwork.connectors.formats.registry import FORMATS, detect_format, split_file
from shardwork.connectors.listing import Listing
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.connectors.threads import thread_map
from shardwork.inference.media.audio import formats as audio
from shardwork.inference.media.images import formats as images
from shardwork.jobs.config.job import Job
from shardwork.jobs.output.schema import kept_column
from shardwork.jobs.planning.units import UnitSize, group_media, split_records


def list_job(stores: Stores, job: Job) -> Listing:
    names, output = [uris.redact(uri) for uri in job.input.uri], uris.redact(job.output)
    if any(uris.holds(output, name) for name in names):
        raise SetupError(f"output: {uris.display(output)} holds the input. Choose another folder.")
    staging = uris.absolute(job.managed.staging) if job.managed else None
    folders = (uris.parent(name.partition("*")[0]) if "**" in name else name for name in names)
    if staging and any(uris.holds(place, staging) for place in (output, *folders)):
        raise SetupError(f"backend.staging: {staging} is inside the input or the output.")
    if job.reads_records:
        *labels, last = (format.label for format in FORMATS.values() if format.label)
        kind = f"{', '.join(labels)} or {last} file"
        return Listing(stores, names, lambda *file: bool(detect_format(*file)), kind, output)
    medium, known = ("image", images) if job.task == "detect" else ("audio", audio)
    kind = f"{medium} file (a manifest needs input.media)"
    return Listing(stores, names, partial(_is_media, known.EXTENSIONS), kind, output)


def as_splits(job: Job, files: Sequence[Entry]) -> list[Split]:
    if not job.reads_records:
        return [Split(*file, MEDIA_FILE.name, 1) for file in files]
    if job.input.prepared:
        return [Split.whole(file, PREPARED.name) for file in files]
    return [Split.whole(file, record_format(file).name) for file in files]


def plan_units(
    stores: Stores, job: Job, files: Sequence[Split], size: UnitSize, taper: bool
) -> Iterator[list[Split]]:
    if not (job.reads_records and files):
        return group_media(files, size, taper)
    witnesses = OutageProbe(stores, lambda: [file.uri for file in files])

    def cut(rest: Split, rows: int, most: int) -> list[Split]:
        try:
            return witnesses.read(
                rest.uri, lambda hasty: split_file(hasty, rest, rows, size.max_bytes, most)
            )
        except StoreError as error:
            # If this fault passed, one worker would be left with all the rest of a large file.
            if rest.start and error.cause == "unavailable":
                raise
            # Whoever reads the piece meets the fault again, and lands it as a row.
            return [rest]

    return split_records(files, size, taper, cut, stores.tuning.sample_splits)


def kept_types(stores: Stores, job: Job, files: Sequence[Entry]) -> dict[str, pa.DataType]:
    """For each kept field, a type that holds its values in all the Parquet files, if one does."""
    if not (job.reads_records and job.input.keep) or isinstance(job.input.keep, dict):
        return {}
    witnesses = OutageProbe(stores, lambda: [file.uri for file in files])

    def columns(file: Entry) -> pa.Schema:
        with suppress(StoreError):
            return witnesses.read(file.uri, lambda hasty: record_format(file).schema(hasty, file))
        return pa.schema([])

    found: dict[str, set[pa.DataType]] = defaultdict(set)
    for schema in thread_map(columns, [file for file in files if record_format(file).has_schema]):
        for column in schema:
            type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            name = column.name.removeprefix(kept_column("")) if job.input.prepared else column.name
            if name in job.input.keep and not pa.types.is_null(type):
                found[name].add(type)
    types = {}
    for name, seen in found.items():
        with suppress(pa.ArrowException):
            schemas = [pa.schema([(name, type)]) for type in seen]
            types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return types


def _is_media(extensions: frozenset[str], uri: str, named: bool) -> bool:
    """A file that the user named is tried whatever its extension, unless it is a manifest."""
    if named:
        return detect_format(uri, named) is None
    return uri.rpartition(".")[2].lower() in extensions


def record_format(file: Entry) -> InputFormat:
    format = detect_format(file.uri, named=True)
    assert format
    return format
