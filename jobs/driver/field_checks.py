"""Compares the fields that a job names with those of the input's first records."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.jobs.config.job import Job, build_backend, task_of
from shardwork.jobs.planning.discovery import record_format

_SAMPLE_FILES = 4
_SAMPLE_RECORDS = 50
_WIDER_FILES = 16
_WIDER_RECORDS = 10_000


def sample_fields(stores: Stores, job: Job, files: Sequence[Entry], *, first_run: bool) -> set[str]:
    """The fields of the first records. On a first run, they must include the id and the media."""
    given = job.input
    if not job.reads_records or given.prepared:
        return set()
    seen = set(_field_names(stores, files[:_SAMPLE_FILES], _SAMPLE_RECORDS))
    if first_run and not seen.issuperset(filter(None, (given.media, given.id))):
        # Before the job is refused: the field may only be rare.
        spread = dict.fromkeys([*files[:: len(files) // _WIDER_FILES + 1], *files[-1:]])
        seen.update(_field_names(stores, spread, _WIDER_RECORDS))
    if seen and given.media and given.media not in seen and first_run:
        raise SetupError(
            f"input.media: there is no field {given.media!r}. {_they_have(seen)} A table needs its "
            "header in the first row, with commas in a .csv and tabs in a .tsv."
        )
    if seen and given.id and given.id not in seen and first_run:
        raise SetupError(
            f"input.id: there is no field {given.id!r}. {_they_have(seen)} Name one of those, or "
            "leave input.id out, and a row's id is its file and position."
        )
    return seen


def field_warnings(
    job: Job, input_schema: pa.Schema | None, seen: set[str], files: Sequence[Entry]
) -> list[str]:
    """Warnings about the fields that a job names, and that no sampled record has."""
    given = job.input
    if not seen:
        return []
    partitions = {name for file in files[:_SAMPLE_FILES] for name in uris.partitions(file.uri)}
    named = [
        (f"input.{key}", getattr(given, key)) for key in ("id", "offset", "duration", "language")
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


def _they_have(seen: set[str]) -> str:
    return f"The first records have {sorted(seen)[:30]}."


def _field_names(stores: Stores, files: Iterable[Entry], count: int) -> Iterator[str]:
    """The names in each file's first records, of which only one batch is held at a time."""
    for file in files:
        format = record_format(file)
        batches = format.read(stores, Split.whole(file, format.name), None)
        with suppress(StoreError), closing(batches):
            _check_not_json_array(stores, file)
            records = (record for batch in batches for record in batch.records())
            for record in islice(records, 1 if format.has_schema else count):
                yield from record


def _check_not_json_array(stores: Stores, file: Entry) -> None:
    if not (file.size and file.uri.lower().endswith(".json")):
        return
    head = stores.read(file.uri, 0, min(file.size, 64))
    if head.lstrip(BOM_UTF8).lstrip().startswith(b"["):
        raise SetupError(
            f"{uris.display(file.uri)} is a JSON array. Write it as JSON Lines, one object a "
            "line, for example with: jq -c '.[]'"
        )
