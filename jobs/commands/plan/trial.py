"""Runs sample orders through the real workers, and publishes nothing."""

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
from shardwork.connectors.ratelimit.coordinator import Usage
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import Abort, Executor, RunContext, UnitResult, WorkItem, unpacked
from shardwork.jobs.output.lease import clear_folder
from shardwork.jobs.output.state import RUNS, Output
from shardwork.jobs.worker.preprocess import encode

_ENOUGH_SECONDS = 3


@contextmanager
def scratch_folder(output: Output) -> Iterator[str]:
    """Where workers can stage. Making it proves that the output can be written, and changed."""
    stores, folder = output.stores, output.own(f"{RUNS}{uuid.uuid4().hex}")
    made = [output.own(RUNS), output.own("")] if uris.scheme(folder) == "file" else []
    above = output.uri
    while made and not Path(above.removeprefix(uris.LOCAL) or "/").exists():
        made.append(above)
        above = uris.parent(above)
    try:
        try:
            stores.write(f"{folder}/draft", b"trial")
            stores.move(f"{folder}/draft", f"{folder}/trial")
        except StoreError as error:
            raise FatalError(f"The output cannot be written. {error}") from error
        yield folder
    finally:
        with suppress(FatalError, StoreError):
            clear_folder(stores.with_attempts(3), folder)
            for empty in made:
                stores.delete(empty)


class Trial:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.tables: list[pa.Table] = []
        self.timed: list[UnitResult] = []
        """The receipts that tell the speed best."""
        self.usage, self.warnings = Usage(), list[str]()
        self.began = 0.0
        """When the first worker took its first row."""

    def run(
        self,
        executor: Executor,
        pool: Pool,
        sample: Sequence[WorkItem],
        units: Sequence[list[Split]],
    ) -> None:
        """A sample that is too quick to time is followed by some of these whole `units`."""
        receipts, sampled, context = list[UnitResult](), threading.Event(), self._context

        def busy(some: Sequence[UnitResult]) -> float:
            return sum(one.timing.busy for one in some) / pool.present

        def work_items() -> Iterator[WorkItem]:
            yield from sample
            sampled.wait()
            for number, splits in enumerate(units if busy(receipts) < _ENOUGH_SECONDS / 3 else ()):
                yield WorkItem(f"unit-{number}", splits, sum(split.rows for split in splits))

        with closing(executor.run(context, work_items() if units else sample, pool)) as results:
            try:
                for result in results:
                    self.usage = max(self.usage, result.usage)
                    if receipt := result.salvaged if isinstance(result, Abort) else result:
                        self.began = self.began or time.monotonic() - receipt.timing.total
                        receipts.append(receipt)
                    if isinstance(result, Abort):
                        self._halted(result, bool(receipts))
                        break
                    if len(receipts) >= len(sample):
                        sampled.set()
                    if busy(receipts[len(sample) :]) > _ENOUGH_SECONDS:
                        break
            finally:
                sampled.set()
        self.timed = receipts[len(sample) :] or receipts
        self.tables = [
            read_part(context.output.stores, one.staged) for one in receipts[: len(sample)]
        ]

    def validate(self, sample: Sequence[WorkItem]) -> int:
        """For a batch service, which is sent nothing. Gives the requests that these rows make."""
        requests = 0
        for work in sample:
            table = encode(self._context, work, None).table
            uploads = [item and unpacked(item) for item in table["item"].to_pylist()]
            seconds = [(one.known or {}).get("duration") if one else None for one in uploads]
            requests += sum(len(one.chunks or [None]) for one in uploads if one)
            table = table.drop_columns(["item", "effort"])
            self.tables.append(table.append_column("duration", pa.array(seconds, pa.float64())))
        return requests

    def _halted(self, halt: Abort, has_rows: bool) -> None:
        budget = self._context.job.limits.max_requests
        if halt.changed_file:
            raise FatalError(f"{uris.display(halt.changed_file)} changed while it was read.")
        if not (has_rows and budget and self.usage.requests >= budget):
            raise FatalError(halt.message)
        self.warnings.append(
            "The sample was cut short, since it had made the calls it was allowed."
        )
