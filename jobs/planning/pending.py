"""Decides what is left to do, as work items: for a resumed run, for `--limit` and for `retry`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from shardwork.connectors import uris
from shardwork.connectors.errors import StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.text import counted
from shardwork.connectors.threads import thread_map
from shardwork.jobs.config.input import compares_rows
from shardwork.jobs.config.job import Job
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import RunContext, UnitOutcome, WorkItem
from shardwork.jobs.output import source_column
from shardwork.jobs.output.state import OutputFolder, OutputState
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.planning.diff import InputChanges
from shardwork.jobs.planning.moved_rows import MovedRows
from shardwork.jobs.worker.read import UnreadFile, rows_to_run

SAMPLE_SPLITS = 8


class WorkSource(ABC):
    """The source of a run's work. It writes nothing before `store`, so checks can come first."""

    sample: Sequence[Split]
    """A few splits of the work. Empty if there is none."""
    changes: InputChanges
    new_files: Sequence[Entry] = ()
    """Files that have been listed, and are in no unit yet."""
    rows: int
    """About how many the work items so far will hold."""
    ended = True
    """Whether `rows` is all of them."""
    held_back = False
    """Whether there may be files that it has not planned."""

    def plan(self, job: Job, pool: Pool) -> None:  # noqa: B027
        """Group the first new files into units for this pool."""

    @abstractmethod
    def store(self, writer: Writer, *, in_background: bool) -> None:
        """Store what it adds to the plan. The rest of a long listing may follow `in_background`."""

    @abstractmethod
    def work_items(self) -> Iterator[WorkItem]: ...

    def observer(self) -> Callable[[UnitOutcome], None]:
        """Called when the executor starts. Returns what is to be told of each outcome."""
        return lambda outcome: None

    def finish(self) -> None:
        """Close it after the work is done, and raise any error that ended it early."""
        self.close()

    def close(self) -> None:  # noqa: B027
        """Store nothing more."""


def pending_work(state: OutputState, unit: str, excluded: Collection[str]) -> WorkItem | None:
    """What is left of an unfinished unit, without the `excluded` files."""
    planned = state.plan.splits(unit) if unit in state.plan.rows else []
    splits = [split for split in planned if split.uri not in excluded]
    if not splits:
        return None
    rows = min(state.rows_left(unit), sum(split.rows for split in splits))
    is_complete = len(splits) == len(planned)
    return WorkItem(unit, splits, rows, has_part=unit in state.parts, is_complete=is_complete)


def limit_rows(
    context: RunContext, work_items: Iterable[WorkItem], rows: int
) -> Iterator[WorkItem]:
    """The first work items, cut to exactly this many rows, so no others reach the model."""
    if rows <= 0:
        return
    for work in work_items:
        try:
            count = sum(map(len, rows_to_run(context, work)))
        except UnreadFile:
            # Its worker finds the same, and reports it.
            count = 0
        taken = min(count, rows)
        yield replace(work, rows=taken, limit=taken)
        rows -= taken
        if rows <= 0:
            return


class FailedRows(WorkSource):
    """The work of a retry, which lists nothing and plans no unit."""

    def __init__(
        self, output: OutputFolder, state: OutputState, job: Job, causes: Collection[str]
    ) -> None:
        failed: dict[str, list[dict[str, str]]] = {}
        files_by_source: dict[str, dict[str, str | None]] = {}
        splits_by_unit: dict[str, list[Split]] = {}
        for unit, rows in output.failures(state, causes):
            splits = state.plan.splits(unit)
            failed[unit] = rows if compares_rows(job.input) else []
            file_of = source_column.file_finder(splits)
            files_by_source[unit] = {row["source"]: file_of(row["source"]) for row in rows}
            files = set(files_by_source[unit].values())
            splits_by_unit[unit] = [split for split in splits if split.uri in files]

        by_file = {split.uri: split for splits in splits_by_unit.values() for split in splits}
        self.changes = _changes_since(output, state, list(by_file.values()))
        readable = by_file.keys() - {*self.changes.removed, *self.changes.changed}
        self._work_items = []
        if compares_rows(job.input) and (
            by_file.keys() - readable or _has_two_versions(splits_by_unit)
        ):
            self._find_moved(output, state, job, failed, set(by_file))
            files_by_source = {}
        for unit, files_of_unit in files_by_source.items():
            redo = frozenset(source for source, file in files_of_unit.items() if file in readable)
            if not redo:
                continue
            splits = [split for split in splits_by_unit[unit] if split.uri in readable]
            is_complete = unit not in state.partial and unit not in state.plan.closed
            self._work_items.append(
                WorkItem(unit, splits, len(redo), has_part=True, redo=redo, is_complete=is_complete)
            )
        self.rows = sum(work.rows for work in self._work_items)
        self.sample = [work.splits[0] for work in self._work_items[:SAMPLE_SPLITS]]

    def _find_moved(
        self,
        output: OutputFolder,
        state: OutputState,
        job: Job,
        failed: dict[str, list[dict[str, str]]],
        files: set[str],
    ) -> None:
        self.changes = InputChanges()
        all_rows = [row for rows in failed.values() for row in rows]
        moved = MovedRows(output.own_stores, job, all_rows, files)
        for unit, rows in failed.items():
            work = moved.work_item(unit, rows, is_complete=unit not in state.partial)
            self._work_items += [work] if work.rows else []
        if lacking := len(all_rows) - sum(work.rows for work in self._work_items):
            self.changes.warnings.append(
                f"The input has changed, and has no record or several for the id of "
                f"{counted(lacking, 'failed row')}."
            )

    def store(self, writer: Writer, *, in_background: bool) -> None:
        writer.amend_plan([], self.changes.accepted)

    def work_items(self) -> Iterator[WorkItem]:
        return iter(self._work_items)


def _has_two_versions(splits_by_unit: dict[str, list[Split]]) -> bool:
    versions = {
        (split.uri, split.version) for splits in splits_by_unit.values() for split in splits
    }
    return len(versions) > len(dict(versions))


def _changes_since(output: OutputFolder, state: OutputState, splits: list[Split]) -> InputChanges:
    """What has become of the files of failed rows.

    A media file is read as it is now, since fixing it is the usual reason for a retry. A changed
    record file cannot be, since its records have moved.
    """
    changes = InputChanges()
    versions = thread_map(partial(_current_version, output), [split.uri for split in splits])
    for split, version in zip(splits, versions, strict=True):
        is_accepted = version == state.plan.version(split)
        if format_of(split).is_one_row:
            if version and not is_accepted:
                changes.accepted[split.uri] = version
        elif version is None:
            changes.removed.append(split.uri)
        elif version and version != split.version:
            changes.changed.append(split.uri)
            if not split.size:
                name = uris.display(split.uri)
                changes.warnings.append(f"{name} has records now. To read them, run the job.")
            elif not is_accepted:
                changes.blocked.append(split.uri)
            else:
                changes.warnings.append(
                    f"{uris.display(split.uri)} changed and its old rows were kept, so they cannot "
                    "be retried. To redo the file, touch it and run with input.on_change: replace."
                )
    return changes


def _current_version(output: OutputFolder, uri: str) -> str | None:
    """A file's version: None if it is gone, or empty if the store fails and a worker must check."""
    try:
        entry = output.own_stores.with_attempts(3).stat(uri)
    except StoreError:
        return ""
    return entry.version if entry else None
