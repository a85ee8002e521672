"""The exceptions that `shardwork.run` raises: one for each exit status."""

from typing import ClassVar

from shardwork.connectors.errors import FatalError, SetupError, StoreError
from shardwork.jobs.summary import Summary

EXPECTED = (SetupError, FatalError, StoreError)


class ShardworkError(Exception):
    """A run that did not end well. `summary` says how far it came."""

    exit_status: ClassVar[int]

    def __init__(self, message: str, summary: Summary | None = None) -> None:
        super().__init__(message)
        self.summary = (summary or Summary()).model_copy(update={"error": message})


class Stopped(ShardworkError):
    """The run stopped with work left. Running it again resumes."""

    exit_status = 1


class JobError(ShardworkError):
    """A mistake in the job, found before any work."""

    exit_status = 2


class TooManyFailures(ShardworkError):
    """More rows failed than `limits.max_failure_rate` allows."""

    exit_status = 3


def public_error(error: Exception, summary: Summary | None = None) -> ShardworkError:
    """One of the EXPECTED errors as a caller sees it."""
    return (JobError if isinstance(error, SetupError) else Stopped)(str(error), summary)
