"""Turns a listing into stored units, in a thread of its own while the workers run."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.listing import Listing
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.text import counted
from shardwork.jobs.config.job import Job
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import UnitOutcome, WorkItem
from shardwork.jobs.output.state import OutputFolder, OutputState
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.planning import discovery
from shardwork.jobs.planning.diff import InputChanges, ListingDiff
from shardwork.jobs.planning.earlier_units import EarlierUnits
from shardwork.jobs.planning.pending import SAMPLE_SPLITS, WorkSource, pending_work
from shardwork.jobs.planning.row_cost import RowCost
from shardwork.jobs.planning.units import choose_unit_size, first_units, plan_units

_SEGMENT_SECONDS = 5
_LAST_WRITE_SECONDS = 5
_MAX_TRIAL_ROUNDS = 3

_log = logging.getLogger(__name__)


class _NextSegment(NamedTuple):
    """New units that are ready to be stored."""

    units: list[list[Split]]
    changes: InputChanges | None
    """Given once, when the listing has ended."""
    is_last: bool
    is_trial: bool = False
    """The next segment waits for the outcomes of these units."""


class Planner(WorkSource):
    """The work of a run: the unfinished units of earlier runs, and units for new files."""

    def __init__(
        self,
        job: Job,
        output: OutputFolder,
        before: OutputState,
        listing: Listing,
        *,
        is_full: bool,
    ) -> None:
        """List until there is work. `is_full` if `--limit` allows no more."""
        self._job = job
        self._stores = output.stores
        self._listing = listing
        self._state = before
        self._is_full = is_full
        self._diff = ListingDiff(output, before)
        self._earlier = EarlierUnits(output, before, listing, self._diff)
        self._ready: SimpleQueue[str | None] = SimpleQueue()
        self._excluded: set[str] = set()
        self._storing = threading.Lock()
        self._looking_up = threading.Lock()
        self._stopped = False
        self._wants_work = threading.Event()
        self._error: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._cost = RowCost()
        self._is_measured = False
        self._trial_units: set[str] = set()
        self._is_running = False
        self.changes = InputChanges()
        self.new_files: list[Entry] = []
        self.rows = self._earlier.rows
        self.ended = False

        # A prepared input is compared whole, since its parts replace each other.
        self._may_look_up = not (listing.is_exhausted or is_full or job.input.prepared)
        if looked_up := self._may_look_up and self._earlier.look_up():
            self.sample = before.plan.splits(looked_up[0])[:SAMPLE_SPLITS]
            self._release(looked_up)
            return
        self._list_more()
        while not listing.ended and not self._can_start():
            self._list_more()
        if is_full:
            self.held_back = bool(self.new_files) or not listing.ended
            self.new_files = []
            self.changes = replace(self.changes, dropped=[])
            self._earlier.take_all()
        self.sample = [] if is_full else self._sample()

    def plan(self, job: Job, pool: Pool) -> None:
        self._size = choose_unit_size(self._stores, job, pool, self.sample)
        self._segments = self._plan_segments()
        self._first = next(self._segments)

    def store(self, writer: Writer, *, in_background: bool) -> None:
        self._state = writer.state
        if not self.sample:
            self._store(writer, _NextSegment([], self.changes, is_last=not self._is_full))
            return
        self._store(writer, self._first)
        if in_background and not self.ended:
            self._thread = threading.Thread(target=self._store_the_rest, args=[writer], daemon=True)
            self._thread.start()
            return
        self._cost.abandon()
        for segment in self._segments:
            self._store(writer, segment)

    def work_items(self) -> Iterator[WorkItem]:
        """Waits for each, until the listing has ended."""
        while True:
            if self._ready.empty():
                self._ask_for_work()
            if not (unit := self._ready.get()):
                return
            if work := pending_work(self._state, unit, self._excluded):
                gone = frozenset(self.changes.gone.intersection(s.uri for s in work.splits))
                yield replace(work, is_awaited=unit in self._trial_units, gone=gone)

    def observer(self) -> Callable[[UnitOutcome], None]:
        self._is_running = True
        return self._cost.observe

    def finish(self) -> None:
        self._stop(timeout=-1)
        if self._error:
            raise self._error

    def close(self) -> None:
        self._stop(timeout=_LAST_WRITE_SECONDS)

    def _stop(self, timeout: float) -> None:
        """End the planning, and wait so long for a segment that is being stored."""
        if self._cost.abandon() and self._thread:
            # What was held back for the trial is planned now, so that it counts as pending.
            self._wants_work.set()
            self._thread.join(_LAST_WRITE_SECONDS)
        self._stopped = True
        self._wants_work.set()
        self._ready.put(None)
        if self._storing.acquire(timeout=timeout):
            self._storing.release()
        if not (self.ended or self._is_full):
            self.held_back = True

    def _ask_for_work(self) -> None:
        """Find more units, or else let the listing go on."""
        while self._may_look_up and self._ready.empty() and not self._stopped:
            # The lock keeps the end of the work from being queued before these units.
            with self._looking_up:
                looked_up = self._earlier.look_up()
                if looked_up is None:
                    break
                self._release(looked_up)
        if self._ready.empty():
            if not self._is_running:
                # No outcome will come while the work is being counted.
                self._cost.abandon()
            self._wants_work.set()

    def _release(self, units: list[str]) -> None:
        for unit in units:
            self._ready.put(unit)

    def _list_more(self) -> None:
        self.new_files += self._diff.new_files(self._listing.batch())
        if not self._listing.ended:
            return
        with self._looking_up:
            self.changes = changes = self._earlier.conclude(self._job.input)
        self._excluded = changes.outside.union(changes.blocked)
        if self._job.input.prepared and changes.blocked:
            self.new_files = []
        else:
            self.new_files += changes.new

    def _can_start(self) -> bool:
        """Whether there is work that need not wait for the end of the listing."""
        given = self._job.input
        if given.prepared:
            # Prepared parts replace each other.
            return False
        if isinstance(given.keep, list) and given.keep and not self._state.stored_job:
            # A kept column's type must fit every file that declares one.
            splits = discovery.as_splits(self._job, self.new_files[:SAMPLE_SPLITS])
            if any(format_of(split).has_schema for split in splits):
                return False
        return bool(self.new_files) or self._earlier.next_is_listed()

    def _sample(self) -> list[Split]:
        if self.new_files:
            return discovery.as_splits(self._job, self.new_files[:SAMPLE_SPLITS])
        left_out = self.changes.left_out
        for unit in self._earlier.waiting():
            if work := pending_work(self._state, unit, left_out):
                return work.splits[:SAMPLE_SPLITS]
        return self._remainders()[:SAMPLE_SPLITS]

    def _remainders(self) -> list[Split]:
        """The rests of the files that an earlier run was still splitting."""
        left_out = self.changes.left_out
        return [rest for uri, rest in self._state.plan.remainders.items() if uri not in left_out]

    def _plan_segments(self) -> Iterator[_NextSegment]:
        while not self._listing.ended:
            yield from self._plan_new_files([], None)
            self._list_more()
        remainders, changes = self._remainders(), self.changes
        if gone := [[rest] for rest in remainders if rest.uri in changes.gone]:
            yield _NextSegment(gone, changes, is_last=False)
            changes = InputChanges()
        there = [rest for rest in remainders if rest.uri not in self.changes.gone]
        yield from self._plan_new_files(there, changes)

    def _run_trials(
        self, splits: list[Split], max_rows: int, changes: InputChanges | None
    ) -> Generator[_NextSegment, None, list[Split]]:
        """Plan small units first, and size the others by their time. Returns what is left."""
        guess = self._size
        size = guess.for_trial()
        for _ in range(_MAX_TRIAL_ROUNDS):
            units, splits = first_units(self._stores, self._job, splits, size, 2 * size.workers)
            if splits:
                self._cost.begin()
            yield _NextSegment(units, changes, is_last=False, is_trial=True)
            changes = None
            if not splits:
                break
            # With this many done, one of them was not its worker's first, and no worker is idle.
            fitted, is_final = self._cost.resize(guess, min(size.workers + 1, len(units)))
            self._size = fitted or self._size
            size = replace(self._size, max_rows=min(self._size.max_rows, max_rows))
            if is_final:
                break
        return splits

    def _guessed_rows(self, splits: list[Split], *, is_last: bool) -> int:
        """The rows of the first unit at a size that is still a guess. Otherwise 0."""
        if self._is_measured or not (self._size.row_limit and splits):
            return 0
        self._is_measured = True
        first = next(plan_units(self._stores, self._job, splits, self._size, taper=is_last))
        return sum(split.rows for split in first)

    def _plan_new_files(
        self, remainders: list[Split], changes: InputChanges | None
    ) -> Iterator[_NextSegment]:
        """Segments for the files listed so far. `changes` is given once the listing has ended."""
        is_last = changes is not None
        splits = remainders + discovery.as_splits(self._job, self.new_files)
        self.new_files = []
        # Where units are small anyway, a trial would gain nothing.
        guessed_rows = self._guessed_rows(splits, is_last=is_last)
        if guessed_rows > (0 if self._size.max_decoded_bytes else 4 * self._size.min_rows):
            splits = yield from self._run_trials(splits, guessed_rows, changes)
            changes = None
        units: list[list[Split]] = []
        count = 0
        due = time.monotonic() + _SEGMENT_SECONDS
        for unit in plan_units(self._stores, self._job, splits, self._size, taper=is_last):
            if units and (count >= self._stores.tuning.segment_splits or time.monotonic() > due):
                yield _NextSegment(units, changes, is_last=False)
                units, changes, count = [], None, 0
                due = time.monotonic() + _SEGMENT_SECONDS
            units.append(unit)
            count += len(unit)
        yield _NextSegment(units, changes, is_last)

    def _store(self, writer: Writer, segment: _NextSegment) -> None:
        if segment.changes:
            writer.amend_plan(segment.changes.dropped, segment.changes.accepted)
        self._release(self._earlier.take_all() if segment.changes else self._earlier.take_listed())
        if segment.units or (segment.is_last and not writer.state.plan.listed):
            for unit in writer.extend_plan(segment.units, listed=segment.is_last):
                self.rows += writer.state.plan.rows[unit]
                if segment.is_trial:
                    self._trial_units.add(unit)
                self._ready.put(unit)
        if segment.is_last:
            self.ended = True
            self._ready.put(None)

    def _store_the_rest(self, writer: Writer) -> None:
        # While the workers have enough to start on, listing would only slow their start.
        self._wants_work.wait(self._stores.tuning.listing_pause_seconds)
        try:
            for segment in self._segments:
                with self._storing:
                    if self._stopped:
                        return
                    self._store(writer, segment)
            if self._is_running:
                _log.info("Planned %s in all.", counted(self.rows, "row"))
        except BaseException as error:
            self._error = error
            if not self._stopped:
                _log.warning("The listing has stopped. What is planned is still run. %s", error)
            self._ready.put(None)
