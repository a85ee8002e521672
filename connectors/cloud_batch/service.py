"""What the driver asks of a batch service."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from shardwork.connectors.errors import RowError
from shardwork.connectors.stores.client import Stores

KEY = "shardwork_key"


class Submission(NamedTuple):
    """One cloud job."""

    name: str
    folder: str
    """Its own prefix in the staging bucket."""
    inputs: Mapping[str, Sequence[str]]
    """Each object's URI, with the keys of the requests in it, in order."""
    lines: bool
    """The objects are JSON Lines, and not one request each."""
    content_type: str
    batch_size: int

    @property
    def output(self) -> str:
        return f"{self.folder}/out/"


class Status(NamedTuple):
    state: str
    """In the service's own word."""
    ending: Literal["finished", "aborted", "cancelled"] | None = None
    """`finished` if it tried every row, though some may have failed."""
    reason: str = ""
    answered: int | None = None
    output: str | None = None
    """Where the service says that it wrote."""


class Found(NamedTuple):
    """An answer, or what the service says in its place. An error that names no row has no key."""

    key: str | None
    answer: Any = None
    error: RowError | None = None


class TransientError(Exception):
    """A call to the service failed in a way that may pass. It may have taken effect."""


class BatchService(Protocol):
    """Its calls raise Unsure, or FatalError where the service has said no."""

    idempotent: bool
    """The service refuses a second job of the same name."""
    loses_whole_files: bool
    """A bad line takes its file down, and not only its request."""

    def check(self) -> None:
        """Raise SetupError for what the service is sure to refuse."""

    def find(self, submission: Submission) -> str | None:
        """The id of the job that was made for it, if there is one."""

    def submit(self, submission: Submission, write: Callable[[str, bytes], None]) -> str: ...

    def status(self, job: str) -> Status: ...

    def results(
        self, submission: Submission, status: Status, stores: Stores
    ) -> Iterator[Found]: ...

    def how_to_cancel(self, job: str) -> str: ...
