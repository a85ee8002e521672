"""One call of `run` or `retry`, from the listing to the summary."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import replace

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError
from shardwork.connectors.listing import Listing
from shardwork.connectors.stores import Stores
from shardwork.jobs.cloud_batch.executor import Batches
from shardwork.jobs.cloud_batch.state import Batch
from shardwork.jobs.config.job import Job
from shardwork.jobs.driver import exit_status as endings
from shardwork.jobs.driver.committer import Landing, limited_by
from shardwork.jobs.driver.dispatch import Dispatch, Options
from shardwork.jobs.driver.preflight import Findings, check, reread
from shardwork.jobs.errors import EXPECTED, ShardworkError, Stopped, public_error
from shardwork.jobs.executors.cluster import Crew
from shardwork.jobs.executors.requirements import refuse_temporary
from shardwork.jobs.messages import Engine, Work
from shardwork.jobs.monitoring.logs import Terminal
from shardwork.jobs.monitoring.progress import Progress
from shardwork.jobs.output.lease import Lease
from shardwork.jobs.output.resume import Settled, State, anchored
from shardwork.jobs.output.state import Output, Snapshot
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.planning import discovery as corpus
from shardwork.jobs.planning.diff import Changes
from shardwork.jobs.planning.pending import Retrying
from shardwork.jobs.planning.planner import Planner
from shardwork.jobs.planning.prepared_input import unit_size, with_prepared_input
from shardwork.jobs.summary import Summary

_WITNESSES = 8

_log = logging.getLogger(__name__)

StartEngine = Callable[[Terminal], AbstractContextManager[Engine]]


def start_ray(terminal: Terminal) -> AbstractContextManager[Engine]:
    from shardwork.jobs.executors.ray.connect import ray_engine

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
            self._dispatch(writer).run(work, agenda, crew, batches)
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
        full = self._options.rows_allowed(before) == 0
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

    def _collect(self, batches: Batches, batch: Batch, writer: Writer, lease: Lease) -> None:
        """A cloud job that an earlier run has paid for comes before anything else."""
        earlier = writer.snapshot.state
        assert earlier
        settled = Settled(self._job, earlier, self._folders)
        batches.refuse_differences(batch, settled, self._options.allow_change)
        state = reread(self._stores, settled, landed=bool(writer.snapshot.parts))
        writer.store_state(state)
        work = replace(self._work(state, writer.snapshot, lease), job=settled.job)
        self._dispatch(writer).land(
            work, batches.finish(work, batch), dict.fromkeys(batch.units, 0)
        )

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

    def _dispatch(self, writer: Writer) -> Dispatch:
        return Dispatch(self._options, writer, self._landing, self._progress)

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
            proven=tally.rows > tally.failed or self._job.limits.lands_all,
        )
