"""Takes a batch from its staged requests to its parts, and resubmits what a cloud job has lost."""

import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from shardwork.connectors.blame import FAILED_ROWS_TO_STOP
from shardwork.connectors.cloud_batch.service import CloudJobSpec, CloudJobStatus
from shardwork.connectors.errors import FatalError, RowError, StoreError
from shardwork.connectors.text import counted
from shardwork.connectors.threads import thread_map
from shardwork.inference.backends.base import Answered
from shardwork.inference.backends.cloud_batch import CloudBatchBackend
from shardwork.inference.backends.staging_runner import lines_file
from shardwork.jobs.cloud_batch.poll import JobPoller
from shardwork.jobs.cloud_batch.results import BatchResults
from shardwork.jobs.cloud_batch.state import BatchState
from shardwork.jobs.cloud_batch.unanswered import Losses, decide
from shardwork.jobs.config.job import Job, build_backend
from shardwork.jobs.messages import RunContext, UnitResult, WorkItem
from shardwork.jobs.output.format import CloudBatch, PendingRows
from shardwork.jobs.output.state import OutputState
from shardwork.jobs.worker.write import PartBuilder

# Each round pays for machines to start, so groups shrink at once to about this many objects.
_FILES_PER_ROUND = 5000
_TRIAL_REQUESTS = 100

