"""The job that `prepare` runs, and what changes for a job that reads its parts."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.parts import MEDIA, SUCCESS, unit_of
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.threads import thread_map
from shardwork.inference.settings import has_media
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import build_job, expand, overridden, read_settings
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.output.resume import StoredJob
from shardwork.jobs.output.state import Output
from shardwork.jobs.planning.units import UnitSize
from shardwork.jobs.worker.read import media_uris

_MEDIA_TO_WEIGH = 64

_log = logging.getLogger(__name__)


def preparation(location: str, destination: str, overrides: Sequence[str]) -> Job:
    """A job's task, input and limits, with no model. Its resources were sized for the model."""
    given = read_settings(location)
    kept = {key: given[key] for key in ("task", "input", "limits") if key in given}
    settings = {**expand(kept, location), "resources": {"gpus_per_worker": 0}}
    settings = overridden(settings, overrides, expanded=True)
    own = {"output": destination, "backend": {"type": "prepare"}, "clean": []}
    return build_job(settings | own, name=uris.redact(location))


def with_prepared_input(stores: Stores, job: Job) -> Job:
    """The job, marked if its input is the output of `prepare`."""
    folders = list(dict.fromkeys(_folder(uris.redact(uri)) for uri in job.input.uri))
    found = [
        stored_job
        for stored_job in thread_map(lambda f: _prepared(stores, f), folders)
        if stored_job
    ]
    if not found:
        if job.input.prepared:
            raise SetupError("input.prepared is set, but input.uri is not the output of `prepare`.")
        return job
    if len(folders) > 1:
        raise SetupError(
            "input.uri: the output of `prepare` must be a job's only input, since another could "
            "hold the same rows. Prepare them together, or run them into separate outputs."
        )
    task, field = found[0].settings["task"], found[0].settings["input.media"]
    with_media = has_media(task, field)
    if job.task != "predict" and (not with_media or task not in ("predict", job.task)):
        raise SetupError(f"input.uri was prepared for task: {task}, and this job is {job.task}.")
    if not stores.stat(f"{folders[0]}/{SUCCESS}"):
        _log.warning("Warning: `prepare` has not finished, so these are only its rows so far.")
    # Ids, slices and languages were settled by `prepare`, whatever fields this job still names.
    media = (job.input.media or field or MEDIA) if with_media else None
    update = {"prepared": True, "media": media}
    return job.model_copy(update={"input": job.input.model_copy(update=update)})


def unit_size(stores: Stores, job: Job, pool: Pool, sample: Sequence[Split]) -> UnitSize:
    """A manifest does not say how large its media are, so for `prepare` some are weighed."""
    size = UnitSize.choose(job, min(pool.max_workers, 4 * pool.min_workers + 4), bool(pool.gpus))
    if job.backend.type != "prepare" or not job.input.media or job.resources.unit_rows:
        return size

    def weigh(uri: str) -> int:
        with suppress(StoreError, SetupError):
            if file := stores.with_credentials(uri).with_attempts(3).stat(uris.redact(uri)):
                return file.size
        return 0

    each = max(_MEDIA_TO_WEIGH // len(sample), 1)
    named = [uri for split in sample for uri in media_uris(stores, job, split, each)]
    sizes = list(filter(None, thread_map(weigh, set(named))))
    if not sizes or job.input.prepared:
        return size
    # Slices of one recording share its bytes.
    rows = max(min(size.max_bytes * len(named) // sum(sizes), size.max_rows), 1)
    return replace(size, min_rows=min(size.min_rows, rows), max_rows=rows)


def _folder(name: str) -> str:
    is_parts = "*" in name or unit_of(uris.name(name))
    return uris.parent(name.partition("*")[0]) if is_parts else name


def _prepared(stores: Stores, folder: str) -> StoredJob | None:
    if uris.scheme(folder) in ("http", "https"):
        return None
    # The rights to a corpus need not cover a name that it does not have.
    with suppress(StoreError):
        stored_job = Output(stores, folder).read_job_file()
        if stored_job and stored_job.settings["backend.type"] == "prepare":
            return stored_job
    return None
