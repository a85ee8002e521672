"""One call of `run` or `retry`, from the listing to the summary."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

from shardwork.connectors import secrets, uris
from shardwork.connectors.errors import SetupError
from shardwork.connectors.listing import Listing
from shardwork.connectors.stores import Stores
from shardwork.jobs import corpus, endings
from shardwork.jobs.changes import Changes
from shardwork.jobs.checks import Findings, check, reread
from shardwork.jobs.commits import Writer
from shardwork.jobs.crew import Crew
from shardwork.jobs.errors import EXPECTED, ShardworkError, Stopped, public_error
from shardwork.jobs.landing import Landing, limited_by
from shardwork.jobs.lease import Lease
from shardwork.jobs.managed.batches import Batches
from shardwork.jobs.managed.ledger import Batch
from shardwork.jobs.needs import refuse_temporary
from shardwork.jobs.orders import Retrying, limited
from shardwork.jobs.output import Output, Snapshot
from shardwork.jobs.planner import Planner
from shardwork.jobs.preparing import unit_size, with_prepared_input
from shardwork.jobs.progress import Progress
from shardwork.jobs.publishing import Publishing
from shardwork.jobs.spec import Job
from shardwork.jobs.state import Settled, State, anchored
from shardwork.jobs.summary import Summary
from shardwork.jobs.terminal import Terminal
from shardwork.jobs.work import Engine, Order, Outcomes, Receipt, Work

_WITNESSES = 8
_SHORT_JOB_UNITS = 256

_log = logging.getLogger(__name__)

StartEngine = Callable[[Terminal], AbstractContextManager[Engine]]


@dataclass(frozen=True)
class Options:
    limit: int | None = None
    overwrite: bool = False
    allow_change: bool = False
    retry: bool = False
    causes: Sequence[str] = ()


def start_ray(terminal: Terminal) -> AbstractContextManager[Engine]:
    from shardwork.jobs.cluster import ray_engine

    return ray_engine(terminal)


def output_of(job: Job) -> Output:
    """With stores that know the secrets of the job's URLs."""
    places = [*job.input.uri, job.output, getattr(job.backend, "model", "")]
    private = tuple(place for place in places if uris.secrets(place))
    return Output(Stores(job.limits.outage_timeout, private), uris.public(job.output))


