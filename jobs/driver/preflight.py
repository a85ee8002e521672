"""What is checked before any work: the input's fields, the backend, and the output's columns."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.formats.base import Fields, Split
from shardwork.connectors.formats.registry import read_records
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.inference.backends.remote import RemoteSettings
from shardwork.inference.cleaning import Cleaner
from shardwork.inference.endpoints.config import fields_read
from shardwork.inference.endpoints.requests import RequestEncoder
from shardwork.inference.settings import BackendSettings
from shardwork.jobs.config.job import Job
from shardwork.jobs.output.resume import ResolvedJob, StoredJob
from shardwork.jobs.output.schema import kept_column, output_schema
from shardwork.jobs.planning import discovery
from shardwork.jobs.worker.backends import backend_for

_SAMPLE_FILES = 4
_SAMPLE_RECORDS = 50


class Findings(NamedTuple):
    stored_job: StoredJob
    """What to store."""
    memory: int = 0
    """What a worker needs."""
    warnings: Sequence[str] = ()
    backend: BackendSettings | None = None
    """What the workers use in place of the job's own."""


def check(stores: Stores, resolved: ResolvedJob, new: Sequence[Entry]) -> Findings:
    job, earlier = resolved.job, resolved.earlier
    sample = new[:_SAMPLE_FILES] if job.reads_records and not job.input.prepared else []
    warnings = _check_fields(stores.with_attempts(3), job, sample, first_run=not earlier)
    Cleaner(job.clean, os.getcwd())
    backend = backend_for(job, stores, os.getcwd()).check(resolved.commit)
    types = _stored_types(earlier, job) if earlier else discovery.kept_types(stores, job, new)
    schema = output_schema(job, types, backend.columns)
    if earlier:
        _refuse_other_columns(earlier, schema)
    stored_job = resolved.stored_job(schema, backend.commit)
    return Findings(stored_job, backend.memory, warnings, backend.settings)


def reread(stores: Stores, resolved: ResolvedJob, landed: bool) -> StoredJob:
    """The state for reading answers that exist. Until rows have landed, columns may change."""
    job, earlier = resolved.job, resolved.earlier
    assert earlier
    Cleaner(job.clean, os.getcwd())
    task = backend_for(job, stores, os.getcwd()).task(job.limits, None)
    assert isinstance(task, RequestEncoder)
    schema = output_schema(job, _stored_types(earlier, job), task.reader.columns)
    if landed:
        _refuse_other_columns(earlier, schema)
    return resolved.stored_job(schema, None)


def _stored_types(earlier: StoredJob, job: Job) -> dict[str, pa.DataType]:
    stored = {column.name: column.type for column in earlier.columns}
    return {name: stored.get(kept_column(name), pa.string()) for name in job.input.keep}


def _refuse_other_columns(earlier: StoredJob, schema: pa.Schema) -> None:
    if schema != earlier.columns:
        raise SetupError(
            f"The output's columns would change ({_differences(earlier.columns, schema)}), "
            "and all parts must have the same. Use another output, or --overwrite."
        )


def _check_fields(stores: Stores, job: Job, files: Sequence[Entry], first_run: bool) -> list[str]:
    """Warnings about the fields of a few records. On a first run, a wrong `media` is an error."""
    given = job.input
    seen = {name for file in files for name in _field_names(stores, file)}
    have = f"The first records have {sorted(seen)[:30]}."
    if not seen:
        return []
    if given.media and given.media not in seen and first_run:
        raise SetupError(
            f"input.media: there is no field {given.media!r}. {have} A table needs its header in "
            "the first row, with commas in a .csv and tabs in a .tsv."
        )
    known = seen.union(*(uris.partitions(file.uri) for file in files))
    named = [(key, getattr(given, key)) for key in ("id", "offset", "duration", "language")]
    warnings = [
        f"input.{key}: no field {name!r} was seen. {have}"
        for key, name in [*named, *(("keep", name) for name in given.keep)]
        if name and name not in (known if key == "keep" else seen)
    ]
    body = job.backend.request.body if isinstance(job.backend, RemoteSettings) else None
    if body and job.task == "predict" and not given.media:
        unseen = sorted(fields_read(body) - seen)
        warnings += [f"backend.request.body: no field {name!r} was seen. {have}" for name in unseen]
    if job.task == "transcribe" and "offset" in seen and not given.offset:
        warnings.append(
            "The manifest has a field 'offset', but input.offset is not set, so each recording is "
            "read from its start. For slices, set input.offset and input.duration."
        )
    return warnings


def _field_names(stores: Stores, file: Entry) -> Iterator[str]:
    format = discovery.record_format(file)
    with suppress(StoreError):
        length = min(file.size, 64) if file.uri.lower().endswith(".json") else 0
        if length and stores.read(file.uri, 0, length).lstrip(BOM_UTF8).lstrip()[:1] == b"[":
            raise SetupError(
                f"{uris.display(file.uri)} is a JSON array. Write it as JSON Lines, one object a "
                "line, for example with: jq -c '.[]'"
            )
        # Every record of a table has the same fields.
        count = 1 if format.has_schema else _SAMPLE_RECORDS
        for record in read_records(stores, Split.whole(file, format.name), Fields(), count):
            yield from record.fields if isinstance(record.fields, dict) else ()


def _differences(old: pa.Schema, new: pa.Schema) -> str:
    was, now = ([f"{column.name}: {column.type}" for column in schema] for schema in (old, new))
    lost = [f"without {column}" for column in was if column not in now]
    gained = [f"with {column}" for column in now if column not in was]
    return ", ".join(lost + gained) or "in their order"
