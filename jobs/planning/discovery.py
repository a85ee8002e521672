"""Lists a job's corpus, and finds each file's format and the types of its kept fields."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.field_paths import top_key
from shardwork.connectors.formats import compression
from shardwork.connectors.formats.base import Dialect, InputFormat, Split
from shardwork.connectors.formats.media_file import MEDIA_FILE
from shardwork.connectors.formats.parquet import OUTPUT_PART, PREPARED
from shardwork.connectors.formats.registry import FORMATS, detect_format
from shardwork.connectors.listing import ContentCheck, Listing
from shardwork.connectors.parts import FRAMES, unit_of
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.connectors.table_formats import refuse_rewritten_tables
from shardwork.connectors.threads import thread_map
from shardwork.inference.rows import kept_column
from shardwork.jobs.config.job import Job, build_backend, task_of

# A folder's files with these extensions are often no records, so any others come first.
_ONLY_IF_ALONE = ("tar", "json")


def list_job(stores: Stores, job: Job) -> Listing:
    """Begin the listing of a job's input."""
    names = [uris.redact(uri) for uri in job.input.uri]
    output = uris.redact(job.output)
    if any(
        uris.holds(output, name) and not uris.holds(f"{output}/{FRAMES}", name) for name in names
    ):
        raise SetupError(f"output: {uris.display(output)} holds the input. Choose another folder.")
    if staging := build_backend(job, stores).profile.staging:
        _check_staging_is_apart(uris.absolute(staging), names, output)
    listed = partial(Listing, stores, names, output=output, allow_empty=job.input.allow_empty)
    if job.input.output:
        return listed(_is_part, "part of an output")
    if job.reads_records:
        *labels, last = (format.label for format in FORMATS.values() if format.label)
        fallbacks = [partial(_has_extension, one) for one in _ONLY_IF_ALONE]
        listing = listed(
            _is_record_file, f"{', '.join(labels)} or {last} file", fallbacks=fallbacks
        )
        refuse_rewritten_tables(stores, listing.folders, (file.uri for file in listing.first_files))
        return listing
    media = task_of(job).media
    of_text = "; text needs input.text" if task_of(job).of_text else ""
    return listed(
        partial(_is_media_file, media.extensions),
        f"{media.name} file (a manifest needs input.media, and so does a tar{of_text})",
        content=ContentCheck(media.shared_extensions, media.is_media),
    )


def check_same_fallback(listing: Listing, planned: Sequence[Split]) -> None:
    """Raise SetupError if other files now keep a folder's tar or json files from being read."""
    for uri in (split.uri for split in planned):
        kind = compression.extension(uri)
        if kind in _ONLY_IF_ALONE and listing.covers(uri) and not listing.includes(uri):
            raise SetupError(
                f"input.uri: this output has rows of {uris.display(uri)}, but its folder now has "
                f"other record files, which come first. Move them, or end input.uri with *.{kind}."
            )


def as_splits(job: Job, files: Sequence[Entry]) -> list[Split]:
    """Each listed file as one whole split."""
    if not job.reads_records:
        return [Split(*file, MEDIA_FILE.name, 1) for file in files]
    given = job.input
    if given.prepared or given.output:
        return [
            Split.whole(file, (OUTPUT_PART if given.output else PREPARED).name) for file in files
        ]
    dialect = Dialect(given.delimiter, given.encoding, given.skip_rows)
    return [Split.whole(file, record_format(file).with_dialect(dialect).name) for file in files]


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
        for name in given.keep:
            path = kept_column(name, schema.names) if given.prepared else name
            type = _type_at(path if top_key(path, schema.names) else name, schema)
            type = type.value_type if pa.types.is_dictionary(type) else type
            if not pa.types.is_null(type):
                found[name].add(type)
    types = {}
    for name, seen in found.items():
        with suppress(pa.ArrowException):
            schemas = [pa.schema([(name, type)]) for type in seen]
            types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return types


def _type_at(path: str, fields: pa.Schema | pa.StructType) -> pa.DataType:
    types = {field.name: field.type for field in fields}
    key = top_key(path, types)
    if key == path:
        return types[path]
    if key is None or not pa.types.is_struct(types[key]):
        return pa.null()
    return _type_at(path[len(key) + 1 :], types[key])


def _is_part(uri: str, named: bool) -> bool:
    return unit_of(uris.name(uri)) is not None


def _has_extension(extension: str, uri: str, named: bool) -> bool:
    return compression.extension(uri) == extension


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
