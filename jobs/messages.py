"""What passes between the driver and the workers."""

import os
import sys
import traceback
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from shardwork.connectors.formats.base import Split
from shardwork.connectors.ratelimit.coordinator import Quota, Usage
from shardwork.connectors.secrets import find, scrub
from shardwork.connectors.text import storable
from shardwork.inference.backends.base import Backend
from shardwork.inference.steps.base import StepPins
from shardwork.inference.steps.chain import Steps
from shardwork.jobs.config.job import Job, build_backend, build_steps
from shardwork.jobs.monitoring.timing import Timing
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.ledger import StoredLedger
from shardwork.jobs.output.state import OutputFolder

_MAX_MESSAGE_LENGTH = 1000


@dataclass(frozen=True)
class RunContext:
    """What all the units of one run share."""

    job: Job
    output: OutputFolder
    schema: pa.Schema
    full_schema: pa.Schema
    """With the columns that are dropped."""
    pin: str | None
    """The model's hub commit."""
    step_pins: StepPins
    folder: str
    """The driver's current directory."""
    staging: str
    """Where workers put parts, for the driver to commit."""
    claim: str
    """While this object exists, the run is alive."""
    probe_splits: list[Split]
    """Splits from all over the corpus, to tell one bad object from a failing store."""
    has_success: bool
    """Whether the output held a success when the run began."""
    ledger_folder: str
    input_schema: pa.Schema | None = None
    """For a backend that takes record batches: the fields that it reads."""
    cloud_folder: str | None = None
    """For a batch service: where the workers stage its requests."""
    checkpoint_key: bytes = field(default_factory=partial(os.urandom, 32), repr=False)
    """It is never stored, so a checkpoint cannot be read once the run has ended."""

    @property
    def backend(self) -> Backend[Any]:
        return build_backend(self.job, self.output.stores, self.folder)

    @property
    def steps(self) -> Steps:
        return build_steps(self.job, self.output.stores, self.folder, self.step_pins)

    @property
    def takes_records(self) -> bool:
        """Whether records go to the backend as they are read, with no preprocessing."""
        return self.backend.profile.takes_records and not self.job.input.prepared

    @property
    def ledger(self) -> StoredLedger:
        return StoredLedger(self.output.own_stores, self.ledger_folder)

    @property
    def quota(self) -> Quota:
        """The limits that this run's calls share."""
        quota = self.backend.profile.quota or Quota()
        limits = self.job.limits
        return quota._replace(
            budget=limits.max_requests,
            has_success=self.has_success,
            fail_fast=limits.fail_fast,
            max_cost=limits.max_cost,
            ledger=self.ledger if quota.is_metered else None,
        )

    @cached_property
    def secrets(self) -> list[str]:
        return list(find(self.job.model_dump()))

    def message(self, error: object) -> str:
        """An error as it may be stored and shown: short, and without secrets."""
        return storable(scrub(str(error), self.secrets))[:_MAX_MESSAGE_LENGTH]

    def log_traceback(self) -> None:
        """Log the error being handled. A worker's stderr goes to the run's log."""
        print(scrub(traceback.format_exc(), self.secrets), file=sys.stderr)


@dataclass(frozen=True)
class WorkItem:
    """What to do with one unit in this run: all of it, some of its rows, or its failed ones."""

    unit: str
    splits: list[Split]
    rows: int
    """About how many rows that is."""
    has_part: bool = False
    """The unit's part exists. Its rows are carried over, and not run again."""
    redo: frozenset[str] = frozenset()
    """For a retry: the sources of the failed rows to replace."""
    limit: int | None = None
    """The maximum number of rows to run."""
    is_complete: bool = True
    """Whether the part will hold all of the unit's rows, unless `limit` stops it early."""
    is_awaited: bool = False
    """The planner waits for its outcome, so it must not wait for later work items."""
    gone: frozenset[str] = frozenset()
    """Those of its files that the listing lacks. Their rows are `missing`."""
    is_control: bool = False
    """It is read only for a control row, so a file that cannot be read is not waited for."""
    earlier_sources: Mapping[str, str] = field(default_factory=dict)
    """For a retry of records that have moved: the source that each has in the part."""


class ItemStore(Protocol):
    """A shard's items. `worker/items.py` has the kinds."""

    def take(self, rows: Sequence[int], fresh: bool = False) -> Any:
        """Some rows' items, as the backend takes a batch."""


@dataclass(frozen=True)
class Shard:
    """A unit after validation and preprocessing. A bad row is in it with its cause.

    It is serialised only if it goes to another process.
    """

    work: WorkItem
    table: pa.Table
    """The columns that come from the input."""
    items: ItemStore
    sort_keys: np.ndarray | None = None
    seconds: float = 0
    decoded_bytes: int = 0
    """The size of its media once decoded, where the preprocessor tells."""
    spilled: Sequence[str] = ()
    """The objects that hold what it could not."""
    truncated: Sequence[int] = ()
    """The rows whose items hold only their start."""


@dataclass(frozen=True)
class UnitResult:
    """A part that a worker has staged."""

    unit: str
    staged: str
    """Its URI."""
    is_complete: bool
    part: RowCounts
    """All its rows."""
    processed: RowCounts
    """Those of them that were run now."""
    usage: Usage = field(default_factory=Usage)
    timing: Timing = field(default_factory=Timing)
    preprocessing: float = 0
    """Seconds that the unit spent in another process."""
    decoded_bytes: int = 0
    file_bytes: int = 0
    """The size of its media once decoded and, if its rows are files, as stored."""
    spilled: Sequence[str] = ()
    """The objects in the run's folder that are of no use once it is committed."""
    truncated: int = 0


@dataclass(frozen=True)
class PartialResult:
    """A unit that ended early, as all running ones do, because the whole run is stopping."""

    unit: str
    message: str
    result: UnitResult | None
    """The rows that were done by then."""
    usage: Usage


@dataclass(frozen=True)
class InputChanged:
    """A record file is not there as it was planned. The other files' units go on."""

    unit: str
    uri: str
    reason: str = ""
    """Why it cannot be read. Empty if it has another version."""


@dataclass(frozen=True)
class Abort:
    """No row can succeed, and the run stops at once."""

    message: str


UnitOutcome = UnitResult | PartialResult | InputChanged | Abort
Outcomes = Generator[UnitOutcome, None, None]


def staged_result(outcome: UnitOutcome) -> UnitResult | None:
    """The part that an outcome brings, if it brings one."""
    if isinstance(outcome, PartialResult):
        return outcome.result
    return outcome if isinstance(outcome, UnitResult) else None


def usage_of(outcome: UnitOutcome) -> Usage:
    return outcome.usage if isinstance(outcome, UnitResult | PartialResult) else Usage()
