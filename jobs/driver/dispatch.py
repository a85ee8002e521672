"""Hands a run's work items to its executor, and their outcomes to the committer."""

from collections.abc import Callable
from contextlib import closing
from itertools import chain, islice

from shardwork.jobs.driver.committer import Committer
from shardwork.jobs.executors.base import Executor
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import Outcomes, RunContext, UnitOutcome, WorkItem
from shardwork.jobs.monitoring.progress import Progress
from shardwork.jobs.planning.pending import WorkSource, limit_rows

_SHORT_JOB_UNITS = 256


def dispatch(
    context: RunContext,
    source: WorkSource,
    rows_allowed: int | None,
    executor: Executor,
    choose_pool: Callable[[int | None], Pool],
    committer: Committer,
    progress: Progress,
) -> None:
    """Run what the source has. `choose_pool` is given the number of units, where that is known."""
    work_items = source.work_items()
    if rows_allowed is not None:
        work_items = limit_rows(context, work_items, rows_allowed)

    # A short job is counted first, so that it starts no more workers than it has units.
    if not executor.streams:
        first, is_all = list(work_items), True
    elif source.ended or rows_allowed:
        first = list(islice(work_items, _SHORT_JOB_UNITS))
        is_all = len(first) < _SHORT_JOB_UNITS
    else:
        first, is_all = [], False
    if is_all and not first:
        return
    first_rows = sum(work.rows for work in first)

    def planned_rows() -> tuple[int, bool]:
        """The rows so far, and whether they are all."""
        if is_all:
            return first_rows, True
        if rows_allowed is not None and rows_allowed <= source.rows:
            return rows_allowed, True
        return source.rows, source.ended

    expected_rows: dict[str, int] = {}

    def expect(work: WorkItem) -> WorkItem:
        expected_rows[work.unit] = work.rows
        return work

    pool = choose_pool(len(first) if is_all else None)
    progress.begin(planned_rows, pool.describe())
    observe = source.observer()
    outcomes = _observed(
        executor.run(context, map(expect, chain(first, work_items)), pool), observe
    )
    committer.commit_all(context, outcomes, expected_rows, streams=executor.streams)


def _observed(outcomes: Outcomes, observe: Callable[[UnitOutcome], None]) -> Outcomes:
    with closing(outcomes):
        for outcome in outcomes:
            observe(outcome)
            yield outcome
