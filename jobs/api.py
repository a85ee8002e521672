"""The Python entry points that run a job."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import build_job, expand, read_job, read_settings, with_setting
from shardwork.jobs.errors import JobError, public_errors
from shardwork.jobs.summary import Summary

if TYPE_CHECKING:
    from shardwork.jobs.commands.plan.estimate import Estimate

GivenJob = str | os.PathLike[str] | Mapping[str, Any] | Job


def run(
    job: GivenJob,
    *,
    input: object = None,
    limit: int | None = None,
    overwrite: bool = False,
    allow_change: bool = False,
) -> Summary:
    """Run or resume a job, given as the path or URL of a job file, a mapping, or a `Job`.

    `input` takes the place of `input.uri`: a pandas or Polars DataFrame, an Arrow table, a Ray
    Dataset or a list of dicts.

    Raises `Stopped`, `JobError` or `TooManyFailures` where the command exits 1, 2 or 3.
    """
    if limit is not None and limit < 1:
        raise JobError("limit must be at least 1.")
    with public_errors(), _loaded(job, input, overwrite=overwrite) as (loaded, replaces):
        from shardwork.jobs.driver.options import RunOptions
        from shardwork.jobs.driver.run import execute

        return execute(loaded, RunOptions(limit, overwrite or replaces, allow_change))


def plan(
    job: GivenJob,
    *,
    input: object = None,
    sample: int = 32,
    price_per_hour: float | None = None,
    price_per_request: float | None = None,
    allow_change: bool = False,
) -> "Estimate":
    """Check a job, try a sample, and estimate its failures, time and cost. It writes no row."""
    from shardwork.jobs.commands.plan.estimate import EstimateOptions, estimate

    if sample < 1:
        raise JobError("sample must be at least 1.")
    with public_errors(), _loaded(job, input, overwrite=False) as (loaded, replaces):
        prices = price_per_hour, price_per_request
        return estimate(loaded, EstimateOptions(sample, *prices, allow_change, replaces))


def retry(job: GivenJob, *, causes: Sequence[str] = (), allow_change: bool = False) -> Summary:
    """Run failed rows again: all, or those with these causes. `job` may also be an output.

    A job that was run on a frame needs no input. Raises as `run` does.
    """
    from shardwork.jobs.commands.status import checked_causes, is_job_file, job_to_retry
    from shardwork.jobs.driver.frames import with_earlier_frame
    from shardwork.jobs.driver.options import RunOptions
    from shardwork.jobs.driver.run import execute

    with public_errors():
        options = RunOptions(allow_change=allow_change, retry=True, causes=checked_causes(causes))
        if isinstance(job, str | os.PathLike):
            if not is_job_file(os.fspath(job)):
                return execute(job_to_retry(os.fspath(job), ()), options)
            job = read_settings(os.fspath(job))
        given = job.get("input") if isinstance(job, Mapping) else "files"
        if given is None or (isinstance(given, Mapping) and not {"uri", "output"} & given.keys()):
            return execute(with_earlier_frame(_for_a_frame(job)), options)
        return execute(_job(job), options)


@contextmanager
def _loaded(job: GivenJob, frame: object, *, overwrite: bool) -> Iterator[tuple[Job, bool]]:
    """The job, and whether its frame replaces the rows of another."""
    if frame is None:
        yield _job(job), False
        return
    from shardwork.jobs.driver.frames import stored_frame

    with stored_frame(_for_a_frame(job), frame, overwrite=overwrite) as stored:
        yield stored


def _job(job: GivenJob) -> Job:
    if isinstance(job, Mapping):
        return build_job(expand(job, "job"))
    return job if isinstance(job, Job) else read_job(os.fspath(job))


def _for_a_frame(job: GivenJob) -> Job:
    """The job, whatever files it names or lacks."""
    if isinstance(job, Job):
        return job
    settings = job if isinstance(job, Mapping) else read_settings(os.fspath(job))
    settings = with_setting(with_setting(settings, "input.uri", "frame"), "input.output", None)
    return _job(settings)
