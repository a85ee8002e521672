"""The errors that every layer raises, by what has failed: a row, the run or its setup."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Cause = Literal[
    "missing",
    "denied",
    "archived",
    "unavailable",
    "corrupt",
    "invalid_record",
    "too_large",
    "model_error",
    "worker_crash",
    "timeout",
    "rejected",
    "bad_response",
]


class RowError(Exception):
    """An error that fails one row. The row is written with its cause."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(cause, message)
        self.cause: Cause = cause
        self.message = message

    def __str__(self) -> str:
        return self.message


class StoreError(RowError):
    """A failed request for one object in a store. The cause `unavailable` is transient."""


class UserCodeError(RowError):
    """An exception from a model or a step. The row may not be its cause."""


class FatalError(Exception):
    """An error with which no row can succeed. The run stops, and its rows stay pending."""


class SetupError(Exception):
    """A mistake in the job or the installation, with which no work can start."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{purpose} needs Shardwork's '{extra}' extra ({error.name} is not installed). "
            f'In a checkout of Shardwork, run: pip install ".[{extra}]"'
        ) from error


def describe(error: BaseException) -> str:
    """The type and text of an error from code that is not ours."""
    try:
        text = str(error)
    except (Exception, SystemExit):
        text = "(its __str__ failed)"
    return f"{type(error).__name__}: {text}".removesuffix(": ")
