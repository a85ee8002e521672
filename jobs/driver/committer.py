"""Decides which of the workers' staged parts are committed, and when a run stops early."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError
from shardwork.connectors.ratelimit.coordinator import Usage
from shardwork.jobs.driver.commit_pool import CommitPool
from shardwork.jobs.driver.saved_rows import SavedRows
from shardwork.jobs.messages import (
    Abort,
    InputChanged,
    Outcomes,
    PartialResult,
    RunContext,
    UnitOutcome,
    UnitResult,
    staged_result,
    usage_of,
)
from shardwork.jobs.monitoring.progress import Progress
from shardwork.jobs.monitoring.timing import Timing
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.writer import Writer


class Committer:
    """Commits a run's results, and keeps its totals."""

    def __init__(self, writer: Writer, progress: Progress, *, is_retry: bool) -> None:
        self.changed_files: set[str] = set()
        """Input files that changed while they were read."""
        self.unread_files: dict[str, str] = {}
        """Record files that could not be read to their end, with the reason."""
        self.usage = Usage()
        self.timing = Timing()
        self.processed = RowCounts()
        """The rows that have been committed."""
        self.truncated = 0
        self._writer = writer
        self._progress = progress
        self._is_retry = is_retry
        self._shown_early: dict[str, int] = {}
        self._counting = threading.Lock()

    def commit_all(
        self,
        context: RunContext,
        outcomes: Outcomes,
        expected_rows: dict[str, int],
        *,
        streams: bool,
    ) -> None:
        """Commit each unit of `expected_rows` once. Raises FatalError if the workers give up.

        Unless the executor `streams`, all rows have been paid for, so failures stop nothing.
        """
        self._writer.mark_incomplete()
        if not self._is_retry:
            self._writer.begin_run()
        may_stop = streams and not self._is_retry
        max_failure_rate = context.job.limits.max_failure_rate
        # A cloud batch is closed as soon as its last result has been taken, so that must be stored.
        concurrent = streams and uris.scheme(context.output.uri) != "file"
        saved = SavedRows(context, self._writer, expected_rows, self._show_saved)
        with CommitPool(concurrent=concurrent) as pool, saved, closing(outcomes):
            for result in self._results_to_commit(outcomes):
                if result.unit not in expected_rows:
                    continue
                with saved.lock:
                    rows = expected_rows.pop(result.unit)
                pool.submit(partial(self._commit, result, rows))
                if may_stop and self.processed.should_stop(max_failure_rate):
                    return

    def _commit(self, result: UnitResult, expected_rows: int) -> None:
        self._writer.commit(result.unit, result.staged, result.part, is_complete=result.is_complete)
        if result.spilled:
            self._writer.discard_spilled(result.spilled)
        with self._counting:
            self.processed.add(result.processed)
            self.truncated += result.truncated
            shown = self._shown_early.pop(result.unit, 0)
            rest = replace(result.processed, rows=result.processed.rows - shown)
            self._progress.advance(rest, expected_rows - shown)

    def _show_saved(self, unit: str, rows: int) -> None:
        with self._counting:
            more = rows - self._shown_early.get(unit, 0)
            self._shown_early[unit] = rows
            self._progress.advance(RowCounts(more), more)

    def _results_to_commit(self, outcomes: Iterable[UnitOutcome]) -> Iterator[UnitResult]:
        """The staged parts among the outcomes."""
        for outcome in outcomes:
            self.usage = max(self.usage, usage_of(outcome))
            if result := staged_result(outcome):
                self.timing += result.timing
                yield result
            if isinstance(outcome, Abort | PartialResult):
                raise FatalError(outcome.message)
            if isinstance(outcome, InputChanged) and outcome.reason:
                self.unread_files[outcome.uri] = outcome.reason
                if outcome.unit not in self._writer.state.parts:
                    self._writer.mark_open(outcome.unit)
            elif isinstance(outcome, InputChanged):
                self.changed_files.add(outcome.uri)
