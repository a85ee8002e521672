"""Takes a batch from its staged requests to its parts, and resubmits what a cloud job has lost."""

import logging
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from shardwork.connectors.blame import Evidence, Verdict, judge, no_success_message
from shardwork.connectors.cloud_batch.service import CloudJobSpec, CloudJobStatus
from shardwork.connectors.errors import FatalError, RowError, StoreError
from shardwork.connectors.text import counted
from shardwork.connectors.threads import thread_map
from shardwork.inference.backends.cloud_batch import CloudBatchBackend
from shardwork.jobs.cloud_batch.parts import PartStager
from shardwork.jobs.cloud_batch.poll import JobPoller
from shardwork.jobs.cloud_batch.results import BatchResults, Collected
from shardwork.jobs.cloud_batch.state import BatchState
from shardwork.jobs.cloud_batch.submissions import Submissions
from shardwork.jobs.cloud_batch.unanswered import JobCounts, fault_of
from shardwork.jobs.config.job import Job, build_backend
from shardwork.jobs.messages import RunContext, UnitResult, WorkItem
from shardwork.jobs.output.format import CloudBatch, PendingRows
from shardwork.jobs.output.state import OutputState

_TRIAL_REQUESTS = 100

_log = logging.getLogger(__name__)


class _Stop(NamedTuple):
    """Why a batch goes no further in this run."""

    message: str
    keeps_batch: bool = False
    """The staging folder may hold paid answers that are in no part."""


def cloud_backend(job: Job) -> CloudBatchBackend[Any]:
    backend = build_backend(job)
    assert isinstance(backend, CloudBatchBackend)
    return backend


