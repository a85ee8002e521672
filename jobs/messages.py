"""What passes between the driver and the workers."""

import pickle
import sys
import traceback
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import pyarrow as pa

from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.jsonl import parse_line
from shardwork.connectors.ratelimit.coordinator import Quota, Usage
from shardwork.connectors.secrets import find, scrub
from shardwork.connectors.text import storable
from shardwork.inference.backends.base import Backend
from shardwork.inference.tasks.base import Preprocessor
from shardwork.jobs.config.job import Job
from shardwork.jobs.executors.sizing import InsufficientResources, Node, Pool
from shardwork.jobs.monitoring.timing import Timing
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.state import Output
from shardwork.jobs.worker.backends import backend_for

if TYPE_CHECKING:
    from shardwork.jobs.executors.requirements import NodeRequirements

_MESSAGE_LENGTH = 1000


@dataclass(frozen=True)
class RunContext:
    """What all the units of one run share."""

    job: Job
    output: Output
    schema: pa.Schema
    commit: str | None
    folder: str
    """The driver's current directory."""
    staging: str
    claim: str
    """While this object exists, the run is alive."""
    witnesses: list[Split]
    """Pieces from all over the corpus, to tell one bad object from a failing store."""
    has_success: bool
    """Whether the output already holds a success."""
    cloud_folder: str | None = None
    """For a batch service: where the workers stage its requests."""
    needs: "NodeRequirements | None" = None
    """Where there may be other nodes."""

    @property
    def task(self) -> Preprocessor:
        return self.backend.task(self.job.limits, self.commit)

    @property
    def backend(self) -> Backend:
        return backend_for(self.job, self.output.stores, self.folder)

    @property
    def quota(self) -> Quota:
        if not (endpoint := self.job.endpoint):
            return Quota()
        return Quota(*endpoint.ceilings, self.job.limits.max_requests, self.has_success)

    @cached_property
    def secrets(self) -> list[str]:
        return list(find(self.job.model_dump()))

    def message(self, error: object) -> str:
        return storable(scrub(str(error), self.secrets))[:_MESSAGE_LENGTH]

    def log_traceback(self) -> None:
        """For an error in the user's code: a worker's stderr goes to the run's log."""
        print(scrub(traceback.format_exc(), self.secrets), file=sys.stderr)


@dataclass(frozen=True)
class WorkItem:
    """What to do with one unit in this run."""

    unit: str
    splits: list[Split]
    rows: int
    """About how many rows that is."""
    has_part: bool = False
    """The unit's part exists. Its rows are carried over, and not run again."""
    redo: frozenset[str] = frozenset()
    """For a retry: the sources of the failed rows to replace."""
    take: int | None = None
    """The most rows to run."""
    is_complete: bool = True
    """Whether the part will hold all of the unit's rows, unless `take` cuts it short."""


@dataclass(frozen=True)
class Shard:
    work: WorkItem
    table: pa.Table
    """The columns that come from the input, then each good row's `item` and `effort`."""
    seconds: float = 0
    unpacked: list[Any] | None = None
    """The items, where the process that made the shard still has them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.work, self.table, self.seconds)


def unpacked(item: bytes) -> Any:
    """An item is a pickle, or a record's own line of JSON."""
    return pickle.loads(item) if item.startswith(pickle.PROTO) else parse_line(item)


@dataclass(frozen=True)
class UnitResult:
    unit: str
    staged: str
    is_complete: bool
    part: RowCounts
    processed: RowCounts
    usage: Usage = field(default_factory=Usage)
    timing: Timing = field(default_factory=Timing)
    encoding: float = 0
    """Seconds that the unit spent in another process."""


class Abort(NamedTuple):
    """Why a unit has no part, or not all of it."""

    message: str
    changed_file: str | None = None
    """Set where only this file's units are lost, and the others can go on."""
    unit: str | None = None
    """Set where every worker has been told, and is ending its units as this one was ended."""
    salvaged: UnitResult | None = None
    """The rows that were done by then."""
    usage: Usage = Usage()


Outcomes = Generator[UnitResult | Abort, None, None]


class Executor(Protocol):
    """Runs orders somewhere, and runs again those whose worker dies."""

    can_grow: bool
    starved: float
    """The share of the last run's time in which it had room for an order, and none was ready."""

    def nodes(self) -> list[Node]: ...

    def wait_for_room(
        self, short: Callable[[], InsufficientResources | None], outage_timeout: float
    ) -> None: ...

    def probe(self, needs: "NodeRequirements") -> None: ...

    def run(self, context: RunContext, work_items: Iterable[WorkItem], pool: Pool) -> Outcomes:
        """One result per order, as they finish. Closing the generator stops the workers."""
