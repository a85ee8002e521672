"""Takes over the batch that an earlier run left open, so that nothing is paid for twice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from shardwork.connectors.errors import FatalError, SetupError
from shardwork.inference.steps.base import StepPins
from shardwork.jobs.cloud_batch.poll import JobPoller
from shardwork.jobs.cloud_batch.resubmit import Resubmitter, cloud_backend
from shardwork.jobs.cloud_batch.state import BatchState
from shardwork.jobs.config.job import Job, build_steps, same_backend
from shardwork.jobs.config.load import build_job, with_setting
from shardwork.jobs.messages import Outcomes, RunContext
from shardwork.jobs.output.format import CloudBatch, StoredJob
from shardwork.jobs.output.resume import READING_SETTINGS, ResolvedJob
from shardwork.jobs.output.schema import output_schema, stored_kept_types
from shardwork.jobs.output.state import OutputFolder, OutputState


@dataclass(frozen=True)
class OpenBatch:
    """A batch with at least one cloud job, whose answers have not all been committed."""

    output: OutputFolder
    batch_state: BatchState
    batch: CloudBatch
    show: Callable[[str], None]

    @classmethod
    def find(
        cls, output: OutputFolder, batch_state: BatchState, show: Callable[[str], None]
    ) -> Self | None:
        """The output's open batch. One that never got as far as a cloud job is cleared away."""
        batch = batch_state.read()
        if batch and not batch.rounds:
            batch_state.close(batch)
            return None
        return cls(output, batch_state, batch, show) if batch else None

    @property
    def is_retry(self) -> bool:
        return self.batch.retry

    @property
    def units(self) -> list[str]:
        return self.batch.units

    def was_begun_by(self, job: Job, folders: Sequence[str]) -> bool:
        """Whether `job` with --overwrite is the command that began the batch, given again."""
        differences = ResolvedJob(job, self.output.require_job_file(), folders).differences
        return self.batch.overwrite and differences.keys() <= READING_SETTINGS

    def check_not_running(self, job: Job) -> None:
        """Raise if the cloud job still runs, since --overwrite would leave nobody to collect it."""
        stored = self.output.require_job_file()
        settings = stored.nested_settings()
        if same_backend(job, stored.settings):
            url = cloud_backend(job).settings.endpoint_url
            settings = with_setting(settings, "backend.endpoint_url", url)
        service = cloud_backend(build_job(settings)).service()
        poller = JobPoller(service, self.batch_state, job.limits.outage_timeout, self.show)
        submission = self.batch_state.submission(len(self.batch.rounds))
        try:
            running = poller.running(self.batch, submission)
        except FatalError as error:
            raise FatalError(
                f"{error}\nIt is not known whether the cloud job {submission.name} has ended. "
                + self.batch_state.advice
            ) from error
        if running:
            raise FatalError(
                f"The cloud job {submission.name} is still running. Run without --overwrite to "
                f"collect it, or cancel it first:\n  {service.how_to_cancel(running)}"
            )

    def discard(self) -> None:
        self.batch_state.close(self.batch)

    def resolve(
        self, job: Job, folders: Sequence[str], state: OutputState, *, allow_change: bool
    ) -> tuple[Job, StoredJob]:
        """The job to store and read the answers with. Columns may change until a row succeeds."""
        earlier = state.stored_job
        assert earlier
        counts = state.counts
        resolved = ResolvedJob(job, earlier, folders, has_success=counts.rows > counts.failed)
        if others := sorted(resolved.differences.keys() - READING_SETTINGS):
            raise SetupError(
                f"The cloud job {self.batch.name}-{len(self.batch.rounds)} has not been collected, "
                f"and was submitted with another {', '.join(others)}. Run with the earlier "
                "settings first, or use --overwrite."
            )
        resolved.check_differences(allow_change=allow_change)
        job = resolved.job
        steps = build_steps(job, self.output.stores, pins=StepPins(resolved.step_commits))
        columns = [*cloud_backend(job).preprocessor(None).reader.columns, *steps.check()]
        resolved.step_commits = steps.commits()
        schema = output_schema(job, stored_kept_types(earlier, job), columns)
        resolved.check_columns(schema)
        return job, resolved.to_store(schema, None)

    def collect(self, context: RunContext, state: OutputState) -> Outcomes:
        yield from Resubmitter(context, self.batch_state, self.batch, state, self.show).run()