def execute(
    job: Job, options: Options, terminal: Terminal | None = None, start: StartEngine = start_ray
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
        self._output = output_of(job)
        self._stores = self._output.stores
        self._began, self._folder = time.monotonic(), os.getcwd()
        self._progress = Progress(terminal.stream)
        self._writer: Writer | None = None
        self._listing: Listing | None = None
        self._agenda: Planner | Retrying | None = None
        self._engine: Engine | None = None
        self._landing = Landing()
        self._warnings: list[str] = []

    def carry_out(self, stack: ExitStack) -> tuple[Summary, ShardworkError | None]:
        stack.enter_context(self._progress)
        refuse_temporary(self._output.uri)
        if self._options.retry:
            self._output.require_state()
        else:
            self._progress.stage("Listing the input")
            self._job = with_prepared_input(self._stores, self._job)
            self._listing = corpus.list_job(self._stores, self._job)
        self._output.refuse_strangers()
        lease = stack.enter_context(Lease(self._output))
        writer = Writer(self._output, lease)
        batches = Batches(self._output, writer, self._progress.stage)
        batch = self._take_over(writer, batches, lease)
        # Rows that have just been retried are not paid for a third time.
        if batch and batch.retry and self._options.retry:
            return self._finish(writer)
        if self._options.retry and not writer.snapshot.plan.rows:
            raise SetupError("There is nothing to retry: the output has no rows. Run the job.")
        # While no part exists there is nothing to keep to.
        afresh = not (writer.snapshot.parts or self._options.retry)
        before = Snapshot() if afresh else writer.snapshot
        settled = Settled(self._job, before.state, self._folders)
        settled.refuse_differences(self._options.allow_change)
        self._job = settled.job

        # Every check comes before the first change, so a mistake costs nothing.
        agenda = self._agenda = self._look(before, stack)
        state, memory = self._check(settled, agenda)
        crew = None
        if agenda.sample:
            self._progress.stage("Starting Ray")
            self._engine = stack.enter_context(self._start(self._terminal))
            crew = Crew(self._engine, self._job, memory)
            pool = crew.gather(self._stores, lease.claim, agenda.sample, self._progress.stage)
            if isinstance(agenda, Planner):
                self._progress.stage("Planning")
                agenda.cut(unit_size(self._stores, self._job, pool, agenda.sample))

        if batch and self._options.overwrite:
            batches.discard(batch)
        if afresh:
            writer.clear()
        self._writer = writer
        writer.store_state(state)
        if isinstance(agenda, Planner):
            agenda.store(writer, whole=bool(self._job.managed))
        else:
            writer.amend_plan([], agenda.changes.accepted)
        if crew:
            work = replace(self._work(state, writer.snapshot, lease), needs=crew.needs)
            self._run_orders(work, agenda, crew, batches, writer)
        if isinstance(agenda, Planner):
            agenda.close(patient=True)
        return self._finish(writer)

    @property
    def _folders(self) -> Sequence[str]:
        return self._listing.folders if self._listing else ()

    @property
    def _changes(self) -> Changes:
        return self._agenda.changes if self._agenda else Changes()

    def _take_over(self, writer: Writer, batches: Batches, lease: Lease) -> Batch | None:
        """Finishes what an earlier run left, unless it is to be overwritten. Gives its batch."""
        if (batch := batches.left_open()) and self._options.overwrite:
            if batches.is_repeat(batch, self._job, self._folders):
                self._options = replace(self._options, overwrite=False)
            else:
                batches.refuse_running(batch, self._job)
        if not self._options.overwrite:
            writer.open()
            self._writer = writer
            if batch:
                self._collect(batches, batch, writer, lease)
        return batch

    def _look(self, before: Snapshot, stack: ExitStack) -> Planner | Retrying:
        if not self._listing:
            return Retrying(self._output, before, self._options.causes)
        full = self._rows_allowed(before) == 0
        planner = Planner(self._job, self._output, before, self._listing, full)
        return stack.enter_context(closing(planner))

    def _check(self, settled: Settled, agenda: Planner | Retrying) -> tuple[State, int]:
        """The state to store, and the memory that a worker needs."""
        if (earlier := settled.earlier) and not (agenda.sample or settled.differences):
            findings = Findings(settled.state(earlier.columns, earlier.commit))
        else:
            self._progress.stage("Checking the job")
            findings = check(self._stores, settled, agenda.new)
        if findings.backend:
            self._job = self._job.model_copy(update={"backend": findings.backend})
        self._warnings = list(findings.warnings)
        for warning in (*self._warnings, *agenda.changes.warnings):
            _log.warning("Warning: %s", warning)
        return findings.state, findings.memory

    def _run_orders(
        self, work: Work, agenda: Planner | Retrying, crew: Crew, batches: Batches, writer: Writer
    ) -> None:
        orders, allowed = agenda.orders(), self._rows_allowed(writer.snapshot)
        if allowed is not None:
            orders = limited(work, orders, allowed)
        # A short job is counted first, so that it starts no more workers than it has units.
        most = None if self._job.managed else _SHORT_JOB_UNITS if agenda.ended or allowed else 0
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

        if self._job.managed:
            asked = self._options.retry, self._options.overwrite
            results = batches.run(crew.engine, work, list(map(noted, first)), pool, *asked)
        else:
            results = crew.engine.run(work, map(noted, chain(first, orders)), pool)
        self._land(work, results, expected, writer)

    def _collect(self, batches: Batches, batch: Batch, writer: Writer, lease: Lease) -> None:
        """A cloud job that an earlier run has paid for comes before anything else."""
        earlier = writer.snapshot.state
        assert earlier
        settled = Settled(self._job, earlier, self._folders)
        batches.refuse_differences(batch, settled, self._options.allow_change)
        state = reread(self._stores, settled, landed=bool(writer.snapshot.parts))
        writer.store_state(state)
        work = replace(self._work(state, writer.snapshot, lease), job=settled.job)
        self._land(work, batches.finish(work, batch), dict.fromkeys(batch.units, 0), writer)

    def _finish(self, writer: Writer) -> tuple[Summary, ShardworkError | None]:
        job, snapshot = self._job, writer.snapshot
        can_keep = not self._options.retry and job.input.on_change != "keep"
        can_keep &= not job.input.prepared
        processed = self._landing.processed
        ending = endings.for_changes(
            self._landing.changed_files, self._changes.blocked, can_keep
        ) or endings.for_failures(processed, snapshot.tally, job.limits.max_failure_rate)
        summary = self.summary()
        summary.complete = snapshot.all_done and not (self._agenda and self._agenda.held_back)
        summary.error = str(ending) if ending else None
        writer.finish(summary, self._options.retry)
        return summary, ending

    def summary(self) -> Summary:
        snapshot = self._writer.snapshot if self._writer else Snapshot()
        if not self._writer:
            with suppress(*EXPECTED):
                snapshot = Output(self._stores.hasty(1), self._output.uri).load()
        changes, usage, timing = self._changes, self._landing.usage, self._landing.timing
        timed = self._engine if timing.total and not self._job.managed else None
        details = {
            "processed": self._landing.processed.rows,
            "seconds": round(time.monotonic() - self._began, 2),
            "passed_over": dict(self._listing.passed_over) if self._listing else {},
            "changed": [
                uris.shown(uri) for uri in sorted({*changes.changed, *self._landing.changed_files})
            ],
            "removed": [uris.shown(uri) for uri in sorted(changes.removed)],
            "warnings": [*self._warnings, *changes.warnings],
            "requests": usage.requests,
            "throttled": usage.throttled,
            "limited_by": limited_by(self._job, usage),
            "bottleneck": timed and timing.limit(bool(self._job.endpoint), timed.starved),
            "model_idle": timed and round(timing.idle, 3),
            "log": self._terminal.log_in_use,
        }
        return snapshot.summary(self._output.uri).model_copy(update=details)

    def _rows_allowed(self, snapshot: Snapshot) -> int | None:
        limit = self._options.limit
        return None if limit is None else max(limit - snapshot.tally.rows, 0)

    def _work(self, state: State, snapshot: Snapshot, lease: Lease) -> Work:
        tally = snapshot.tally
        return Work(
            job=self._job,
            output=self._output,
            schema=state.columns,
            commit=state.commit,
            folder=self._folder,
            staging=lease.folder,
            claim=lease.claim,
            witnesses=snapshot.plan.spread(_WITNESSES),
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
        counting, processed = threading.Lock(), self._landing.processed

        def publish(receipt: Receipt, rows: int) -> None:
            writer.publish(receipt)
            with counting:
                processed.add(receipt.processed)
                self._progress.advance(receipt.processed, rows)

        # A batch is closed as soon as its last receipt has been taken.
        overlap = uris.scheme(self._output.uri) != "file" and not self._job.managed
        with Publishing(overlap) as publishing, closing(results):
            for receipt in self._landing.receipts(work, results):
                if receipt.unit in expected:
                    publishing.start(partial(publish, receipt, expected.pop(receipt.unit)))
                    if may_stop and processed.calls_for_a_stop(most):
                        return
