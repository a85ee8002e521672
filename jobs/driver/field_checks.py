"""Compares the fields that a job names with those of the input's first records."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import suppress

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.formats.base import Fields, Split
from shardwork.connectors.formats.registry import read_records
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.jobs.config.job import Job, build_backend, task_of
from shardwork.jobs.planning.discovery import record_format

_SAMPLE_FILES = 4
_SAMPLE_RECORDS = 50


def check_fields(stores: Stores, job: Job, files: Sequence[Entry], *, first_run: bool) -> list[str]:
    """Warnings about fields that no sampled record has. On a first run, `media` is an error."""
    given = job.input
    if not job.reads_records or given.prepared:
        return []
    sample = files[:_SAMPLE_FILES]
    seen = {name for file in sample for name in _field_names(stores, file)}
    if not seen:
        return []
    they_have = f"The first records have {sorted(seen)[:30]}."
    if given.media and given.media not in seen and first_run:
        raise SetupError(
            f"input.media: there is no field {given.media!r}. {they_have} A table needs its header "
            "in the first row, with commas in a .csv and tabs in a .tsv."
        )

    partitions = {name for file in sample for name in uris.partitions(file.uri)}
    named = [
        (f"input.{key}", getattr(given, key)) for key in ("id", "offset", "duration", "language")
    ]
    named += [("input.keep", name) for name in given.keep if name not in partitions]
    for setting, names in build_backend(job).profile.fields.items():
        named += [(setting, name) for name in sorted(names)]
    warnings = [
        f"{setting}: no field {name!r} was seen. {they_have}"
        for setting, name in named
        if name and name not in seen
    ]
    if task_of(job).media.is_timed and "offset" in seen and not given.offset:
        warnings.append(
            "The manifest has a field 'offset', but input.offset is not set, so each recording is "
            "read from its start. For slices, set input.offset and input.duration."
        )
    return warnings


def _field_names(stores: Stores, file: Entry) -> Iterator[str]:
    format = record_format(file)
    with suppress(StoreError):
        _check_not_json_array(stores, file)
        count = 1 if format.has_schema else _SAMPLE_RECORDS
        for record in read_records(stores, Split.whole(file, format.name), Fields(), count):
            if isinstance(record.fields, dict):
                yield from record.fields


def _check_not_json_array(stores: Stores, file: Entry) -> None:
    if not (file.size and file.uri.lower().endswith(".json")):
        return
    head = stores.read(file.uri, 0, min(file.size, 64))
    if head.lstrip(BOM_UTF8).lstrip().startswith(b"["):
        raise SetupError(
            f"{uris.display(file.uri)} is a JSON array. Write it as JSON Lines, one object a "
            "line, for example with: jq -c '.[]'"
        )
