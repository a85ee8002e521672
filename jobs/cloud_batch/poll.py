"""Brings one round's cloud job into being exactly once, and waits for its end."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from shardwork.connectors.cloud_batch.service import (
    BatchService,
    Status,
    Submission,
    TransientError,
)
from shardwork.connectors.errors import FatalError
from shardwork.jobs.cloud_batch.state import Batch, BatchState

T = TypeVar("T")

_LONGEST_POLL_SECONDS = 30
_CREATE_TRIES = 4

_log = logging.getLogger(__name__)


class JobPoller:
    def __init__(
        self,
        service: BatchService,
        ledger: BatchState,
        outage_timeout: float,
        show: Callable[[str], None],
    ) -> None:
        self._service, self._ledger, self._outage_timeout, self._show = (
            service,
            ledger,
            outage_timeout,
            show,
        )

    def submit_and_wait(self, batch: Batch, submission: Submission, fresh: bool) -> Status:
        """For the last round. `fresh` if it is sure never to have been submitted."""
        last = batch.rounds[-1]
        try:
            if not last.job:
                last.job = self._ensure(batch, submission, fresh)
                self._ledger.save(batch)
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
        self._ledger.save(batch)
        return last.ended

    def running(self, batch: Batch, submission: Submission) -> str | None:
        """The id of the last round's job, if that has not ended."""
        last = batch.rounds[-1]
        job = None if last.ended else last.job or self._look_for(submission)
        return (
            job if job and not self._patiently(lambda: self._service.status(job)).ending else None
        )

    def _ensure(self, batch: Batch, submission: Submission, fresh: bool) -> str:
        tries = 0
        while fresh or not (job := self._look_for(submission)):
            try:
                job = self._service.submit(submission, self._ledger.stores.write)
            except TransientError as error:
                fresh, tries = False, tries + 1
                if tries == _CREATE_TRIES:
                    raise FatalError(f"The job cannot be submitted. {error}") from error
                _log.warning("Submitting failed, or its reply was lost. %s", error)
                time.sleep(self._ledger.stores.tuning.cloud_poll_seconds * 2**tries)
            except FatalError:
                batch.rounds.pop()
                self._ledger.save(batch)
                raise
            else:
                _log.info("Submitted the cloud job %s.", submission.name)
                return job
        _log.info("Found the cloud job %s.", submission.name)
        return job

    def _look_for(self, submission: Submission) -> str | None:
        """Where a second job would be accepted, a request still on its way is waited for."""
        self._show(f"Looking for the cloud job {submission.name}")
        deadline = time.monotonic() + (
            0 if self._service.idempotent else self._ledger.stores.tuning.cloud_settle_seconds
        )
        while True:
            last = time.monotonic() >= deadline
            if (job := self._patiently(lambda: self._service.find(submission))) or last:
                return job
            time.sleep(2 * self._ledger.stores.tuning.cloud_poll_seconds)

    def _wait(self, job: str, submission: Submission) -> Status:
        began, total = time.monotonic(), sum(map(len, submission.inputs.values()))
        while not (status := self._patiently(lambda: self._service.status(job))).ending:
            minutes, done = (time.monotonic() - began) / 60, status.answered
            counts = f"{done:,}/{total:,} requests" if done else f"{total:,} requests"
            self._show(f"{submission.name}: {status.state}, {counts}, {minutes:.0f} min")
            time.sleep(
                min(
                    self._ledger.stores.tuning.cloud_poll_seconds + 6 * minutes,
                    _LONGEST_POLL_SECONDS,
                )
            )
        return status

    def _patiently(self, call: Callable[[], T]) -> T:
        began = time.monotonic()
        while True:
            try:
                return call()
            except TransientError as error:
                if (failing := time.monotonic() - began) > self._outage_timeout:
                    raise FatalError(
                        f"The service kept failing for {self._outage_timeout:g} s. {error}"
                    ) from None
                _log.warning("Waiting up to %g s for the service. %s", self._outage_timeout, error)
                time.sleep(
                    min(
                        self._ledger.stores.tuning.cloud_poll_seconds + failing / 4,
                        _LONGEST_POLL_SECONDS,
                    )
                )