_log = logging.getLogger(__name__)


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
        self._stores = context.output.stores
        self._backend = cloud_backend(context.job)
        self._encoder = self._backend.preprocessor(None)
        self._service = self._backend.service()
        limits = context.job.limits
        self._poller = JobPoller(self._service, batch_state, limits.outage_timeout, show)
        self._has_lines = self._backend.stages_lines
        self._has_success = context.has_success or not limits.fail_fast
        self._fail_fast = limits.fail_fast and not batch.retry
        self._unwritten = dict.fromkeys(batch.units)
        self._keys: dict[str, list[str]] = {}
        self._content_types: set[str] = set()
        for unit, pending in self._pending_rows(batch.units):
            self._keys[unit] = pending.keys
            for row in pending.staged.values():
                self._content_types.update(chunk.payload.content_type for chunk in row.chunks)

    def run(self) -> Generator[UnitResult, None, None]:
        """Yield each unit's part. It must be committed before the next is asked for."""
        batch = self._batch
        number = 0
        reason_to_stop = None
        all_keys = (key for keys in self._keys.values() for key in keys)
        with closing(BatchResults(self._encoder, all_keys)) as results:
            while results.missing and not reason_to_stop:
                number += 1
                is_new = number > len(batch.rounds)
                try:
                    if is_new:
                        self._batch_state.add_round(batch, self._next_submission(number, results))
                except StoreError as error:
                    reason_to_stop = (
                        f"What was staged cannot be sent again, so it stays pending. {error}"
                    )
                    break
                reason_to_stop = self._run_round(number, results, is_new=is_new)
                self._check_readable(results)
                if results.known_good:
                    waiting = results.missing.keys()
                    ready = [
                        unit for unit in self._unwritten if waiting.isdisjoint(self._keys[unit])
                    ]
                    yield from self._stage_parts(ready, results)
            if results.known_good or not reason_to_stop:
                yield from self._stage_parts(list(self._unwritten), results)
        self._batch_state.close(batch)
        if reason_to_stop:
            raise FatalError(reason_to_stop)

    def _run_round(self, number: int, results: BatchResults, *, is_new: bool) -> str | None:
        """Wait for a round's cloud job and collect it. Returns the reason to stop, if any."""
        submission = self._batch_state.submission(number)
        status = self._batch.rounds[number - 1].ended
        if not status:
            try:
                status = self._poller.submit_and_wait(self._batch, submission, is_new=is_new)
            except FatalError:
                if not self._batch.rounds:
                    self._batch_state.close(self._batch)
                raise
        self._show(f"Collecting {submission.name}")
        return self._collect(number, submission, status, results)

    def _collect(
        self, number: int, submission: CloudJobSpec, status: CloudJobStatus, results: BatchResults
    ) -> str | None:
        keys = [key for some in submission.inputs.values() for key in some]
        has_control = any(key not in results.missing for key in keys)
        found = self._service.results(submission, status, self._stores)
        gained, repeated, remark = results.add(found)
        lost = [key for key in keys if key in results.missing]
        if not lost:
            return None
        if self._service.loses_whole_files:
            isolated = len(keys) == len(submission.inputs)
        else:
            isolated = submission.batch_size == 1
        losses = Losses(
            status.ending, isolated, len(lost), gained, repeated if has_control else None
        )
        decision = decide(losses, has_success=self._has_success, fail_fast=self._fail_fast)
        reason = " ".join(filter(None, [status.reason, remark]))
        ended = f"The cloud job {submission.name} ended as {status.state}"
        if decision == "stop":
            example = next(filter(None, map(results.missing.get, lost)), "")
            if not (gained or repeated):
                ended += " with no answer at all"
            message = f"{ended}, so its unanswered rows stay pending. {reason} {example}"
            return self._context.message(message)
        if decision == "fail":
            for key in lost:
                # A row that the service names has been tried. Another gets a second chance.
                if number > 1 or results.missing[key]:
                    results.fail(key, reason)
        if left := sum(key in results.missing for key in lost):
            _log.warning(
                "%s, and lost %s. Submitting again. %s", ended, counted(left, "request"), reason
            )
        return None

    def _check_readable(self, results: BatchResults) -> None:
        """Stop if no response can be read. The batch stays open, so they are not paid for again."""
        if self._has_success:
            return
        failures: list[RowError] = []
        for _, pending in self._pending_rows(list(self._unwritten)):
            for outcome in map(results.outcome, pending.staged.values()):
                if isinstance(outcome, dict):
                    self._has_success = True
                    return
                if (
                    outcome
                    and outcome.cause == "bad_response"
                    and len(failures) < FAILED_ROWS_TO_STOP
                ):
                    failures.append(outcome)
        if len(failures) == FAILED_ROWS_TO_STOP:
            raise FatalError(
                self._context.message(
                    "No answer can be read, so the rows stay pending. Fix backend.response and "
                    f"run again: the same answers are read, and no job is started. {failures[0]}"
                )
            )

    def _next_submission(self, number: int, results: BatchResults) -> CloudJobSpec:
        folder = self._batch.round_folder(number)
        is_first = number == 1
        wanted = list(results.missing)
        if results.known_good:
            # The control: if this is not answered again, the job is at fault, and not its rows.
            wanted.append(results.known_good)
        elif self._fail_fast and not is_first:
            # The model may be at fault, and a sample will show that.
            wanted = wanted[:: math.ceil(len(wanted) / _TRIAL_REQUESTS)]
        inputs: dict[str, Sequence[str]]
        if not self._has_lines:
            inputs = {key: [key] for key in wanted}
        elif is_first:
            inputs = {lines_file(folder, unit): keys for unit, keys in self._keys.items() if keys}
        else:
            inputs = self._regroup(number, set(wanted))
        return CloudJobSpec(
            name=f"{self._batch.name}-{number}",
            folder=folder,
            inputs=inputs,
            lines=self._has_lines,
            content_type=self._backend.content_type(self._content_types),
            batch_size=self._backend.batch_size if is_first else 1,
        )

    def _regroup(self, number: int, wanted: set[str]) -> dict[str, Sequence[str]]:
        """Copy the wanted lines of the first round's files into smaller ones."""
        folder = self._batch.round_folder(number)
        size = max(map(len, self._keys.values()))
        if self._service.loses_whole_files:
            quartered = size // 4 ** (number - 1)
            size = max(min(math.ceil(len(wanted) / _FILES_PER_ROUND), quartered), 1)
        inputs: dict[str, Sequence[str]] = {}
        for unit, keys in self._keys.items():
            if wanted.isdisjoint(keys):
                continue
            data = self._stores.read(lines_file(self._batch.round_folder(1), unit))
            all_lines = zip(keys, data.split(b"\n")[:-1], strict=True)
            lines = [(key, line) for key, line in all_lines if key in wanted]
            groups = {
                lines_file(folder, f"{unit}-{start}"): lines[start : start + size]
                for start in range(0, len(lines), size)
            }
            list(thread_map(self._write_group, groups.items()))
            inputs |= {uri: [key for key, _ in group] for uri, group in groups.items()}
        return inputs

    def _write_group(self, group: tuple[str, list[tuple[str, bytes]]]) -> None:
        uri, lines = group
        self._batch_state.stores.write(uri, b"".join(line + b"\n" for _, line in lines))

    def _stage_parts(self, units: list[str], results: BatchResults) -> Iterator[UnitResult]:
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
            part = PartBuilder(self._context, work, pending.table)
            answers = {}
            for position, row in pending.staged.items():
                outcome = results.outcome(row)
                if isinstance(outcome, RowError):
                    part.fail(position, outcome)
                elif outcome is not None:
                    answers[position] = outcome
            part.add(Answered(list(answers), list(answers.values())))
            if result := part.stage_settled():
                yield result

    def _pending_rows(self, units: list[str]) -> Iterator[tuple[str, PendingRows]]:
        return zip(units, thread_map(self._batch_state.pending_rows, units), strict=True)
