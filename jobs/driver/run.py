"""One call of `run` or `retry`, from the listing to the summary."""

import logging
import os
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError
from shardwork.jobs.cloud_batch.executor import CloudBatchExecutor
from shardwork.jobs.cloud_batch.resume import OpenBatch
from shardwork.jobs.cloud_batch.state import BatchState
from shardwork.jobs.config.input import compares_rows
from shardwork.jobs.config.job import Job, build_backend
from shardwork.jobs.driver import exit_status
from shardwork.jobs.driver.committer import Committer
from shardwork.jobs.driver.dispatch import dispatch
from shardwork.jobs.driver.options import RunOptions
from shardwork.jobs.driver.preflight import Preflight, Runtime
from shardwork.jobs.errors import EXPECTED, ShardworkError, Stopped, public_error
from shardwork.jobs.executors.base import Executor
from shardwork.jobs.executors.cluster import ClusterSetup
from shardwork.jobs.messages import RunContext
from shardwork.jobs.monitoring.progress import Progress
from shardwork.jobs.output.format import StoredJob
from shardwork.jobs.output.lease import Lease
from shardwork.jobs.output.resume import ResolvedJob
from shardwork.jobs.output.state import OutputFolder, OutputState
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.planning.diff import InputChanges
from shardwork.jobs.planning.new_rows import NewRows
from shardwork.jobs.planning.pending import FailedRows, WorkSource
from shardwork.jobs.planning.planner import Planner
from shardwork.jobs.summary import Summary

_PROBE_SPLITS = 8
# The share of the time in which calls waited for the concurrency limit.
_OVERLOADED_SHARE = 0.5

_log = logging.getLogger(__name__)


def execute(job: Job, options: RunOptions, runtime: Runtime | None = None) -> Summary:
    """Run a job. Returns the summary, or raises the ShardworkError for the exit status."""
    try:
        run = _Run(job, options, runtime or Runtime())
    except EXPECTED as error:
        raise public_error(error) from None
    try:
        with ExitStack() as stack:
            summary, failure = run.execute(stack)
    except KeyboardInterrupt:
        raise Stopped("Interrupted.", run.summary()) from None
    except EXPECTED as error:
        raise public_error(error, run.summary()) from None
    if failure:
        failure.summary = summary
        raise failure
    return summary


