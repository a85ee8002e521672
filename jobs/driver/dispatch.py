"""Hands a run's orders to the workers, and publishes what comes back."""

import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from shardwork.connectors import uris
from shardwork.jobs.cloud_batch.executor import Batches
from shardwork.jobs.driver.committer import Landing
from shardwork.jobs.driver.publishing import Publishing
from shardwork.jobs.executors.cluster import ClusterSetup
from shardwork.jobs.messages import Outcomes, RunContext, UnitResult, WorkItem
from shardwork.jobs.monitoring.progress import Progress
from shardwork.jobs.output.state import OutputState
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.planning.pending import Retrying, limited
from shardwork.jobs.planning.planner import Planner

_SHORT_JOB_UNITS = 256


@dataclass(frozen=True)
class RunOptions:
    limit: int | None = None
    overwrite: bool = False
    allow_change: bool = False
    retry: bool = False
    causes: Sequence[str] = ()

    def rows_allowed(self, state: OutputState) -> int | None:
        return None if self.limit is None else max(self.limit - state.counts.rows, 0)


class Dispatch:
    def __init__(
        self, options: RunOptions, writer: Writer, landing: Landing, progress: Progress
    ) -> None:
        self._options, self._writer = options, writer
        self._landing, self._progress = landing, progress

    def run(
        self,
        context: RunContext,
        agenda: Planner | Retrying,
        cluster: ClusterSetup,
        batches: Batches,
    ) -> None:
        work_items, allowed = agenda.work_items(), self._options.rows_allowed(self._writer.state)
        if allowed is not None:
            work_items = limited(context, work_items, allowed)
        # A short job is counted first, so that it starts no more workers than it has units.
        most = None if context.job.managed else _SHORT_JOB_UNITS if agenda.ended or allowed else 0
        first = list(islice(work_items, most))
        is_all, rows = most is None or len(first) < most, sum(work.rows for work in first)
        if is_all and not first:
            return

        def planned() -> tuple[int, bool]:
            if allowed is not None and allowed <= agenda.rows and not is_all:
                return allowed, True
            return (rows, True) if is_all else (agenda.rows, agenda.ended)

        pool = cluster.pool(len(first) if is_all else None)
        self._progress.begin(planned, pool)
        expected: dict[str, int] = {}

        def noted(work: WorkItem) -> WorkItem:
            expected[work.unit] = work.rows
            return work

        if context.job.managed:
            asked = self._options.retry, self._options.overwrite
            results = batches.run(cluster.executor, context, list(map(noted, first)), pool, *asked)
        else:
            results = cluster.executor.run(context, map(noted, chain(first, work_items)), pool)
        self.land(context, results, expected)

    def land(self, context: RunContext, results: Outcomes, expected: dict[str, int]) -> None:
        """`expected` has the estimated rows of each unit."""
        self._writer.unmark()
        most = context.job.limits.max_failure_rate
        # A batch service has been paid for all its rows by now.
        may_stop = not (self._options.retry or context.job.managed)
        counting, processed = threading.Lock(), self._landing.processed

        def publish(receipt: UnitResult, rows: int) -> None:
            self._writer.publish(receipt)
            with counting:
                processed.add(receipt.processed)
                self._progress.advance(receipt.processed, rows)

        # A batch is closed as soon as its last receipt has been taken.
        overlap = uris.scheme(context.output.uri) != "file" and not context.job.managed
        with Publishing(overlap) as publishing, closing(results):
            for receipt in self._landing.receipts(context, results):
                if receipt.unit in expected:
                    publishing.start(partial(publish, receipt, expected.pop(receipt.unit)))
                    if may_stop and processed.calls_for_a_stop(most):
                        return
