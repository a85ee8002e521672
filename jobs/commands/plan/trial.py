"""Runs a sample through the real workers, and commits nothing."""

import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.parts import read_part
from shardwork.connectors.ratelimit.budget import SPENT
from shardwork.connectors.ratelimit.coordinator import Usage
from shardwork.jobs.executors.base import Executor
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import (
    Abort,
    InputChanged,
    PartialResult,
    RunContext,
    UnitResult,
    WorkItem,
    staged_result,
    usage_of,
)
from shardwork.jobs.output import deletion
from shardwork.jobs.output.format import RUNS
from shardwork.jobs.output.state import OutputFolder
from shardwork.jobs.worker.preprocess import preprocess

_ENOUGH_SECONDS = 3


@contextmanager
def scratch_object(output: OutputFolder) -> Iterator[str]:
    """An object in a folder where workers can stage. Making it proves the output to be writable."""
    stores = output.stores
    folder = output.own(f"{RUNS}{uuid.uuid4().hex}")
    folders_made = _folders_to_make(output) if uris.scheme(folder) == "file" else []
    try:
        try:
            stores.write(f"{folder}/draft", b"trial")
            deletion.replace_state_file(stores, f"{folder}/draft", f"{folder}/trial")
        except StoreError as error:
            raise FatalError(f"The output cannot be written. {error}") from error
        yield f"{folder}/trial"
    finally:
        with suppress(FatalError, StoreError):
            deletion.run_folder(stores.with_attempts(3), folder)
            deletion.empty_folders(stores, folders_made)


def _folders_to_make(output: OutputFolder) -> list[str]:
    folders = [output.own(RUNS), output.own("")]
    above = output.uri
    while not Path(above.removeprefix(uris.LOCAL) or "/").exists():
        folders.append(above)
        above = uris.parent(above)
    return folders


class Trial:
    """A run of the sample, with its rows and timings."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.tables: list[pa.Table] = []
        self.timed: list[UnitResult] = []
        """The results that tell the speed best."""
        self.usage = Usage()
        self.truncated = 0
        self.warnings: list[str] = []
        self.began = 0.0
        """When the first worker took its first row."""

    def run(
        self,
        executor: Executor,
        pool: Pool,
        sample: Sequence[WorkItem],
        units: Sequence[list[Split]],
    ) -> None:
        """Run the sample. One that is too quick to time is followed by some of these `units`."""
        results: list[UnitResult] = []
        sample_is_done = threading.Event()

        def seconds_of(some: Sequence[UnitResult]) -> float:
            return sum(result.timing.busy for result in some) / pool.initial_workers

        def work_items() -> Iterator[WorkItem]:
            yield from sample
            sample_is_done.wait()
            if seconds_of(results) < _ENOUGH_SECONDS / 3:
                for number, splits in enumerate(units):
                    yield WorkItem(f"unit-{number}", splits, sum(split.rows for split in splits))

        with closing(
            executor.run(self._context, work_items() if units else sample, pool)
        ) as outcomes:
            try:
                for outcome in outcomes:
                    self.usage = max(self.usage, usage_of(outcome))
                    if result := staged_result(outcome):
                        self.began = self.began or time.monotonic() - result.timing.total
                        results.append(result)
                    if not isinstance(outcome, UnitResult):
                        self._stop(outcome, has_rows=bool(results))
                        break
                    if len(results) >= len(sample):
                        sample_is_done.set()
                    if seconds_of(results[len(sample) :]) > _ENOUGH_SECONDS:
                        break
            finally:
                sample_is_done.set()
        self.timed = results[len(sample) :] or results
        self.truncated = sum(result.truncated for result in results[: len(sample)])
        stores = self._context.output.stores
        self.tables = [read_part(stores, result.staged) for result in results[: len(sample)]]

    def validate(self, sample: Sequence[WorkItem]) -> int:
        """Only preprocess the sample, for a batch service. Returns how many requests it makes."""
        count = 0
        for work in sample:
            shard = preprocess(self._context, work, None)
            durations = []
            for request in shard.items.take(range(len(shard.table))):
                durations.append(
                    request.measured.get("duration") if request and request.measured else None
                )
                if request:
                    count += len(request.chunks or ()) or 1
            column = pa.array(durations, pa.float64())
            self.tables.append(shard.table.append_column("duration", column))
        return count

    def _stop(self, outcome: PartialResult | InputChanged | Abort, *, has_rows: bool) -> None:
        """Raise FatalError, unless the sample has only used up its calls."""
        if isinstance(outcome, InputChanged):
            changed = f"{uris.display(outcome.uri)} changed while it was read."
            raise FatalError(outcome.reason or changed)
        budget = self._context.job.limits.max_requests
        is_spent = (budget and self.usage.requests >= budget) or outcome.message.startswith(SPENT)
        if not (has_rows and is_spent):
            raise FatalError(outcome.message)
        self.warnings.append(
            "The sample was cut short, since it had made the calls it was allowed."
        )
