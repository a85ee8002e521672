"""Takes a batch from its staged requests to its parts, sending again what a round has lost."""

import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from shardwork.connectors.cloud_batch.service import Status, Submission
from shardwork.connectors.errors import FatalError, RowError, StoreError
from shardwork.connectors.ratelimit.coordinator import REFUSALS_TO_STOP
from shardwork.connectors.text import counted
from shardwork.connectors.threads import thread_map
from shardwork.inference.backends.cloud_batch import CloudBatchBackend
from shardwork.jobs.cloud_batch.losses import Losses, judge
from shardwork.jobs.cloud_batch.pending_rows import PendingRows, lines_file
from shardwork.jobs.cloud_batch.poll import JobPoller
from shardwork.jobs.cloud_batch.results import BatchResults
from shardwork.jobs.cloud_batch.state import Batch, BatchState
from shardwork.jobs.messages import RunContext, UnitResult, WorkItem
from shardwork.jobs.output.state import OutputState
from shardwork.jobs.worker.write import stage_outcomes

# Each round pays for machines to start, so groups shrink at once to about this many objects.
_FILES_IN_A_ROUND = 5000
_TRIAL_REQUESTS = 100

_log = logging.getLogger(__name__)


class Resubmitter:
    """Everything here can be done again after a crash, from the ledger and the staging folder."""

    def __init__(
        self,
        context: RunContext,
        ledger: BatchState,
        batch: Batch,
        state: OutputState,
        show: Callable[[str], None],
    ) -> None:
        backend = context.backend
        assert isinstance(backend, CloudBatchBackend)
        self._context, self._ledger, self._batch, self._state = context, ledger, batch, state
        self._backend, self._task = backend, backend.task(context.job.limits, None)
        self._service, self._stores, self._show = backend.service(), context.output.stores, show
        self._cloud = JobPoller(self._service, ledger, context.job.limits.outage_timeout, show)
        self._lines = self._task.wire.request.encoding != "raw"
        self._lands_all = batch.retry or context.job.limits.lands_all
        self._keys: dict[str, list[str]] = {}
        self._unlanded = dict.fromkeys(batch.units)
        self._types: set[str] = set()
        for unit, ticket in self._tickets(batch.units):
            self._keys[unit] = ticket.keys
            self._types.update(
                p.entry.content_type for row in ticket.rows.values() for p in row.chunks
            )

    def receipts(self) -> Generator[UnitResult, None, None]:
        """Each is published before the next is asked for."""
        batch, number, stop = self._batch, 0, None
        every_key = (key for keys in self._keys.values() for key in keys)
        with closing(BatchResults(self._task, every_key)) as answers:
            while answers.missing and not stop:
                number += 1
                if fresh := number > len(batch.rounds):
                    try:
                        self._ledger.add_round(batch, self._next(number, answers))
                    except StoreError as error:
                        stop = f"What was staged cannot be sent again, so it stays pending. {error}"
                        break
                sent = self._ledger.submission(number)
                status = batch.rounds[number - 1].ended or self._submit_and_wait(sent, fresh)
                self._show(f"Collecting {sent.name}")
                stop = self._collect(number, sent, status, answers)
                self._refuse_unreadable(answers)
                waiting = answers.missing.keys()
                ready = [unit for unit in self._unlanded if waiting.isdisjoint(self._keys[unit])]
                yield from self._land(ready if answers.witness else [], answers)
            if answers.witness or not stop:
                yield from self._land(list(self._unlanded), answers)
        self._ledger.close(batch)
        if stop:
            raise FatalError(stop)

    def _submit_and_wait(self, submission: Submission, fresh: bool) -> Status:
        try:
            return self._cloud.submit_and_wait(self._batch, submission, fresh)
        except FatalError:
            if not self._batch.rounds:
                self._ledger.close(self._batch)
            raise

    def _collect(
        self, number: int, sent: Submission, status: Status, answers: BatchResults
    ) -> str | None:
        """Gives the reason to stop, if there is one."""
        keys = [key for some in sent.inputs.values() for key in some]
        witnessed = any(key not in answers.missing for key in keys)
        gained, repeated, remark = answers.add(self._service.results(sent, status, self._stores))
        if not (lost := [key for key in keys if key in answers.missing]):
            return None
        files_fall = self._service.loses_whole_files
        alone = len(keys) == len(sent.inputs) if files_fall else sent.batch_size == 1
        losses = Losses(status.ending, alone, len(lost), gained, repeated if witnessed else None)
        verdict = judge(losses, self._context.has_success, self._lands_all)
        reason = " ".join(filter(None, [status.reason, remark]))
        about = f"The cloud job {sent.name} ended as {status.state}"
        if verdict == "stop":
            said = next(filter(None, (answers.missing[key] for key in lost)), "")
            about += " with no answer at all" * (not gained and not repeated)
            return self._context.message(
                f"{about}, so its unanswered rows stay pending. {reason} {said}"
            )
        # A row that the service names has been tried. Another gets a second chance.
        for key in lost if verdict == "fail" else ():
            if number > 1 or answers.missing[key]:
                answers.fail(key, reason)
        if left := sum(key in answers.missing for key in lost):
            _log.warning(
                "%s, and lost %s. Submitting again. %s", about, counted(left, "request"), reason
            )
        return None

    def _refuse_unreadable(self, answers: BatchResults) -> None:
        """The batch stays open, so that its answers are read again and not paid for again."""
        if self._context.has_success:
            return
        failures: list[RowError] = []
        for _, ticket in self._tickets(list(self._unlanded)):
            for outcome in map(answers.outcome, ticket.rows.values()):
                if isinstance(outcome, dict):
                    self._context = replace(self._context, has_success=True)
                    return
                if outcome and outcome.cause == "bad_response":
                    failures.append(outcome)
                    del failures[REFUSALS_TO_STOP:]
        if len(failures) >= REFUSALS_TO_STOP:
            raise FatalError(
                self._context.message(
                    "No answer can be read, so the rows stay pending. Mend backend.response and "
                    f"run again: the same answers are read, and no job is started. {failures[0]}"
                )
            )

    def _next(self, number: int, answers: BatchResults) -> Submission:
        folder, wanted, first = self._batch.round_folder(number), list(answers.missing), number == 1
        if answers.witness:
            # If this is not answered again, the job is at fault, and not its rows.
            wanted.append(answers.witness)
        elif not (first or self._lands_all):
            # The model may be at fault, and a sample will show that.
            wanted = wanted[:: math.ceil(len(wanted) / _TRIAL_REQUESTS)]
        inputs: dict[str, Sequence[str]] = {key: [key] for key in wanted}
        if self._lines and first:
            inputs = {lines_file(folder, unit): keys for unit, keys in self._keys.items() if keys}
        elif self._lines:
            inputs = self._regroup(number, set(wanted))
        content_type, size = self._backend.content_type(self._types), self._backend.batch_size
        name = f"{self._batch.name}-{number}"
        return Submission(name, folder, inputs, self._lines, content_type, size if first else 1)

    def _regroup(self, number: int, wanted: set[str]) -> dict[str, Sequence[str]]:
        """Copy the wanted lines of the first round's files into smaller ones."""
        folder, size = self._batch.round_folder(number), max(map(len, self._keys.values()))
        if self._service.loses_whole_files:
            size = max(min(math.ceil(len(wanted) / _FILES_IN_A_ROUND), size >> 2 * (number - 1)), 1)
        inputs: dict[str, Sequence[str]] = {}
        for unit, keys in self._keys.items():
            if wanted.isdisjoint(keys):
                continue
            data = self._stores.read(lines_file(self._batch.round_folder(1), unit))
            pairs = [p for p in zip(keys, data.split(b"\n")[:-1], strict=True) if p[0] in wanted]
            groups = {
                lines_file(folder, f"{unit}-{start}"): pairs[start : start + size]
                for start in range(0, len(pairs), size)
            }
            list(thread_map(self._write_group, groups.items()))
            inputs |= {uri: [key for key, _ in group] for uri, group in groups.items()}
        return inputs

    def _write_group(self, group: tuple[str, list[tuple[str, bytes]]]) -> None:
        self._ledger.stores.write(group[0], b"".join(line + b"\n" for _, line in group[1]))

    def _land(self, units: list[str], answers: BatchResults) -> Iterator[UnitResult]:
        for unit, ticket in self._tickets(units):
            del self._unlanded[unit]
            splits, has_part = self._state.plan.splits(unit), unit in self._state.parts
            work = WorkItem(
                unit,
                splits,
                len(ticket.table),
                has_part,
                ticket.redo,
                is_complete=ticket.is_complete,
            )
            outcomes = {row: answers.outcome(asked) for row, asked in ticket.rows.items()}
            if receipt := stage_outcomes(self._context, work, ticket.table, outcomes):
                yield receipt

    def _tickets(self, units: list[str]) -> Iterator[tuple[str, PendingRows]]:
        tickets = thread_map(
            partial(PendingRows.read, self._stores), map(self._ledger.ticket, units)
        )
        return zip(units, tickets, strict=True)
