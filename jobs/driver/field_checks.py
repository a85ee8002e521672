"""Compares the fields that a job names with those of the input's first records."""

from codecs import BOM_UTF8
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.field_paths import nested_paths
from shardwork.connectors.formats.delimited import Delimited
from shardwork.connectors.formats.registry import format_of, read_split
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.jobs.config.job import Job, build_backend, task_of
from shardwork.jobs.planning.discovery import as_splits, record_format

_SAMPLE_FILES = 4
_SAMPLE_RECORDS = 50
_WIDER_FILES = 16
_WIDER_RECORDS = 10_000
_TABLE_ADVICE = "For a table, see input.skip_rows and input.delimiter."
_ADVICE = {
    "input.media": _TABLE_ADVICE,
    "input.text": _TABLE_ADVICE,
    "input.id": "Name one of those, or leave input.id out, and a row's id is its file and "
    "position. For lines above a table's header, set input.skip_rows.",
}
_TEMPLATE_ADVICE = "If a record may lack it, write {{ name | default('') }}."


def sample_fields(
    stores: Stores, job: Job, files: Sequence[Entry], changed: Container[str] | None
) -> tuple[set[str], set[str]]:
    """The paths of the first records' fields, and those that are keys.

    They must include the fields that are required by a first run, or by the `changed` settings.
    """
    given = job.input
    if given.prepared:
        names = (
            name for file in files[:1] for name in record_format(file).schema(stores, file).names
        )
        return set(), {name.removeprefix("input_") for name in names}
    if not job.reads_records:
        return set(), {key for file in files[:_SAMPLE_FILES] for key in uris.partitions(file.uri)}
    sample = _FieldSample(stores, job)
    sample.add(files[:_SAMPLE_FILES], _SAMPLE_RECORDS)
    seen = sample.paths
    first_run = changed is None
    required = [
        (setting, name)
        for setting, name in _required_fields(job)
        if changed is None or setting in changed
    ]
    if (first_run and not seen) or not seen.issuperset(name for _, name in required):
        # Before the job is refused: the field may only be rare.
        spread = dict.fromkeys([*files[:: len(files) // _WIDER_FILES + 1], *files[-1:]])
        sample.add(spread, _WIDER_RECORDS)
    if first_run and not seen and sample.table_error:
        raise SetupError(sample.table_error)
    for setting, name in required:
        if seen and name not in seen:
            advice = _ADVICE.get(setting, _TEMPLATE_ADVICE)
            raise SetupError(f"{setting}: there is no field {name!r}. {_they_have(seen)} {advice}")
    return seen, sample.keys


def check_partitions(job: Job, files: Sequence[Entry]) -> None:
    keys = {key for file in files for key in uris.partitions(file.uri)} if job.partition_by else ()
    if files and (unknown := [key for key in job.partition_by if key not in keys]):
        raise SetupError(
            f"output.partition_by: the input's first files lie in no folder {unknown[0]}=..., such "
            f"as {uris.display(files[0].uri)}. For a column, use `export --partition-by`."
        )


def field_warnings(
    job: Job, input_schema: pa.Schema | None, seen: set[str], files: Sequence[Entry]
) -> list[str]:
    """Warnings about the fields that a job names, and that no sampled record has."""
    given = job.input
    if not seen:
        return []
    partitions = {name for file in files[:_SAMPLE_FILES] for name in uris.partitions(file.uri)}
    named = [
        (f"input.{key}", getattr(given, key))
        for key in ("id", "text", "offset", "duration", "language")
    ]
    named += [("input.keep", name) for name in given.keep if name not in partitions]
    for setting, names in build_backend(job).profile.fields.items():
        named += [(setting, name) for name in sorted(names)]
    named += [("The class's input_schema", field.name) for field in input_schema or ()]
    warnings = [
        f"{setting}: no field {name!r} was seen. {_they_have(seen)}"
        for setting, name in named
        if name and name not in seen
    ]
    if task_of(job).media.is_timed and "offset" in seen and not given.offset:
        warnings.append(
            "The manifest has a field 'offset', but input.offset is not set, so each recording is "
            "read from its start. For slices, set input.offset and input.duration."
        )
    return warnings


def _required_fields(job: Job) -> Iterator[tuple[str, str]]:
    for key in ("media", "text", "id"):
        if name := getattr(job.input, key):
            yield f"input.{key}", name
    for setting, fields in build_backend(job).profile.fields.items():
        yield from ((setting, name) for name, is_required in fields.items() if is_required)


def _they_have(seen: set[str]) -> str:
    return f"The first records have {sorted(seen)[:30]}."


class _FieldSample:
    """The names in some files' first records, of which only one batch is held at a time."""

    def __init__(self, stores: Stores, job: Job) -> None:
        self._stores = stores
        self._job = job
        self.keys: set[str] = set()
        self.paths: set[str] = set()
        self.table_error: str | None = None
        """Why the first row of a text table cannot be read."""

    def add(self, files: Iterable[Entry], count: int) -> None:
        for file in files:
            (split,) = as_splits(self._job, [file])
            format = format_of(split)
            self.keys.update(uris.partitions(file.uri))
            with suppress(StoreError), closing(read_split(self._stores, split, None)) as batches:
                _check_not_json_array(self._stores, file)
                records = (record.fields for batch in batches for record in batch.rows())
                limit = 1 if format.has_schema else _SAMPLE_RECORDS if format.has_keys else count
                for fields in islice(records, limit):
                    if isinstance(fields, dict):
                        self.keys.update(fields)
                        self.paths.update(fields, nested_paths(fields))
                    elif isinstance(format, Delimited):
                        self.table_error = self.table_error or f"{uris.display(file.uri)}: {fields}"
                for column in format.schema(self._stores, file):
                    self.paths.update(_nested_columns(column))


def _nested_columns(column: pa.Field) -> Iterator[str]:
    """A first record may have null in their place."""
    for inner in column.flatten() if pa.types.is_struct(column.type) else ():
        yield from (inner.name, *_nested_columns(inner))


def _check_not_json_array(stores: Stores, file: Entry) -> None:
    if not (file.size and file.uri.lower().endswith(".json")):
        return
    head = stores.read(file.uri, 0, min(file.size, 64))
    if head.lstrip(BOM_UTF8).lstrip().startswith(b"["):
        raise SetupError(
            f"{uris.display(file.uri)} is a JSON array. Write it as JSON Lines, one object a "
            "line, for example with: jq -c '.[]'"
        )
