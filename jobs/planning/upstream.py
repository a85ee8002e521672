"""Checks the earlier job whose output is a job's input."""

import logging

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.config.job import Job, build_backend, task_of
from shardwork.jobs.config.load import build_job
from shardwork.jobs.output.format import IDENTITY
from shardwork.jobs.output.state import OutputFolder

_log = logging.getLogger(__name__)


def with_upstream(stores: Stores, job: Job) -> tuple[Job, str | None]:
    """The job with its default `input.media`, and the identity of its `input.output`."""
    if not job.input.output:
        return job, None
    upstream = OutputFolder(stores, uris.redact(job.input.output))
    name, stored = uris.display(upstream.uri), upstream.read_job_file()
    if not stored:
        raise SetupError(f"input.output: {name} is not a Shardwork output: no run has begun there.")
    if uris.holds(upstream.uri, uris.redact(job.output)):
        raise SetupError(f"output is inside input.output, {name}. Choose another folder.")
    if build_backend(job).profile.stores_input and task_of(job).media.is_record:
        raise SetupError("input.output is Parquet already, so `prepare` has nothing to pack.")
    if stored.is_prepared:
        raise SetupError(f"input.output: {name} was made by `prepare`. Give it as input.uri.")
    if not stores.stat(upstream.success):
        _log.warning("Warning: %s is not complete, so these are only its rows so far.", name)
    if job.has_media and not job.input.media:
        if build_job(stored.nested_settings()).reads_records:
            raise SetupError(
                f"{task_of(job).media.name.capitalize()} needs input.media: a column of {name} "
                "with each row's path. To have one, add that field to the earlier job's input.keep."
            )
        job = job.model_copy(update={"input": job.input.model_copy(update={"media": "source"})})
    return job, stored.columns.metadata[IDENTITY].decode()