class Resubmitter:
    """The rounds of one batch. After a crash, all of it can be done again from the record."""

    def __init__(
        self,
        context: RunContext,
        batch_state: BatchState,
        batch: CloudBatch,
        state: OutputState,
        show: Callable[[str], None],
    ) -> None:
        self._context = context
        self._batch_state = batch_state
        self._batch = batch
        self._state = state
        self._show = show
        backend = cloud_backend(context.job)
        self._service = backend.service()
        limits = context.job.limits
        self._poller = JobPoller(self._service, batch_state, limits.outage_timeout, show)
        self._submissions = Submissions(context, backend, self._service, batch, batch_state.stores)
        self._results = BatchResults(backend.preprocessor(None))
        self._unwritten = dict.fromkeys(batch.units)
        self._model_works = False
        """Whether one of the batch's jobs has given a good answer."""

    def run(self) -> Generator[UnitResult, None, None]:
        """Yield each unit's part. It must be committed before the next is asked for."""
        with closing(self._results):
            for unit, pending in self._pending_rows(self._batch.units):
                self._submissions.add(unit, pending.staged.values())
                for row in pending.staged.values():
                    self._results.expect(row)
            stop = yield from self._run_rounds()
            if self._model_works or not stop:
                yield from self._stage_parts(list(self._unwritten))
        if not (stop and stop.keeps_batch):
            self._batch_state.close(self._batch)
        if stop:
            raise FatalError(stop.message)

    def _run_rounds(self) -> Generator[UnitResult, None, _Stop | None]:
        """Read every recorded round, and add rounds until no request is left or one must stop."""
        batch, missing = self._batch, self._results.missing
        number = 0
        while number < len(batch.rounds) or missing:
            number += 1
            is_new = number > len(batch.rounds)
            try:
                if is_new:
                    self._batch_state.add_round(batch, self._next_submission(number))
            except StoreError as error:
                return _Stop(f"What was staged cannot be sent again, so it stays pending. {error}")
            if stop := self._run_round(number, is_new=is_new):
                return stop
            if self._model_works:
                keys = self._submissions.keys
                ready = [unit for unit in self._unwritten if missing.keys().isdisjoint(keys[unit])]
                yield from self._stage_parts(ready)
        return None

    def _next_submission(self, number: int) -> CloudJobSpec:
        if number == 1:
            return self._submissions.first()
        wanted = list(self._results.missing)
        if not self._model_works and (
            self._context.job.limits.fail_fast or self._submissions.earlier_success
        ):
            # The model may be at fault, and a sample will show that.
            wanted = wanted[:: math.ceil(len(wanted) / _TRIAL_REQUESTS)]
        return self._submissions.again(number, wanted, self._results.known_good)

    def _run_round(self, number: int, *, is_new: bool) -> _Stop | None:
        """Wait for a round's cloud job, collect it, and settle the requests that it has failed."""
        submission = self._batch_state.submission(number)
        ended_earlier = self._batch.rounds[number - 1].ended
        status = ended_earlier or self._wait(submission, is_new=is_new)
        self._show(f"Collecting {submission.name}")
        missing = self._results.missing
        keys = [key for some in submission.inputs.values() for key in some]
        has_control = self._expect_control(number, keys)
        found = self._service.results(submission, status, self._context.output.stores)
        collected = self._results.add(found)
        self._model_works |= bool(collected.gained or collected.control_passed)
        ended = f"The cloud job {submission.name} ended as {status.state}"
        if collected.unread:
            return self._keep(
                f"{ended}, but not all of its output has been read, so some rows stay pending. "
                + collected.unread,
                "The same command reads it again.",
            )

        failed = [key for key in keys if key in missing]
        counts = JobCounts(
            has_finished=status.ending == "finished",
            gained=collected.gained,
            lost=sum(key not in collected.responded for key in failed),
            control_passed=collected.control_passed if has_control else None,
        )
        reason = " ".join(filter(None, [status.reason, collected.remark]))
        # Another job is the only way to wait. It is worth its price while jobs bring answers, and
        # after the first, which has no control.
        is_overdue = status.ending == "cancelled" or not (
            counts.gained or (number == 1 and counts.has_finished)
        )
        is_alone = self._sends_each_alone(submission)
        verdicts = {
            self._settle(key, collected, counts, reason, is_alone=is_alone, is_overdue=is_overdue)
            for key in failed
        }
        if verdicts <= {"blame"} or number < len(self._batch.rounds):
            return None
        if verdicts <= {"blame", "stop"}:
            stop = self._stop(ended, reason, collected, counts)
            # A model that has worked may have recovered since an earlier run stopped here.
            if not (stop.keeps_batch and ended_earlier and self._context.has_success):
                return stop
        left = counted(sum(key in missing for key in failed), "request")
        _log.warning("%s, and lost %s. Submitting again. %s", ended, left, reason)
        return None

    def _wait(self, submission: CloudJobSpec, *, is_new: bool) -> CloudJobStatus:
        try:
            return self._poller.submit_and_wait(self._batch, submission, is_new=is_new)
        except FatalError:
            if not self._batch.rounds:
                self._batch_state.close(self._batch)
            raise

    def _expect_control(self, number: int, keys: list[str]) -> bool:
        """Whether a round has a control whose response can be checked."""
        key = self._submissions.key_of_earlier_success(number)
        if key not in keys:
            return any(one not in self._results.missing for one in keys)
        if control := self._submissions.earlier_success:
            self._results.expect_control(key, *control)
        return bool(control)

    def _sends_each_alone(self, submission: CloudJobSpec) -> bool:
        """Whether no request could take another down."""
        if self._service.loses_whole_files:
            return all(len(keys) == 1 for keys in submission.inputs.values())
        return submission.batch_size == 1

    def _settle(
        self,
        key: str,
        collected: Collected,
        counts: JobCounts,
        reason: str,
        *,
        is_alone: bool,
        is_overdue: bool,
    ) -> Verdict:
        """Ask the rule for blame about a failed request, and give it up if it is blamed."""
        results, control = self._results, counts.control
        if not counts.has_died:
            results.missing[key] += 1
        if control != "failed" and not (is_alone or key in collected.responded):
            # Another request may have taken it down, so there is nothing to judge yet.
            return "retry"
        error = collected.errors.get(key)
        verdict = judge(
            Evidence(
                fault_of(error),
                repeats=results.missing[key],
                control=control,
                has_success=self._context.has_success or self._model_works,
                fail_fast=self._context.job.limits.fail_fast,
                is_overdue=is_overdue,
            )
        )
        if verdict == "blame":
            message = f"The service gave no answer for this row when it was sent alone. {reason}"
            results.fail(key, error or RowError("rejected", message.strip()))
        return verdict

    def _stop(self, ended: str, reason: str, collected: Collected, counts: JobCounts) -> _Stop:
        errors = [error for key, error in collected.errors.items() if key in self._results.missing]
        unreadable = next((error for error in errors if error.cause == "bad_response"), None)
        if unreadable and not self._results.known_good:
            return self._keep(
                f"No answer can be read, so the rows stay pending. {unreadable}",
                "Fix backend.response and run again, and the same answers are read.",
            )
        if not (counts.gained or counts.control_passed):
            ended += " with no answer at all"
        detail = " ".join(map(str, filter(None, [reason, *errors[:1]])))
        if counts.control == "none":
            return _Stop(self._context.message(f"{ended}. {no_success_message(detail)}"))
        message = f"{ended}, so its unanswered rows stay pending. {detail}"
        return _Stop(self._context.message(message))

    def _keep(self, problem: str, next_step: str) -> _Stop:
        lines = [
            self._context.message(problem),
            f"What the service wrote is kept in {self._batch.folder}/. {next_step}",
            f"To give it up, and pay for the pending rows again: {self._batch_state.advice}",
        ]
        return _Stop("\n".join(lines), keeps_batch=True)

    def _stage_parts(self, units: list[str]) -> Iterator[UnitResult]:
        with PartStager(self._context) as stager:
            for unit, pending in self._pending_rows(units):
                del self._unwritten[unit]
                work = WorkItem(
                    unit,
                    self._state.plan.splits(unit),
                    len(pending.table),
                    has_part=unit in self._state.parts,
                    redo=pending.redo,
                    is_complete=pending.is_complete,
                )
                outcomes = {at: self._results.outcome(row) for at, row in pending.staged.items()}
                if result := stager.stage(work, pending, outcomes):
                    yield result

    def _pending_rows(self, units: list[str]) -> Iterator[tuple[str, PendingRows]]:
        return zip(units, thread_map(self._batch_state.pending_rows, units), strict=True)
