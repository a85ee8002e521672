"""Turns a listing into stored units and orders, in a thread of its own while the workers run."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.listing import Listing
from shardwork.connectors.stores.driver import Entry
from shardwork.jobs.config.job import Job
from shardwork.jobs.messages import WorkItem
from shardwork.jobs.output.state import Output, OutputState
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.planning import discovery
from shardwork.jobs.planning.diff import Changes, ListingDiff
from shardwork.jobs.planning.pending import pending_work
from shardwork.jobs.planning.units import UnitSize

_SEGMENT_SECONDS = 5
_LAST_WRITE_SECONDS = 5

_log = logging.getLogger(__name__)


class _Step(NamedTuple):
    units: list[list[Split]]
    changes: Changes | None
    """Given once, when the listing has ended."""
    last: bool


class Planner:
    """Until `store` it only reads, so that every check can come before the first change."""

    def __init__(
        self, job: Job, output: Output, before: OutputState, listing: Listing, full: bool
    ) -> None:
        """Lists until there is work. In a `full` output, `--limit` leaves no room for any."""
        self._job, self._stores, self._listing = job, output.stores, listing
        self._state, self._survey = before, ListingDiff(output, before)
        self._unconfirmed = deque(unit for unit in before.plan.rows if not before.is_done(unit))
        self._ready: SimpleQueue[str | None] = SimpleQueue()
        self._held: set[str] = set()
        self._storing, self._stopped = threading.Lock(), False
        self._wanted = threading.Event()
        self._error: BaseException | None = None
        self.changes = Changes()
        self.new: list[Entry] = []
        """Files that have been listed, and are in no unit yet."""
        self.rows = sum(map(before.rows_left, self._unconfirmed))
        """About how many the orders so far will hold."""
        self.ended = False
        self._look_further()
        while not listing.ended and (self._needs_all() or not (self.new or self._confirmed())):
            self._look_further()
        self.held_back = full and bool(self.new or not listing.ended)
        if full:
            self.new, self.changes = [], replace(self.changes, dropped=[])
            self._unconfirmed.clear()
        self._full = full
        self.sample = [] if full else self._some_splits()
        """A few pieces of the work. Empty if there is none."""

    def cut(self, size: UnitSize) -> None:
        self._steps = self._cutting(size)
        self._first = next(self._steps)

    def store(self, writer: Writer, whole: bool) -> None:
        """Stores the first units, and the rest in the background unless the `whole` is wanted."""
        self._state = writer.state
        if not self.sample:
            self._store(writer, _Step([], self.changes, last=not self._full))
            return
        self._store(writer, self._first)
        if whole or self.ended:
            for step in self._steps:
                self._store(writer, step)
        else:
            threading.Thread(target=self._go_on, args=(writer,), daemon=True).start()

    def work_items(self) -> Iterator[WorkItem]:
        """Waits for each, until the listing has ended."""
        while True:
            if self._ready.empty():
                self._wanted.set()
            if not (unit := self._ready.get()):
                return
            if work := pending_work(self._state, unit, self._held):
                yield work

    def close(self, patient: bool = False) -> None:
        """No segment is stored after this. If `patient`, raises what ended the listing early."""
        self._stopped = True
        self._wanted.set()
        self._ready.put(None)
        if self._storing.acquire(timeout=-1 if patient else _LAST_WRITE_SECONDS):
            self._storing.release()
        self.held_back |= not (self.ended or self._full)
        if patient and self._error:
            raise self._error

    def _look_further(self) -> None:
        given = self._job.input
        self.new += self._survey.new_files(self._listing.batch())
        if self._listing.ended:
            changes = self._survey.conclude(self._listing.covers, given.on_change, given.prepared)
            self.new = [] if given.prepared and changes.blocked else self.new + changes.new
            self.changes, self._held = changes, changes.outside.union(changes.blocked)

    def _needs_all(self) -> bool:
        """Prepared parts replace each other, and a kept column must fit every Parquet file."""
        given = self._job.input
        typed = isinstance(given.keep, list) and given.keep and not self._state.stored_job
        formats = (format_of(split) for split in discovery.as_splits(self._job, self.new[:8]))
        return given.prepared or bool(typed and any(format.has_schema for format in formats))

    def _confirmed(self) -> bool:
        """Whether the next unit of an earlier run can start before the listing ends."""
        waiting = self._unconfirmed
        return bool(waiting) and self._survey.confirms(self._state.plan.splits(waiting[0]))

    def _some_splits(self) -> list[Split]:
        if self.new:
            return discovery.as_splits(self._job, self.new[:8])
        left_out = self.changes.left_out
        work_items = (pending_work(self._state, unit, left_out) for unit in self._unconfirmed)
        return next((work.splits[:8] for work in work_items if work), self._uncut()[:8])

    def _uncut(self) -> list[Split]:
        """The rests of the files that an earlier run was still cutting."""
        left_out = self.changes.left_out
        return [rest for uri, rest in self._state.plan.uncut.items() if uri not in left_out]

    def _cutting(self, size: UnitSize) -> Iterator[_Step]:
        while True:
            ended, files, self.new = self._listing.ended, self.new, []
            splits = (self._uncut() if ended else []) + discovery.as_splits(self._job, files)
            changes = self.changes if ended else None
            units: list[list[Split]] = []
            count, due = 0, time.monotonic() + _SEGMENT_SECONDS
            for unit in discovery.plan_units(self._stores, self._job, splits, size, taper=ended):
                if units and (
                    count >= self._stores.tuning.segment_splits or time.monotonic() > due
                ):
                    yield _Step(units, changes, last=False)
                    units, changes, count, due = [], None, 0, time.monotonic() + _SEGMENT_SECONDS
                units.append(unit)
                count += len(unit)
            yield _Step(units, changes, last=ended)
            if ended:
                return
            self._look_further()

    def _store(self, writer: Writer, step: _Step) -> None:
        if step.changes:
            writer.amend_plan(step.changes.dropped, step.changes.accepted)
        while self._unconfirmed and (step.changes or self._confirmed()):
            self._ready.put(self._unconfirmed.popleft())
        if step.units or (step.last and not writer.state.plan.listed):
            for unit in writer.extend_plan(step.units, listed=step.last):
                self.rows += writer.state.plan.rows[unit]
                self._ready.put(unit)
        if step.last:
            self.ended = True
            self._ready.put(None)

    def _go_on(self, writer: Writer) -> None:
        # While the workers have enough to start on, listing would only slow their start.
        self._wanted.wait(self._stores.tuning.listing_pause_seconds)
        try:
            for step in self._steps:
                with self._storing:
                    if self._stopped:
                        return
                    self._store(writer, step)
        except BaseException as error:
            self._error = error
            if not self._stopped:
                _log.warning("The listing has stopped. What is planned is still run. %s", error)
            self._ready.put(None)
