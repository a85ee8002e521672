"""Begins a batch for a run's orders, and deals with the one that an earlier run left open."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from shardwork.connectors.errors import FatalError, SetupError
from shardwork.inference.backends.cloud_batch import ManagedBackend
from shardwork.inference.backends.cloud_batch_settings import ManagedSettings
from shardwork.jobs.cloud_batch.poll import Cloud
from shardwork.jobs.cloud_batch.resubmit import Rounds
from shardwork.jobs.cloud_batch.state import Batch, Ledger
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import build_job
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import Engine, Halt, Order, Outcomes, Work
from shardwork.jobs.output.resume import Settled
from shardwork.jobs.output.state import Output
from shardwork.jobs.output.writer import Writer

# These say only how answers are read.
_READING = {"backend.response", "backend.keep_response", "clean"}


class Batches:
    def __init__(self, output: Output, writer: Writer, show: Callable[[str], None]) -> None:
        self._output, self._writer, self._show = output, writer, show
        self._ledger = Ledger(output, writer.stores)

    def left_open(self) -> Batch | None:
        """One that never got as far as a cloud job is cleared away."""
        if (batch := self._ledger.read()) and not batch.rounds:
            self._ledger.close(batch)
            return None
        return batch

    def refuse_differences(self, batch: Batch, settled: Settled, allowed: bool) -> None:
        if other := sorted(settled.differences.keys() - _READING):
            raise SetupError(
                f"The cloud job {batch.name}-{len(batch.rounds)} has not been collected, and was "
                f"submitted with another {', '.join(other)}. Run with the earlier settings first, "
                "or use --overwrite."
            )
        settled.refuse_differences(allowed or not self._writer.snapshot.parts)

    def is_repeat(self, batch: Batch, job: Job, folders: Sequence[str]) -> bool:
        """Whether `job` with --overwrite is the command that began the batch, given again."""
        differences = Settled(job, self._output.require_state(), folders).differences
        return batch.overwrite and differences.keys() <= _READING

    def discard(self, batch: Batch) -> None:
        self._ledger.close(batch)

    def refuse_running(self, batch: Batch, job: Job) -> None:
        """For --overwrite, which must not leave a job running that nobody will collect."""
        earlier = build_job(self._output.require_state().nested_settings())
        assert isinstance(earlier.backend, ManagedSettings)
        settings = earlier.backend
        if isinstance(job.backend, type(settings)):
            settings = settings.model_copy(update={"endpoint_url": job.backend.endpoint_url})
        service = ManagedBackend(settings, earlier.task, earlier.input.media).service()
        cloud = Cloud(service, self._ledger, job.limits.outage_timeout, self._show)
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

    def finish(self, work: Work, batch: Batch) -> Outcomes:
        yield from Rounds(work, self._ledger, batch, self._writer.snapshot, self._show).receipts()

    def run(
        self,
        engine: Engine,
        work: Work,
        orders: Sequence[Order],
        pool: Pool,
        retry: bool,
        overwrite: bool,
    ) -> Outcomes:
        assert work.job.managed
        batch = Batch.new(work.job.managed.staging, retry, overwrite)
        self._ledger.save(batch)
        staged: dict[str, None] = {}
        with closing(
            engine.run(replace(work, cloud_folder=batch.round_folder(1)), orders, pool)
        ) as results:
            for result in results:
                if isinstance(result, Halt):
                    yield result
                elif result.unit not in staged:
                    self._ledger.stores.move(result.staged, self._ledger.ticket(result.unit))
                    staged[result.unit] = None
                self._show(f"Staging, {len(staged):,}/{len(orders):,} units")
        batch.units = sorted(staged)
        yield from self.finish(work, batch)
