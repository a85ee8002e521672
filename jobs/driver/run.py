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
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.cloud_batch.executor import Batches
from shardwork.jobs.cloud_batch.state import Batch
from shardwork.jobs.config.job import Job
from shardwork.jobs.driver import exit_status
from shardwork.jobs.driver.committer import Landing, limited_by
from shardwork.jobs.driver.dispatch import Dispatch, RunOptions
from shardwork.jobs.driver.preflight import Findings, check, reread
from shardwork.jobs.errors import EXPECTED, ShardworkError, Stopped, public_error
from shardwork.jobs.executors.cluster import ClusterSetup
from shardwork.jobs.executors.requirements import refuse_temporary
from shardwork.jobs.messages import Executor, RunContext
from shardwork.jobs.monitoring.logs import Terminal
from shardwork.jobs.monitoring.progress import Progress
from shardwork.jobs.output.lease import Lease
from shardwork.jobs.output.resume import ResolvedJob, StoredJob, anchored
from shardwork.jobs.output.state import Output, OutputState
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.planning import discovery
from shardwork.jobs.planning.diff import Changes
from shardwork.jobs.planning.pending import Retrying
from shardwork.jobs.planning.planner import Planner
from shardwork.jobs.planning.prepared_input import unit_size, with_prepared_input
from shardwork.jobs.summary import Summary

_WITNESSES = 8

_log = logging.getLogger(__name__)

StartExecutor = Callable[[Terminal], AbstractContextManager[Executor]]


def start_ray(terminal: Terminal) -> AbstractContextManager[Executor]:
    from shardwork.jobs.executors.ray.connect import ray_executor

    return ray_executor(terminal)


def output_of(job: Job, stores: Stores) -> Output:
    """With stores that know the secrets of the job's URLs."""
    places = [*job.input.uri, job.output, getattr(job.backend, "model", "")]
    private = tuple(place for place in places if uris.secrets(place))
    stores = replace(stores, outage_timeout=job.limits.outage_timeout, private=private)
    return Output(stores, uris.redact(job.output))


