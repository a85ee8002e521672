"""Lists a job's corpus, and finds each file's format and the types of its kept fields."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.formats.base import InputFormat, Split
from shardwork.connectors.formats.media_file import MEDIA_FILE
from shardwork.connectors.formats.parquet import PREPARED
from shardwork.connectors.formats.registry import FORMATS, detect_format
from shardwork.connectors.listing import ContentCheck, Listing
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.connectors.threads import thread_map
from shardwork.inference.rows import kept_column
from shardwork.jobs.config.job import Job, build_backend, task_of


def list_job(stores: Stores, job: Job) -> Listing:
    """Begin the listing of a job's input."""
    names = [uris.redact(uri) for uri in job.input.uri]
    output = uris.redact(job.output)
    if any(uris.holds(output, name) for name in names):
        raise SetupError(f"output: {uris.display(output)} holds the input. Choose another folder.")
    if staging := build_backend(job, stores).profile.staging:
        _check_staging_is_apart(uris.absolute(staging), names, output)
    if job.reads_records:
        *labels, last = (format.label for format in FORMATS.values() if format.label)
        return Listing(
            stores, names, _is_record_file, f"{', '.join(labels)} or {last} file", output
        )
    media = task_of(job).media
    kind = f"{media.name} file (a manifest needs input.media)"
    return Listing(
        stores,
        names,
        partial(_is_media_file, media.extensions),
        kind,
        output,
        ContentCheck(media.shared_extensions, media.is_media),
    )


def as_splits(job: Job, files: Sequence[Entry]) -> list[Split]:
    """Each listed file as one whole split."""
    if not job.reads_records:
        return [Split(*file, MEDIA_FILE.name, 1) for file in files]
    if job.input.prepared:
        return [Split.whole(file, PREPARED.name) for file in files]
    return [Split.whole(file, record_format(file).name) for file in files]


def record_format(file: Entry) -> InputFormat:
    """The format of a record file that has been listed."""
    format = detect_format(file.uri, named=True)
    assert format
    return format


def kept_types(stores: Stores, job: Job, files: Sequence[Entry]) -> dict[str, pa.DataType]:
    """For each kept field, a type that holds its values in all the typed files, if one does."""
    given = job.input
    if not (job.reads_records and given.keep) or isinstance(given.keep, dict):
        return {}
    probe = OutageProbe(stores, lambda: [file.uri for file in files])

    def read_schema(file: Entry) -> pa.Schema:
        with suppress(StoreError):
            return probe.read(file.uri, lambda reader: record_format(file).schema(reader, file))
        return pa.schema([])

    found: dict[str, set[pa.DataType]] = defaultdict(set)
    typed_files = [file for file in files if record_format(file).has_schema]
    for schema in thread_map(read_schema, typed_files):
        for column in schema:
            type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            name = column.name.removeprefix(kept_column("")) if given.prepared else column.name
            if name in given.keep and not pa.types.is_null(type):
                found[name].add(type)
    types = {}
    for name, seen in found.items():
        with suppress(pa.ArrowException):
            schemas = [pa.schema([(name, type)]) for type in seen]
            types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return types


def _check_staging_is_apart(staging: str, names: Sequence[str], output: str) -> None:
    folders = [uris.parent(name.partition("*")[0]) if "**" in name else name for name in names]
    if any(uris.holds(place, staging) for place in (output, *folders)):
        raise SetupError(f"backend.staging: {staging} is inside the input or the output.")


def _is_record_file(uri: str, named: bool) -> bool:
    return detect_format(uri, named) is not None


def _is_media_file(extensions: frozenset[str], uri: str, named: bool) -> bool:
    # A file that the user named is tried whatever its extension, unless it is a manifest.
    if named:
        return not _is_record_file(uri, named)
    return uri.rpartition(".")[2].lower() in extensions
