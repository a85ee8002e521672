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
from shardwork.jobs.executors.cluster import Crew
from shardwork.jobs.messages import Order, Outcomes, Receipt, Work
from shardwork.jobs.monitoring.progress import Progress
from shardwork.jobs.output.state import Snapshot
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.planning.pending import Retrying, limited
from shardwork.jobs.planning.planner import Planner

_SHORT_JOB_UNITS = 256


@dataclass(frozen=True)
class Options:
    limit: int | None = None
    overwrite: bool = False
    allow_change: bool = False
    retry: bool = False
    causes: Sequence[str] = ()

    def rows_allowed(self, snapshot: Snapshot) -> int | None:
        return None if self.limit is None else max(self.limit - snapshot.tally.rows, 0)


class Dispatch:
    def __init__(
        self, options: Options, writer: Writer, landing: Landing, progress: Progress
    ) -> None:
        self._options, self._writer = options, writer
        self._landing, self._progress = landing, progress

    def run(self, work: Work, agenda: Planner | Retrying, crew: Crew, batches: Batches) -> None:
        orders, allowed = agenda.orders(), self._options.rows_allowed(self._writer.snapshot)
        if allowed is not None:
            orders = limited(work, orders, allowed)
        # A short job is counted first, so that it starts no more workers than it has units.
        most = None if work.job.managed else _SHORT_JOB_UNITS if agenda.ended or allowed else 0
        first = list(islice(orders, most))
        is_all, rows = most is None or len(first) < most, sum(order.rows for order in first)
        if is_all and not first:
            return

        def planned() -> tuple[int, bool]:
            if allowed is not None and allowed <= agenda.rows and not is_all:
                return allowed, True
            return (rows, True) if is_all else (agenda.rows, agenda.ended)

        pool = crew.pool(len(first) if is_all else None)
        self._progress.begin(planned, pool)
        expected: dict[str, int] = {}

        def noted(order: Order) -> Order:
            expected[order.unit] = order.rows
            return order

        if work.job.managed:
            asked = self._options.retry, self._options.overwrite
            results = batches.run(crew.engine, work, list(map(noted, first)), pool, *asked)
        else:
            results = crew.engine.run(work, map(noted, chain(first, orders)), pool)
        self.land(work, results, expected)

    def land(self, work: Work, results: Outcomes, expected: dict[str, int]) -> None:
        """`expected` has the estimated rows of each unit."""
        self._writer.unmark()
        most = work.job.limits.max_failure_rate
        # A batch service has been paid for all its rows by now.
        may_stop = not (self._options.retry or work.job.managed)
        counting, processed = threading.Lock(), self._landing.processed

        def publish(receipt: Receipt, rows: int) -> None:
            self._writer.publish(receipt)
            with counting:
                processed.add(receipt.processed)
                self._progress.advance(receipt.processed, rows)

        # A batch is closed as soon as its last receipt has been taken.
        overlap = uris.scheme(work.output.uri) != "file" and not work.job.managed
        with Publishing(overlap) as publishing, closing(results):
            for receipt in self._landing.receipts(work, results):
                if receipt.unit in expected:
                    publishing.start(partial(publish, receipt, expected.pop(receipt.unit)))
                    if may_stop and processed.calls_for_a_stop(most):
                        return
