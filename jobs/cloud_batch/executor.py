"""Begins a batch for a run's orders, and deals with the one that an earlier run left open."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from shardwork.connectors.errors import FatalError, SetupError
from shardwork.inference.backends.cloud_batch import CloudBatchBackend
from shardwork.inference.backends.cloud_batch_settings import CloudBatchSettings
from shardwork.jobs.cloud_batch.poll import JobPoller
from shardwork.jobs.cloud_batch.resubmit import Resubmitter
from shardwork.jobs.cloud_batch.state import Batch, BatchState
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import build_job
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import Abort, Executor, Outcomes, RunContext, WorkItem
from shardwork.jobs.output.resume import ResolvedJob
from shardwork.jobs.output.state import Output
from shardwork.jobs.output.writer import Writer

# These say only how answers are read.
_READING = {"backend.response", "backend.keep_response", "clean"}


class Batches:
    def __init__(self, output: Output, writer: Writer, show: Callable[[str], None]) -> None:
        self._output, self._writer, self._show = output, writer, show
        self._ledger = BatchState(output, writer.stores)

    def left_open(self) -> Batch | None:
        """One that never got as far as a cloud job is cleared away."""
        if (batch := self._ledger.read()) and not batch.rounds:
            self._ledger.close(batch)
            return None
        return batch

    def refuse_differences(self, batch: Batch, resolved: ResolvedJob, allowed: bool) -> None:
        if other := sorted(resolved.differences.keys() - _READING):
            raise SetupError(
                f"The cloud job {batch.name}-{len(batch.rounds)} has not been collected, and was "
                f"submitted with another {', '.join(other)}. Run with the earlier settings first, "
                "or use --overwrite."
            )
        resolved.refuse_differences(allowed or not self._writer.state.parts)

    def is_repeat(self, batch: Batch, job: Job, folders: Sequence[str]) -> bool:
        """Whether `job` with --overwrite is the command that began the batch, given again."""
        differences = ResolvedJob(job, self._output.require_job_file(), folders).differences
        return batch.overwrite and differences.keys() <= _READING

    def discard(self, batch: Batch) -> None:
        self._ledger.close(batch)

    def refuse_running(self, batch: Batch, job: Job) -> None:
        """For --overwrite, which must not leave a job running that nobody will collect."""
        earlier = build_job(self._output.require_job_file().nested_settings())
        assert isinstance(earlier.backend, CloudBatchSettings)
        settings = earlier.backend
        if isinstance(job.backend, type(settings)):
            settings = settings.model_copy(update={"endpoint_url": job.backend.endpoint_url})
        service = CloudBatchBackend(settings, earlier.task, earlier.input.media).service()
        cloud = JobPoller(service, self._ledger, job.limits.outage_timeout, self._show)
        submission = self._ledger.submission(len(batch.rounds))
        try:
            running = cloud.running(batch, submission)
        except FatalError as error:
            raise FatalError(
                f"{error}\nIt is not known whether the cloud job {submission.name} has ended. "
                + self._ledger.way_out
            ) from error
        if running:
            raise FatalError(
                f"The cloud job {submission.name} is still running. Run without --overwrite to "
                f"collect it, or cancel it first:\n  {service.how_to_cancel(running)}"
            )

    def finish(self, context: RunContext, batch: Batch) -> Outcomes:
        yield from Resubmitter(
            context, self._ledger, batch, self._writer.state, self._show
        ).receipts()

    def run(
        self,
        executor: Executor,
        context: RunContext,
        work_items: Sequence[WorkItem],
        pool: Pool,
        retry: bool,
        overwrite: bool,
    ) -> Outcomes:
        assert context.job.managed
        batch = Batch.new(context.job.managed.staging, retry, overwrite)
        self._ledger.save(batch)
        staged: dict[str, None] = {}
        with closing(
            executor.run(replace(context, cloud_folder=batch.round_folder(1)), work_items, pool)
        ) as results:
            for result in results:
                if isinstance(result, Abort):
                    yield result
                elif result.unit not in staged:
                    self._ledger.stores.move(result.staged, self._ledger.ticket(result.unit))
                    staged[result.unit] = None
                self._show(f"Staging, {len(staged):,}/{len(work_items):,} units")
        batch.units = sorted(staged)
        yield from self.finish(context, batch)
