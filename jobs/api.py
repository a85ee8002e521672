"""The Python entry point."""

import os
from collections.abc import Mapping
from typing import Any

from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import build_job, expand, read_job
from shardwork.jobs.errors import ENDINGS, JobError, public_error
from shardwork.jobs.summary import Summary


def run(
    job: str | os.PathLike[str] | Mapping[str, Any] | Job,
    *,
    limit: int | None = None,
    overwrite: bool = False,
    allow_change: bool = False,
) -> Summary:
    """Run or resume a job, given as the path or URL of a job file, a mapping, or a `Job`.

    Raises `Stopped`, `JobError` or `TooManyFailures` where the command exits 1, 2 or 3.
    """
    if limit is not None and limit < 1:
        raise JobError("limit must be at least 1.")
    try:
        if isinstance(job, Mapping):
            job = build_job(expand(job, "job"))
        elif not isinstance(job, Job):
            job = read_job(os.fspath(job))

        from shardwork.jobs.driver.options import RunOptions
        from shardwork.jobs.driver.run import execute

        return execute(job, RunOptions(limit=limit, overwrite=overwrite, allow_change=allow_change))
    except ENDINGS as error:
        raise public_error(error) from None
