"""The exceptions that `shardwork.run` raises: one for each exit status."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from shardwork.connectors.errors import FatalError, SetupError, StoreError, describe
from shardwork.jobs.summary import Summary

EXPECTED = (SetupError, FatalError, StoreError)
ENDINGS = (*EXPECTED, OSError, MemoryError)
"""What ends a command with a plain message: those, and whatever the system runs out of."""


class ShardworkError(Exception):
    """A run that did not end well. `summary` says how far it came."""

    exit_status: ClassVar[int]

    def __init__(self, message: str, summary: Summary | None = None) -> None:
        super().__init__(message)
        self.summary = (summary or Summary()).model_copy(update={"error": message})

    def _render_traceback_(self) -> list[str]:
        """What Jupyter shows. The frames would be Shardwork's own."""
        state = [self.summary.headline()] if self.summary.rows or self.summary.pending else []
        return [f"{type(self).__name__}: {self}", *state]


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
    """One of the ENDINGS as a caller sees it."""
    if not isinstance(error, EXPECTED):
        return Stopped(f"{describe(error)}. {_advice(error)}", summary)
    return (JobError if isinstance(error, SetupError) else Stopped)(str(error), summary)


@contextmanager
def public_errors() -> Iterator[None]:
    try:
        yield
    except ENDINGS as error:
        raise public_error(error) from None


def _advice(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Free some memory, and run again."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space, or set TMPDIR to a folder with more, and run again."
    return "Fix that, and run again."