def execute(
    job: Job,
    options: RunOptions,
    terminal: Terminal | None = None,
    start: StartExecutor = start_ray,
    stores: Stores | None = None,
) -> Summary:
    """Returns the summary, or raises the ShardworkError for the exit status."""
    try:
        run = _Run(anchored(job), options, terminal or Terminal(), start, stores or Stores())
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
    def __init__(
        self,
        job: Job,
        options: RunOptions,
        terminal: Terminal,
        start: StartExecutor,
        stores: Stores,
    ) -> None:
        self._job, self._options, self._terminal, self._start = job, options, terminal, start
        self._output = output_of(job, stores)
        self._stores = self._output.stores
        self._began, self._folder = time.monotonic(), os.getcwd()
        self._progress = Progress(terminal.stream)
        self._writer: Writer | None = None
        self._listing: Listing | None = None
        self._agenda: Planner | Retrying | None = None
        self._executor: Executor | None = None
        self._landing = Landing()
        self._warnings: list[str] = []

    def carry_out(self, stack: ExitStack) -> tuple[Summary, ShardworkError | None]:
        stack.enter_context(self._progress)
        refuse_temporary(self._output.uri)
        if self._options.retry:
            self._output.require_job_file()
        else:
            self._progress.stage("Listing the input")
            self._job = with_prepared_input(self._stores, self._job)
            self._listing = discovery.list_job(self._stores, self._job)
        self._output.check_no_foreign_files()
        lease = stack.enter_context(Lease(self._output))
        writer = Writer(self._output, lease)
        batches = Batches(self._output, writer, self._progress.stage)
        batch = self._take_over(writer, batches, lease)
        # Rows that have just been retried are not paid for a third time.
        if batch and batch.retry and self._options.retry:
            return self._finish(writer)
        if self._options.retry and not writer.state.plan.rows:
            raise SetupError("There is nothing to retry: the output has no rows. Run the job.")
        # While no part exists there is nothing to keep to.
        afresh = not (writer.state.parts or self._options.retry)
        before = OutputState() if afresh else writer.state
        resolved = ResolvedJob(self._job, before.stored_job, self._folders)
        resolved.refuse_differences(self._options.allow_change)
        self._job = resolved.job

        # Every check comes before the first change, so a mistake costs nothing.
        agenda = self._agenda = self._look(before, stack)
        stored_job, memory = self._check(resolved, agenda)
        cluster = None
        if agenda.sample:
            self._progress.stage("Starting Ray")
            self._executor = stack.enter_context(self._start(self._terminal))
            cluster = ClusterSetup(self._executor, self._job, memory)
            pool = cluster.gather(self._stores, lease.claim, agenda.sample, self._progress.stage)
            if isinstance(agenda, Planner):
                self._progress.stage("Planning")
                agenda.cut(unit_size(self._stores, self._job, pool, agenda.sample))

        if batch and self._options.overwrite:
            batches.discard(batch)
        if afresh:
            writer.clear()
        self._writer = writer
        writer.store_job(stored_job)
        if isinstance(agenda, Planner):
            agenda.store(writer, whole=bool(self._job.managed))
        else:
            writer.amend_plan([], agenda.changes.accepted)
        if cluster:
            context = replace(self._context(stored_job, writer.state, lease), needs=cluster.needs)
            self._dispatch(writer).run(context, agenda, cluster, batches)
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

    def _look(self, before: OutputState, stack: ExitStack) -> Planner | Retrying:
        if not self._listing:
            return Retrying(self._output, before, self._options.causes)
        full = self._options.rows_allowed(before) == 0
        planner = Planner(self._job, self._output, before, self._listing, full)
        return stack.enter_context(closing(planner))

    def _check(self, resolved: ResolvedJob, agenda: Planner | Retrying) -> tuple[StoredJob, int]:
        """The state to store, and the memory that a worker needs."""
        if (earlier := resolved.earlier) and not (agenda.sample or resolved.differences):
            findings = Findings(resolved.stored_job(earlier.columns, earlier.commit))
        else:
            self._progress.stage("Checking the job")
            findings = check(self._stores, resolved, agenda.new)
        if findings.backend:
            self._job = self._job.model_copy(update={"backend": findings.backend})
        self._warnings = list(findings.warnings)
        for warning in (*self._warnings, *agenda.changes.warnings):
            _log.warning("Warning: %s", warning)
        return findings.stored_job, findings.memory

    def _collect(self, batches: Batches, batch: Batch, writer: Writer, lease: Lease) -> None:
        """A cloud job that an earlier run has paid for comes before anything else."""
        earlier = writer.state.stored_job
        assert earlier
        resolved = ResolvedJob(self._job, earlier, self._folders)
        batches.refuse_differences(batch, resolved, self._options.allow_change)
        stored_job = reread(self._stores, resolved, landed=bool(writer.state.parts))
        writer.store_job(stored_job)
        context = replace(self._context(stored_job, writer.state, lease), job=resolved.job)
        self._dispatch(writer).land(
            context, batches.finish(context, batch), dict.fromkeys(batch.units, 0)
        )

    def _finish(self, writer: Writer) -> tuple[Summary, ShardworkError | None]:
        job, state = self._job, writer.state
        can_keep = not self._options.retry and job.input.on_change != "keep"
        can_keep &= not job.input.prepared
        processed = self._landing.processed
        ending = exit_status.for_changes(
            self._landing.changed_files, self._changes.blocked, can_keep
        ) or exit_status.for_failures(processed, state.counts, job.limits.max_failure_rate)
        summary = self.summary()
        summary.complete = state.all_done and not (self._agenda and self._agenda.held_back)
        summary.error = str(ending) if ending else None
        writer.finish(summary, self._options.retry)
        return summary, ending

    def summary(self) -> Summary:
        state = self._writer.state if self._writer else OutputState()
        if not self._writer:
            with suppress(*EXPECTED):
                state = Output(self._stores.with_attempts(1), self._output.uri).load()
        changes, usage, timing = self._changes, self._landing.usage, self._landing.timing
        timed = self._executor if timing.total and not self._job.managed else None
        details = {
            "processed": self._landing.processed.rows,
            "seconds": round(time.monotonic() - self._began, 2),
            "passed_over": dict(self._listing.passed_over) if self._listing else {},
            "changed": [
                uris.display(uri)
                for uri in sorted({*changes.changed, *self._landing.changed_files})
            ],
            "removed": [uris.display(uri) for uri in sorted(changes.removed)],
            "warnings": [*self._warnings, *changes.warnings],
            "requests": usage.requests,
            "throttled": usage.throttled,
            "limited_by": limited_by(self._job, usage),
            "bottleneck": timed and timing.limit(bool(self._job.endpoint), timed.starved),
            "model_idle": timed and round(timing.idle, 3),
            "log": self._terminal.log_in_use,
        }
        return state.summary(self._output.uri).model_copy(update=details)

    def _dispatch(self, writer: Writer) -> Dispatch:
        return Dispatch(self._options, writer, self._landing, self._progress)

    def _context(self, stored_job: StoredJob, state: OutputState, lease: Lease) -> RunContext:
        counts = state.counts
        return RunContext(
            job=self._job,
            output=self._output,
            schema=stored_job.columns,
            commit=stored_job.commit,
            folder=self._folder,
            staging=lease.folder,
            claim=lease.claim,
            witnesses=state.plan.spread(_WITNESSES),
            has_success=counts.rows > counts.failed or self._job.limits.lands_all,
        )
