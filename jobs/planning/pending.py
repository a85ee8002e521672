"""Decides what is left to do, as orders for the workers."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

from shardwork.connectors import uris
from shardwork.connectors.errors import StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map
from shardwork.jobs.messages import RunContext, WorkItem
from shardwork.jobs.output import row_keys
from shardwork.jobs.output.state import Output, OutputState
from shardwork.jobs.planning.diff import Changes
from shardwork.jobs.worker.read import FileChanged, rows_to_run


def pending_work(state: OutputState, unit: str, held: Collection[str]) -> WorkItem | None:
    """What is left of an unfinished unit, without the files that are `held` back."""
    planned = state.plan.splits(unit) if unit in state.plan.rows else []
    if not (splits := [split for split in planned if split.uri not in held]):
        return None
    rows = min(state.rows_left(unit), sum(split.rows for split in splits))
    return WorkItem(
        unit, splits, rows, unit in state.parts, is_complete=len(splits) == len(planned)
    )


def limited(context: RunContext, work_items: Iterable[WorkItem], rows: int) -> Iterator[WorkItem]:
    """The first orders, cut to exactly this many rows, so that no others reach the model."""
    if rows <= 0:
        return
    for work in work_items:
        try:
            count = len(rows_to_run(context, work))
        except FileChanged:
            # Its worker finds the same, and reports it.
            count = 0
        take = min(count, rows)
        yield replace(work, rows=take, take=take)
        if (rows := rows - take) <= 0:
            return


class Retrying:
    """Stands in for the planner in a retry, which lists nothing and plans no unit."""

    new: tuple[Entry, ...] = ()
    ended, held_back = True, False

    def __init__(self, output: Output, state: OutputState, causes: Collection[str]) -> None:
        self._work_items, self.changes = _retry_orders(output, state, causes)
        self.rows = sum(work.rows for work in self._work_items)
        self.sample = [work.splits[0] for work in self._work_items[:8]]

    def work_items(self) -> Iterator[WorkItem]:
        return iter(self._work_items)


def _retry_orders(
    output: Output, state: OutputState, causes: Collection[str]
) -> tuple[list[WorkItem], Changes]:
    """Orders for the failed rows, and what has become of their files.

    A media file is read as it is now, since mending it is the usual reason for a retry. A changed
    record file cannot be, since its records have moved.
    """
    plan, changes = state.plan, Changes()
    failed: dict[str, dict[str, str | None]] = {}
    holding: dict[str, list[Split]] = {}
    for unit, rows in output.failures(state, causes):
        file_of = row_keys.file_finder(plan.splits(unit))
        failed[unit] = {row["source"]: file_of(row["source"]) for row in rows}
        named = set(failed[unit].values())
        holding[unit] = [split for split in plan.splits(unit) if split.uri in named]
    splits = {split.uri: split for some in holding.values() for split in some}
    versions = thread_map(partial(_version, output), splits)
    for split, now in zip(splits.values(), versions, strict=True):
        if format_of(split).is_one_row:
            if now and now != plan.version(split):
                changes.accepted[split.uri] = now
        elif now is None:
            changes.removed.append(split.uri)
        elif now and now != split.version:
            changes.changed.append(split.uri)
            if now != plan.version(split):
                changes.blocked.append(split.uri)
            else:
                changes.warnings.append(
                    f"{uris.display(split.uri)} changed and its old rows were kept, so they cannot "
                    "be retried. To redo the file, touch it and run with input.on_change: replace."
                )
    files = splits.keys() - {*changes.removed, *changes.changed}

    work_items = []
    for unit, file_by_source in failed.items():
        if redo := frozenset(source for source, file in file_by_source.items() if file in files):
            chosen = [split for split in holding[unit] if split.uri in files]
            is_complete = unit not in state.open
            work_items.append(
                WorkItem(unit, chosen, len(redo), True, redo, is_complete=is_complete)
            )
    return work_items, changes


def _version(output: Output, uri: str) -> str | None:
    """None if the file is gone, and empty if the store will not say. The worker sorts that out."""
    try:
        entry = output.stores.with_attempts(3).stat(uri)
    except StoreError:
        return ""
    return entry.version if entry else None
