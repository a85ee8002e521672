"""Recognises an input that is the output of `prepare`."""

import logging
from contextlib import suppress
from functools import partial

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.parts import MEDIA, SUCCESS, unit_of
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.threads import thread_map
from shardwork.jobs.config.job import Job, task_of
from shardwork.jobs.output.format import StoredJob
from shardwork.jobs.output.state import OutputFolder

_log = logging.getLogger(__name__)


def with_prepared_input(stores: Stores, job: Job) -> Job:
    """The job, marked if its input is the output of `prepare`."""
    if job.input.output:
        return job
    folders = list(dict.fromkeys(_folder(uris.redact(uri)) for uri in job.input.uri))
    found = list(filter(None, thread_map(partial(_prepare_job, stores), folders)))
    if not found:
        if job.input.prepared:
            raise SetupError("input.prepared is set, but input.uri is not the output of `prepare`.")
        return job
    if len(folders) > 1:
        raise SetupError(
            "input.uri: the output of `prepare` must be a job's only input, since another could "
            "hold the same rows. Prepare them together, or run them into separate outputs."
        )
    prepared_for = found[0].task
    media_field = found[0].settings["input.media"]
    has_media = prepared_for.has_media(media_field)
    wanted = task_of(job).media
    # A record's media has not been decoded, so it may be of any kind.
    is_same_kind = prepared_for.media.is_record or prepared_for.media == wanted
    if not wanted.is_record and not (has_media and is_same_kind):
        raise SetupError(
            f"input.uri was prepared for task: {prepared_for.name}, and this job is {job.task}."
        )
    if not stores.stat(f"{folders[0]}/{SUCCESS}"):
        _log.warning("Warning: `prepare` has not finished, so these are only its rows so far.")
    # Ids, slices and languages were fixed by `prepare`, whatever fields this job still names.
    media = (job.input.media or media_field or MEDIA) if has_media else None
    if job.input.kind and not job.input.media:
        media = None
    # It has also extracted the audio track, if one was named.
    extracted = found[0].settings.get("input.audio_track")
    track = job.input.audio_track
    if extracted is not None and track not in (None, extracted):
        raise SetupError(f"input.audio_track: the input was prepared with track {extracted} alone.")
    track = track if extracted is None else None
    input = job.input.model_copy(update={"prepared": True, "media": media, "audio_track": track})
    return job.model_copy(update={"input": input})


def _folder(name: str) -> str:
    names_parts = "*" in name or unit_of(uris.name(name))
    return uris.parent(name.partition("*")[0]) if names_parts else name


def _prepare_job(stores: Stores, folder: str) -> StoredJob | None:
    """The stored job of a folder that `prepare` wrote."""
    if uris.scheme(folder) in ("http", "https"):
        return None
    # The permissions on a corpus need not cover a name that it does not have.
    with suppress(StoreError):
        stored_job = OutputFolder(stores, folder).read_job_file()
        if stored_job and stored_job.is_prepared:
            return stored_job
    return None
