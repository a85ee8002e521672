"""The interface of a cloud batch service, and the types that pass through it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from shardwork.connectors.errors import RowError
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry

KEY = "shardwork_key"
"""The field that identifies a request in a staged line, where the service passes it through."""


class CloudJobSpec(NamedTuple):
    """The description of one cloud job to submit."""

    name: str
    folder: str
    """Its own prefix in the staging bucket."""
    inputs: Mapping[str, Sequence[str]]
    """Each object's URI, with the keys of the requests in it, in order."""
    lines: bool
    """Whether the objects are JSON Lines, instead of one request each."""
    content_type: str
    batch_size: int

    @property
    def output(self) -> str:
        return f"{self.folder}/out/"


class CloudJobStatus(NamedTuple):
    """The status of a cloud job."""

    state: str
    """The service's own name for the state."""
    ending: Literal["finished", "aborted", "cancelled"] | None = None
    """`finished` if it tried every row, though some may have failed."""
    reason: str = ""
    answered: int | None = None
    output: str | None = None
    """The output folder that the service reports."""
    is_inferred: bool = False
    """It rests on a job not being found, which one reply does not prove."""


class CloudResult(NamedTuple):
    """An answer or an error in a cloud job's output. An error that names no row has no key."""

    key: str | None
    answer: Any = None
    error: RowError | None = None


class TransientError(Exception):
    """A transient failure of a call to the service. The call may have taken effect."""


class UnreadOutput(Exception):
    """A cloud job may have written answers that could not be found, or matched to requests."""


class BatchService(Protocol):
    """A cloud batch service. Its calls raise TransientError, or FatalError when refused."""

    idempotent: bool
    """The service refuses a second job of the same name."""
    loses_whole_files: bool
    """A bad line fails its whole file, and not only its request."""

    def check(self) -> None:
        """Raise SetupError for what the service is sure to refuse."""

    def find(self, submission: CloudJobSpec) -> str | None:
        """The id of the job that was created for a submission, if there is one."""

    def submit(self, submission: CloudJobSpec, write: Callable[[str, bytes], None]) -> str:
        """Create a job and return its id. `write` stores any manifest that it needs."""

    def status(self, job: str) -> CloudJobStatus: ...

    def results(
        self, submission: CloudJobSpec, status: CloudJobStatus, stores: Stores
    ) -> Iterator[CloudResult]:
        """Read the output of a job that has ended.

        A request with no result has been lost. Where that is not sure, it raises UnreadOutput after
        the results that it has.
        """

    def how_to_cancel(self, job: str) -> str:
        """The shell command that cancels a job."""


def list_output(stores: Stores, folder: str) -> list[Entry]:
    """The files in a job's output. One listing may be short, so this is the union of two."""
    return list({entry.uri: entry for _ in range(2) for entry in stores.list(folder)}.values())
