"""One call of `run` or `retry`, from the listing to the summary."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace

from shardwork.connectors import secrets, uris
from shardwork.connectors.errors import SetupError
from shardwork.connectors.listing import Listing
from shardwork.connectors.records import Piece
from shardwork.connectors.stores import Stores
from shardwork.jobs import corpus, endings
from shardwork.jobs.changes import Changes, compare
from shardwork.jobs.checks import Findings, check, reread
from shardwork.jobs.commits import Writer
from shardwork.jobs.cutting import UnitSize
from shardwork.jobs.errors import EXPECTED, ShardworkError, Stopped, public_error
from shardwork.jobs.landing import Landing, limited_by
from shardwork.jobs.lease import Lease
from shardwork.jobs.managed.batches import Batches
from shardwork.jobs.managed.ledger import Batch
from shardwork.jobs.orders import limited, pending_orders, retry_orders
from shardwork.jobs.output import Output, Snapshot
from shardwork.jobs.plan import Segment
from shardwork.jobs.progress import Progress
from shardwork.jobs.resources import Pool, choose_pool, for_calling
from shardwork.jobs.spec import Job
from shardwork.jobs.state import Settled, State, anchored
from shardwork.jobs.summary import Summary
from shardwork.jobs.tally import Tally
from shardwork.jobs.terminal import Terminal
from shardwork.jobs.work import Engine, Order, Outcomes, Work

_WITNESSES = 8

_log = logging.getLogger(__name__)

StartEngine = Callable[[Terminal], AbstractContextManager[Engine]]


@dataclass(frozen=True)
class Options:
    limit: int | None = None
    overwrite: bool = False
    allow_change: bool = False
    retry: bool = False
    causes: Sequence[str] = ()


def _start_ray(terminal: Terminal) -> AbstractContextManager[Engine]:
    from shardwork.jobs.cluster import ray_engine

    return ray_engine(terminal)


def execute(
    job: Job, options: Options, terminal: Terminal | None = None, start: StartEngine = _start_ray
) -> Summary:
    """Returns the summary, or raises the ShardworkError for the exit status."""
    try:
        run = _Run(anchored(job), options, terminal or Terminal(), start)
    except EXPECTED as error:
        raise public_error(error) from None
    try:
        with ExitStack() as stack:
            summary, ending = run.carry_out(stack)
    except KeyboardInterrupt:
        raise Stopped("Interrupted.", run.summary()) from None
    except EXPECTED as error:
        raise public_error(error, run.summary()) from None
    if ending:
        ending.summary = summary
        raise ending
    return summary


class _Run:
    def __init__(self, job: Job, options: Options, terminal: Terminal, start: StartEngine) -> None:
        self._job, self._options, self._terminal, self._start = job, options, terminal, start
        places = [*job.input.uri, job.output, getattr(job.backend, "model", "")]
        private = tuple(place for place in places if uris.secrets(place))
        self._stores = Stores(job.limits.outage_timeout, private)
        self._output = Output(self._stores, uris.public(job.output))
        self._began = time.monotonic()
        self._progress = Progress(terminal.stream)
        self._writer: Writer | None = None
        self._listing = Listing()
        self._changes = Changes()
        self._landing = Landing()
        self._processed = Tally()
        self._warnings: list[str] = []
        self._held_back = False

    def carry_out(self, stack: ExitStack) -> tuple[Summary, ShardworkError | None]:
        stack.enter_context(self._progress)
        if self._options.retry:
            self._output.require_state()
        else:
            self._progress.stage("Listing the input")
            self._listing = corpus.list_job(self._stores, self._job)
        self._output.refuse_strangers()
        lease = stack.enter_context(Lease(self._output))
        writer = Writer(self._output, lease)
        batches = Batches(self._output, writer, self._progress.stage)
        if (batch := batches.left_open()) and self._options.overwrite:
            if batches.is_repeat(batch, self._job, self._listing.folders):
                self._options = replace(self._options, overwrite=False)
            else:
                batches.refuse_running(batch, self._job)
        if not self._options.overwrite:
            writer.open()
            self._writer = writer
        if batch and not self._options.overwrite:
            self._collect(batches, batch, writer, lease)
            # Rows that have just been retried are not paid for a third time.
            if batch.retry and self._options.retry:
                return self._finish(writer)
        if self._options.retry and not writer.snapshot.plan.units:
            raise SetupError("There is nothing to retry: the output has no rows. Run the job.")
        # While no part exists there is nothing to keep to.
        afresh = not (writer.snapshot.parts or self._options.retry)
        before = Snapshot() if afresh else writer.snapshot
        settled = Settled(self._job, before.state, self._listing.folders)
        settled.refuse_differences(self._options.allow_change)
        self._job = settled.job

        # Every check comes before the first change, so a mistake costs nothing.
        orders = self._compare(before)
        new = self._changes.new
        has_work = bool(new or orders)
        if before.state and not (has_work or settled.differences):
            findings = Findings(settled.state(before.state.columns, before.state.commit))
        else:
            self._progress.stage("Checking the job")
            findings = check(self._stores, settled, new)
        state, memory, warnings, backend = findings
        if backend:
            self._job = self._job.model_copy(update={"backend": backend})
        self._warnings = [*warnings, *self._changes.warnings]
        for warning in self._warnings:
            _log.warning("Warning: %s", warning)
        units: list[list[Piece]] = []
        if has_work:
            self._progress.stage("Starting Ray")
            engine = stack.enter_context(self._start(self._terminal))
            pool = self._pool(engine, memory)
            self._progress.stage("Planning")
            size = UnitSize.choose(self._job, pool.most, bool(pool.gpus))
            units = corpus.cut_units(self._stores, self._job, new, size, self._listing)

        if batch and self._options.overwrite:
            batches.discard(batch)
        if afresh:
            writer.clear()
        self._writer = writer
        writer.store_state(state)
        changes = self._changes
        writer.extend_plan(Segment(changes.dropped, changes.accepted, before.plan.named(units)))
        if has_work:
            work = self._work(state, writer.snapshot, lease)
            if not self._options.retry:
                orders = self._pending(writer.snapshot)
            if (allowed := self._rows_allowed(writer.snapshot)) is not None:
                orders = list(limited(work, orders, allowed))
            if orders:
                pool = self._pool(engine, memory, len(orders))
                self._progress.begin(sum(order.rows for order in orders), pool)
                if self._job.managed:
                    asked = self._options.retry, self._options.overwrite
                    results = batches.run(engine, work, orders, pool, *asked)
                else:
                    results = engine.run(work, orders, pool)
                self._land(work, results, {order.unit: order.rows for order in orders}, writer)

        return self._finish(writer)

    def _collect(self, batches: Batches, batch: Batch, writer: Writer, lease: Lease) -> None:
        """A cloud job that an earlier run has paid for comes before anything else."""
        earlier = writer.snapshot.state
        assert earlier
        settled = Settled(self._job, earlier, self._listing.folders)
        batches.refuse_differences(batch, settled, self._options.allow_change)
        state = reread(self._stores, settled, landed=bool(writer.snapshot.parts))
        writer.store_state(state)
        work = replace(self._work(state, writer.snapshot, lease), job=settled.job)
        self._land(work, batches.finish(work, batch), dict.fromkeys(batch.units, 0), writer)

    def _finish(self, writer: Writer) -> tuple[Summary, ShardworkError | None]:
        job, snapshot = self._job, writer.snapshot
        can_keep = not self._options.retry and job.input.on_change != "keep"
        ending = endings.for_changes(
            self._landing.changed_files, self._changes.blocked, can_keep
        ) or endings.for_failures(self._processed, snapshot.tally, job.limits.max_failure_rate)
        summary = self.summary()
        summary.complete = snapshot.all_done and not self._held_back
        summary.error = str(ending) if ending else None
        writer.finish(summary)
        return summary, ending

    def summary(self) -> Summary:
        snapshot = self._writer.snapshot if self._writer else Snapshot()
        if not self._writer:
            with suppress(*EXPECTED):
                snapshot = Output(self._stores.hasty(1), self._output.uri).load()
        changes, usage = self._changes, self._landing.usage
        details = {
            "processed": self._processed.rows,
            "seconds": round(time.monotonic() - self._began, 2),
            "passed_over": dict(self._listing.passed_over),
            "changed": [
                uris.shown(uri) for uri in sorted({*changes.changed, *self._landing.changed_files})
            ],
            "removed": [uris.shown(uri) for uri in sorted(changes.removed)],
            "warnings": self._warnings,
            "requests": usage.requests,
            "throttled": usage.throttled,
            "limited_by": limited_by(self._job, usage),
            "log": self._terminal.log_in_use,
        }
        return snapshot.summary(self._output.uri).model_copy(update=details)

    def _compare(self, before: Snapshot) -> list[Order]:
        """Find what has changed in the corpus, and the orders that need no new units."""
        if self._options.retry:
            orders, self._changes = retry_orders(self._output, before, self._options.causes)
            return orders
        self._changes = compare(
            before.plan,
            before.done,
            self._listing,
            self._job.input.on_change,
            lambda files: self._output.files_with_rows(before, files),
        )
        if self._rows_allowed(before) == 0:
            # The output is full, so nothing is planned, and no row makes way for another.
            self._held_back = bool(self._changes.new)
            self._changes = replace(self._changes, new=[], dropped=[])
            return []
        plan = before.plan.extended([Segment(self._changes.dropped)])
        return self._pending(replace(before, plan=plan))

    def _pending(self, snapshot: Snapshot) -> list[Order]:
        return pending_orders(snapshot, self._changes.outside.union(self._changes.blocked))

    def _rows_allowed(self, snapshot: Snapshot) -> int | None:
        limit = self._options.limit
        return None if limit is None else max(limit - snapshot.tally.rows, 0)

    def _pool(self, engine: Engine, memory: int, units: int | None = None) -> Pool:
        nodes, wanted = engine.nodes(), self._job.resources
        if (endpoint := self._job.endpoint) or self._job.managed:
            wanted = for_calling(nodes, wanted, endpoint.ceilings[1] if endpoint else math.inf)
        return choose_pool(nodes, wanted, memory, engine.private, units)

    def _work(self, state: State, snapshot: Snapshot, lease: Lease) -> Work:
        pieces = [piece for unit in snapshot.plan.units.values() for piece in unit]
        tally = snapshot.tally
        return Work(
            job=self._job,
            output=self._output,
            schema=state.columns,
            commit=state.commit,
            folder=os.getcwd(),
            staging=lease.folder,
            claim=lease.claim,
            witnesses=pieces[:: len(pieces) // _WITNESSES + 1],
            proven=tally.rows > tally.failed or self._job.limits.max_failure_rate == 1,
            secrets=list(secrets.find(self._job.model_dump())),
        )

    def _land(
        self, work: Work, results: Outcomes, expected: dict[str, int], writer: Writer
    ) -> None:
        """`expected` has the estimated rows of each unit."""
        writer.unmark()
        most = self._job.limits.max_failure_rate
        # A batch service has been paid for all its rows by now.
        may_stop = not (self._options.retry or self._job.managed)
        with closing(results):
            for receipt in self._landing.receipts(work, results):
                if receipt.unit in expected:
                    writer.publish(receipt)
                    self._processed.add(receipt.processed)
                    self._progress.advance(receipt.processed, expected.pop(receipt.unit))
                    if may_stop and self._processed.calls_for_a_stop(most):
                        return
