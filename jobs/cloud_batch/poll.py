"""Submits one round's cloud job exactly once, and polls it until it ends."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from shardwork.connectors.cloud_batch.service import (
    BatchService,
    CloudJobSpec,
    CloudJobStatus,
    TransientError,
)
from shardwork.connectors.errors import FatalError
from shardwork.connectors.retry import Retry
from shardwork.jobs.cloud_batch.state import BatchState
from shardwork.jobs.output.format import CloudBatch

T = TypeVar("T")

_MAX_POLL_SECONDS = 30
_SUBMIT_ATTEMPTS = 4

_log = logging.getLogger(__name__)


def _is_transient(error: Exception) -> bool:
    return isinstance(error, TransientError)


class JobPoller:
    """The driver's calls to a batch service, with their retries."""

    def __init__(
        self,
        service: BatchService,
        batch_state: BatchState,
        outage_timeout: float,
        show: Callable[[str], None],
    ) -> None:
        self._service = service
        self._batch_state = batch_state
        self._outage_timeout = outage_timeout
        self._show = show
        self._poll_seconds = batch_state.stores.tuning.cloud_poll_seconds
        self._create_seconds = batch_state.stores.tuning.cloud_create_seconds

    def submit_and_wait(
        self, batch: CloudBatch, submission: CloudJobSpec, *, is_new: bool
    ) -> CloudJobStatus:
        """Run the last round to its end. `is_new` if it is sure never to have been submitted."""
        last = batch.rounds[-1]
        try:
            if not last.job:
                last.job = self._find_or_submit(batch, submission, is_new=is_new)
                self._batch_state.save(batch)
            last.ended = self._wait(last.job, submission)
        except (KeyboardInterrupt, FatalError) as error:
            reason = "Interrupted." if isinstance(error, KeyboardInterrupt) else str(error)
            if last.job:
                reason += (
                    f"\nThe cloud job {submission.name} runs on, and the same command collects it. "
                    f"To cancel it:\n  {self._service.how_to_cancel(last.job)}"
                )
            elif batch.rounds and batch.rounds[-1] is last:
                reason += (
                    f"\nIt is not known whether the cloud job {submission.name} was created, so no "
                    "other is started. The same command looks for it again."
                )
            raise FatalError(reason) from None
        self._batch_state.save(batch)
        return last.ended

    def running(self, batch: CloudBatch, submission: CloudJobSpec) -> str | None:
        """The id of the last round's job, if that has not ended."""
        last = batch.rounds[-1]
        if last.ended:
            return None
        job = last.job or self._find(submission)
        return job if job and not self._status(job).ending else None

    def _find_or_submit(self, batch: CloudBatch, submission: CloudJobSpec, *, is_new: bool) -> str:
        may_exist = not is_new

        def attempt() -> str:
            nonlocal may_exist
            if may_exist and (job := self._find(submission)):
                _log.info("Found the cloud job %s.", submission.name)
                return job
            may_exist = True
            return self._submit(batch, submission)

        retry = Retry(lambda waits: self._poll_seconds * 2 ** (waits + 1), _SUBMIT_ATTEMPTS)
        try:
            return retry.run(attempt, _is_transient)
        except TransientError as error:
            raise FatalError(f"The job cannot be submitted. {error}") from error

    def _submit(self, batch: CloudBatch, submission: CloudJobSpec) -> str:
        try:
            job = self._service.submit(submission, self._batch_state.stores.write)
        except TransientError as error:
            _log.warning("Submitting failed, or its reply was lost. %s", error)
            raise
        except FatalError:
            # The service has refused, so no job exists.
            batch.rounds.pop()
            self._batch_state.save(batch)
            raise
        _log.info("Submitted the cloud job %s.", submission.name)
        return job

    def _find(self, submission: CloudJobSpec) -> str | None:
        """The submission's job. Where a second would be accepted, one on its way is waited for."""
        self._show(f"Looking for the cloud job {submission.name}")
        deadline = time.monotonic() + (0 if self._service.idempotent else self._create_seconds)
        while True:
            is_last_look = time.monotonic() >= deadline
            job = self._with_retries(lambda: self._service.find(submission))
            if job or is_last_look:
                return job
            time.sleep(2 * self._poll_seconds)

    def _wait(self, job: str, submission: CloudJobSpec) -> CloudJobStatus:
        began = time.monotonic()
        total = sum(map(len, submission.inputs.values()))
        while not (status := self._status(job)).ending:
            minutes = (time.monotonic() - began) / 60
            done = f"{status.answered:,}/" if status.answered else ""
            self._show(
                f"{submission.name}: {status.state}, {done}{total:,} requests, {minutes:.0f} min"
            )
            time.sleep(min(self._poll_seconds + 6 * minutes, _MAX_POLL_SECONDS))
        return status

    def _status(self, job: str) -> CloudJobStatus:
        """The job's status. One that is inferred must hold for as long as listings can lag."""
        deadline = time.monotonic() + self._create_seconds
        while True:
            is_last_look = time.monotonic() >= deadline
            status = self._with_retries(lambda: self._service.status(job))
            if not status.is_inferred or is_last_look:
                return status
            time.sleep(2 * self._poll_seconds)

    def _with_retries(self, call: Callable[[], T]) -> T:
        began = time.monotonic()

        def delay(waits: int) -> float:
            return min(self._poll_seconds + (time.monotonic() - began) / 4, _MAX_POLL_SECONDS)

        return Retry(delay, timeout=self._outage_timeout, subject="service").run(
            call, _is_transient
        )
