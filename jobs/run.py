"""One call of `run` or `retry`, from the listing to the summary."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError
from shardwork.connectors.listing import Listing
from shardwork.connectors.records import Piece
from shardwork.connectors.stores import Stores
from shardwork.inference.backend import backend_for
from shardwork.jobs import corpus, secrets
from shardwork.jobs.changes import Changes, compare
from shardwork.jobs.commits import Writer
from shardwork.jobs.cutting import UnitSize
from shardwork.jobs.errors import EXPECTED, Stopped, TooManyFailures, public_error
from shardwork.jobs.lease import Lease
from shardwork.jobs.orders import limited, pending_orders, retry_orders
from shardwork.jobs.output import Output, Snapshot
from shardwork.jobs.plan import Segment
from shardwork.jobs.progress import Progress
from shardwork.jobs.reporting import some
from shardwork.jobs.resources import Pool, choose_pool
from shardwork.jobs.schema import kept_column, output_schema
from shardwork.jobs.spec import Job
from shardwork.jobs.state import Settled, State, anchored
from shardwork.jobs.summary import Summary
from shardwork.jobs.tally import Tally
from shardwork.jobs.terminal import Terminal
from shardwork.jobs.work import Engine, Halt, Order, Work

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
            summary = run.carry_out(stack)
    except KeyboardInterrupt:
        raise Stopped("Interrupted.", run.summary()) from None
    except EXPECTED as error:
        raise public_error(error, run.summary()) from None
    if run.stop_reason():
        raise Stopped(summary.error or "", summary)
    if summary.error:
        raise TooManyFailures(summary.error, summary)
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
        self._changed_midway: set[str] = set()
        self._processed = Tally()
        self._warnings: list[str] = []

    def carry_out(self, stack: ExitStack) -> Summary:
        stack.enter_context(self._progress)
        if self._options.retry:
            self._output.require_state()
        else:
            self._progress.stage("Listing the input")
            self._listing = corpus.list_job(self._stores, self._job)
        self._output.refuse_strangers()
        lease = stack.enter_context(Lease(self._output))
        writer = Writer(self._output, lease)
        if not self._options.overwrite:
            writer.open()
            self._writer = writer
        # While no part exists there is nothing to keep to.
        afresh = not (writer.snapshot.parts or self._options.retry)
        before = Snapshot() if afresh else writer.snapshot
        settled = Settled(self._job, before.state, self._listing.folders)
        if settled.differences and not self._options.allow_change:
            raise settled.refusal()
        self._job = settled.job

        # Every check comes before the first change, so a mistake costs nothing.
        orders = self._compare(before)
        new = self._changes.new
        has_work = bool(new or (orders and self._rows_allowed(before) != 0))
        state, memory = self._check(settled, before.state, has_work)
        units: list[list[Piece]] = []
        if has_work:
            self._progress.stage("Starting Ray")
            engine = stack.enter_context(self._start(self._terminal))
            pool = self._pool(engine, memory)
            self._progress.stage("Planning")
            size = UnitSize.choose(self._job, pool.most, bool(pool.gpus))
            units = corpus.cut_units(self._stores, self._job, new, size)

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
                self._land(engine, work, orders, self._pool(engine, memory, len(orders)), writer)

        error = self.stop_reason() or self._failure_reason(writer.snapshot)
        ending = {"complete": writer.snapshot.all_done, "error": error}
        summary = self.summary().model_copy(update=ending)
        writer.finish(summary)
        return summary

    def summary(self) -> Summary:
        snapshot = self._writer.snapshot if self._writer else Snapshot()
        if not self._writer:
            with suppress(*EXPECTED):
                snapshot = Output(replace(self._stores, patience=0), self._output.uri).load()
        changes = self._changes
        details = {
            "processed": self._processed.rows,
            "seconds": round(time.monotonic() - self._began, 2),
            "passed_over": dict(self._listing.passed_over),
            "changed": [
                uris.shown(uri) for uri in sorted({*changes.changed, *self._changed_midway})
            ],
            "removed": [uris.shown(uri) for uri in sorted(changes.removed)],
            "warnings": self._warnings,
            "log": self._terminal.log_in_use,
        }
        return snapshot.summary(self._output.uri).model_copy(update=details)

    def stop_reason(self) -> str | None:
        """Why the run exits 1 although it did all the work it could."""
        if self._changed_midway:
            return (
                f"These files changed while being read: {_some(self._changed_midway)}. Run again."
            )
        if not (blocked := self._changes.blocked):
            return None
        choice = "or to `keep` to accept the rows as they are"
        if self._options.retry or self._job.input.on_change == "keep":
            choice = "since a changed record file cannot be read on from where it was left"
        return (
            f"These files changed after their rows landed: {_some(blocked)}. Run the job with "
            f"input.on_change set to `replace` to redo their rows, {choice}."
        )

    def _failure_reason(self, snapshot: Snapshot) -> str | None:
        judged = self._processed if self._processed.rows else snapshot.tally
        if judged.failure_rate <= (most := self._job.limits.max_failure_rate):
            return None
        whose = "this call's" if self._processed.rows else "the output's"
        return (
            f"{judged.failure_rate:.1%} of {whose} rows failed, "
            f"above limits.max_failure_rate ({most:g})."
        )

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
        plan = before.plan.extended([Segment(self._changes.dropped)])
        if set(plan.units_holding(self._changes.outside)) - before.done:
            self._warn(
                "Some planned rows lie outside input.uri, and stay pending until a run includes it."
            )
        return self._pending(replace(before, plan=plan))

    def _pending(self, snapshot: Snapshot) -> list[Order]:
        return pending_orders(snapshot, self._changes.outside.union(self._changes.blocked))

    def _rows_allowed(self, snapshot: Snapshot) -> int | None:
        limit = self._options.limit
        return None if limit is None else max(limit - snapshot.tally.rows, 0)

    def _check(self, settled: Settled, earlier: State | None, has_work: bool) -> tuple[State, int]:
        """The state to store, and the memory that a worker needs."""
        job, new = self._job, self._changes.new
        if earlier and not has_work and not settled.differences:
            return settled.state(earlier.columns, earlier.commit), 0
        self._progress.stage("Checking the job")
        for warning in corpus.check_fields(self._stores, job, new, first_run=not earlier):
            self._warn(warning)
        checked = backend_for(job.backend, job.task, self._stores, os.getcwd()).check(
            settled.commit
        )
        if not earlier:
            schema = output_schema(job, corpus.kept_types(self._stores, job, new), checked.columns)
            return settled.state(schema, checked.commit), checked.memory
        stored = {column.name: column.type for column in earlier.columns}
        types = {name: stored.get(kept_column(name), pa.string()) for name in job.input.keep}
        if (schema := output_schema(job, types, checked.columns)) != earlier.columns:
            raise SetupError(
                f"The output's columns would change ({_column_changes(earlier.columns, schema)}), "
                "and all parts must have the same. Use another output, or --overwrite."
            )
        return settled.state(schema, checked.commit), checked.memory

    def _pool(self, engine: Engine, memory: int, units: int | None = None) -> Pool:
        return choose_pool(engine.nodes(), self._job.resources, memory, engine.private, units)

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
        self, engine: Engine, work: Work, orders: list[Order], pool: Pool, writer: Writer
    ) -> None:
        writer.unmark()
        self._progress.begin(sum(order.rows for order in orders), pool)
        expected = {order.unit: order.rows for order in orders}
        most = self._job.limits.max_failure_rate
        with closing(engine.run(work, orders, pool)) as results:
            for result in results:
                if isinstance(result, Halt):
                    if not result.changed_file:
                        raise FatalError(result.message)
                    self._changed_midway.add(result.changed_file)
                elif result.unit in expected:
                    writer.publish(result)
                    self._processed.add(result.processed)
                    self._progress.advance(result.processed, expected.pop(result.unit))
                    if not self._options.retry and self._processed.calls_for_a_stop(most):
                        return

    def _warn(self, message: str) -> None:
        self._warnings.append(message)
        _log.warning("Warning: %s", message)


def _some(files: Sequence[str] | set[str]) -> str:
    return some([uris.shown(uri) for uri in sorted(files)])


def _column_changes(old: pa.Schema, new: pa.Schema) -> str:
    was, now = ([f"{column.name}: {column.type}" for column in schema] for schema in (old, new))
    changes = [f"without {c}" for c in was if c not in now] + [
        f"with {c}" for c in now if c not in was
    ]
    return ", ".join(changes) or "in their order"