class _Run:
    """The steps of one run, and what its summary needs of them wherever it stops."""

    def __init__(self, job: Job, options: RunOptions, runtime: Runtime) -> None:
        self._began = time.monotonic()
        self._folder = os.getcwd()
        self._options = options
        self._terminal = runtime.terminal
        self._progress = Progress(runtime.terminal.stream)
        self._preflight = Preflight(job, runtime, self._progress.stage)
        self._output = self._preflight.output
        self._lease = Lease(self._output)
        self._writer = Writer(self._output, self._lease)
        self._batch_state = BatchState(self._output, self._writer)
        self._committer = Committer(self._writer, self._progress, is_retry=options.retry)
        self._writer_is_current = False
        """Whether the writer's state is the output's."""
        self._source: WorkSource | None = None
        self._executor: Executor | None = None

    def execute(self, stack: ExitStack) -> tuple[Summary, ShardworkError | None]:
        preflight, writer = self._preflight, self._writer
        stack.enter_context(self._progress)
        if self._options.retry:
            preflight.open_for_retry()
        else:
            preflight.open_input()
        stack.enter_context(self._lease)
        batch = self._finish_earlier_run()
        if self._options.retry:
            if batch and batch.is_retry:
                # Rows that have just been retried are not paid for a third time.
                return self._finish()
            if not writer.state.plan.rows:
                raise SetupError("There is nothing to retry: the output has no rows. Run the job.")

        # Every check comes before the first change, so a mistake costs nothing.
        # While no part exists, there is nothing to keep to.
        starts_afresh = not (writer.state.parts or self._options.retry)
        before = OutputState() if starts_afresh else writer.state
        resolved = preflight.resolve(before, allow_change=self._options.allow_change)
        source = self._source = stack.enter_context(closing(self._find_work(before)))
        stored_job = self._check_job(resolved, source)
        cluster = None
        if source.sample:
            cluster = preflight.start_cluster(stack, self._lease.claim, source.sample)
            stored_job = preflight.choose_precision(stored_job, cluster)
            self._executor = self._executor_for(cluster)
            self._progress.stage("Planning")
            source.plan(preflight.job, cluster.pool())

        if batch and self._options.overwrite:
            batch.discard()
        if self._options.overwrite:
            writer.clear()
        elif starts_afresh:
            writer.forget_plan()
        self._writer_is_current = True
        writer.store_job(stored_job)
        source.store(writer, in_background=bool(self._executor and self._executor.streams))
        if cluster and self._executor:
            dispatch(
                self._context(preflight.job, stored_job),
                source,
                self._options.rows_allowed(writer.state),
                self._executor,
                cluster.pool,
                self._committer,
                self._progress,
            )
        source.finish()
        return self._finish()

    def summary(self) -> Summary:
        """The output as it is now, and what this run has done."""
        state = self._writer.state
        output = OutputFolder(self._output.stores.with_attempts(1), self._output.uri)
        if not self._writer_is_current:
            state = OutputState()
            with suppress(*EXPECTED):
                state = output.load()
        committer, changes, listing = self._committer, self._changes, self._preflight.listing
        summary = state.summary(self._output.uri)
        with suppress(*EXPECTED):
            summary = output.summary(state)
        summary.truncated = committer.truncated
        summary.processed = committer.processed.rows
        summary.seconds = round(time.monotonic() - self._began, 2)
        if listing and not self._preflight.job.input.output:
            summary.passed_over = dict(listing.skipped)
        summary.changed = list(
            map(uris.display, sorted({*changes.changed, *committer.changed_files}))
        )
        summary.removed = list(map(uris.display, sorted(changes.removed)))
        summary.warnings = [*self._preflight.warnings, *changes.warnings]
        summary.requests = committer.usage.requests
        summary.throttled = committer.usage.throttled
        summary.log = self._terminal.log_in_use

        profile = build_backend(self._preflight.job, folder=self._folder).profile
        if committer.usage.saturated_share >= _OVERLOADED_SHARE:
            summary.limited_by = profile.overload_advice
        if self._executor and self._executor.streams and committer.timing.total:
            starved = self._executor.starved
            summary.bottleneck = committer.timing.bottleneck(starved, is_remote=profile.is_remote)
            summary.model_idle = round(committer.timing.idle, 3)
        return summary

    @property
    def _changes(self) -> InputChanges:
        return self._source.changes if self._source else InputChanges()

    def _finish_earlier_run(self) -> OpenBatch | None:
        """Finish what an earlier run left, unless it is to be overwritten. Returns its batch."""
        job, folders = self._preflight.job, self._preflight.folders
        batch = OpenBatch.find(self._output, self._batch_state, self._progress.stage)
        if batch and self._options.overwrite:
            if batch.was_begun_by(job, folders):
                self._options = replace(self._options, overwrite=False)
            else:
                batch.check_not_running(job)
        if self._options.overwrite:
            return batch
        self._writer.open()
        self._writer_is_current = True
        if batch:
            # A cloud job that an earlier run has paid for comes before anything else.
            state = self._writer.state
            job, stored_job = batch.resolve(
                job, folders, state, allow_change=self._options.allow_change
            )
            self._writer.store_job(stored_job)
            context = self._context(job, stored_job)
            outcomes = batch.collect(context, state)
            units = dict.fromkeys(batch.units, 0)
            self._committer.commit_all(context, outcomes, units, streams=False)
        return batch

    def _find_work(self, before: OutputState) -> WorkSource:
        job, listing = self._preflight.job, self._preflight.listing
        if not listing:
            return FailedRows(self._output, before, job, self._options.causes)
        is_full = self._options.rows_allowed(before) == 0
        if compares_rows(job.input) and before.parts:
            self._progress.stage("Comparing the input with the output")
            return NewRows(job, self._output, before, listing)
        return Planner(job, self._output, before, listing, is_full=is_full)

    def _check_job(self, resolved: ResolvedJob, source: WorkSource) -> StoredJob:
        """The job to store. With nothing to do and nothing changed, the backend is not asked."""
        earlier = resolved.earlier
        if earlier and not (source.sample or resolved.differences):
            stored_job = resolved.to_store(earlier.full_columns, earlier.commit)
        else:
            stored_job = self._preflight.check_job(source.new_files, source.sample)
        state = self._writer.state
        has_more = source.held_back or not state.all_done
        if earlier and has_more and self._options.rows_allowed(state) == 0:
            source.changes.warnings.append(
                f"Nothing is run, since --limit {self._options.limit} counts the rows that the "
                f"output already has ({state.counts.rows:,}). Raise it, or leave it out."
            )
        for warning in (*self._preflight.warnings, *source.changes.warnings):
            _log.warning("Warning: %s", warning)
        return stored_job

    def _executor_for(self, cluster: ClusterSetup) -> Executor:
        staging = build_backend(self._preflight.job).profile.staging
        if not staging:
            return cluster.executor
        batch = self._batch_state.new_batch(
            staging, retry=self._options.retry, overwrite=self._options.overwrite
        )
        return CloudBatchExecutor(
            cluster.executor, batch, self._batch_state, self._writer, self._progress.stage
        )

    def _context(self, job: Job, stored_job: StoredJob) -> RunContext:
        state = self._writer.state
        counts = state.counts
        return RunContext(
            job=job,
            output=self._output,
            schema=stored_job.columns,
            full_schema=stored_job.full_columns,
            pin=stored_job.commit,
            step_pins=stored_job.step_pins,
            folder=self._folder,
            staging=self._lease.folder,
            claim=self._lease.claim,
            probe_splits=state.plan.spread(_PROBE_SPLITS),
            has_success=counts.rows > counts.failed,
            ledger_folder=self._output.ledger.folder,
            input_schema=self._preflight.input_schema,
        )

    def _finish(self) -> tuple[Summary, ShardworkError | None]:
        job, state, committer = self._preflight.job, self._writer.state, self._committer
        can_keep = not (
            self._options.retry
            or job.input.on_change == "keep"
            or job.input.prepared
            or job.input.output
        )
        failure = (
            exit_status.for_changes(
                committer.changed_files, self._changes.blocked, can_keep=can_keep
            )
            or exit_status.for_unread(committer.unread_files)
            or exit_status.for_failures(
                committer.processed,
                lambda: state.counts_since(self._output.last_baseline()),
                job.limits.max_failure_rate,
            )
        )
        summary = self.summary()
        summary.complete = state.all_done and not (self._source and self._source.held_back)
        summary.error = str(failure) if failure else None
        self._writer.finish(summary, is_retry=self._options.retry)
        return summary, failure
