"""The work of a run that compares its input with its output row by row.

Once any file differs, what earlier runs left unfinished is given up and compared afresh too. So
no unit ever has to read a version of a file that is gone.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from shardwork.connectors import uris
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.selection import pack_positions, unpack_positions
from shardwork.connectors.listing import Listing
from shardwork.connectors.parts import FRAMES
from shardwork.connectors.threads import thread_map
from shardwork.inference.unit_size import UnitSize
from shardwork.jobs.config.job import Job
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import WorkItem
from shardwork.jobs.output.format import UNCOMPARED
from shardwork.jobs.output.state import OutputFolder, OutputState
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.planning import discovery
from shardwork.jobs.planning.diff import InputChanges
from shardwork.jobs.planning.pending import SAMPLE_SPLITS, WorkSource, pending_work
from shardwork.jobs.planning.row_diff import RowDifferences, compare_rows
from shardwork.jobs.planning.units import choose_unit_size

# Each is a range of a file that is read whole for its few new records.
_MAX_SPLITS_PER_UNIT = 8


class NewRows(WorkSource):
    """The records that have no row yet."""

    def __init__(
        self, job: Job, output: OutputFolder, state: OutputState, listing: Listing
    ) -> None:
        self._output = output
        self._state = state
        self.changes = InputChanges()
        self.files = list(listing.remaining())
        self._differences = RowDifferences()
        self._versions: dict[str, str] = {}
        """Of the files that are compared, under each name that the plan has for them."""
        self._new_units: list[list[Split]] = []
        self._units = [unit for unit in state.plan.rows if not state.is_done(unit)]
        self._given_up: list[str] = []
        self._compare(job, listing.covers)
        self.rows = sum(map(state.rows_left, self._units))
        self.rows += sum(split.rows for split in self._differences.new)
        earlier = [state.plan.splits(unit)[0] for unit in self._units[:SAMPLE_SPLITS]]
        self.sample = self._differences.new[:SAMPLE_SPLITS] or earlier

    def plan(self, job: Job, pool: Pool) -> None:
        size = choose_unit_size(self._output.stores, job, pool, self.sample)
        self._new_units = list(self.new_units(size))

    def new_units(self, size: UnitSize) -> Iterator[list[Split]]:
        """A unit has the records of one file."""
        max_rows = size.for_corpus(self.rows).rows(self.rows)
        unit: list[Split] = []
        for whole in self._differences.new:
            positions = unpack_positions(whole.only or "")
            for start in range(0, len(positions), max_rows):
                some = positions[start : start + max_rows]
                is_full = sum(split.rows for split in unit) + len(some) > max_rows
                if unit and (
                    is_full or unit[0].uri != whole.uri or len(unit) == _MAX_SPLITS_PER_UNIT
                ):
                    yield unit
                    unit = []
                unit.append(whole._replace(rows=len(some), only=pack_positions(some)))
        if unit:
            yield unit

    def store(self, writer: Writer, *, in_background: bool) -> None:
        """Until the last step, the files count as changed, so a crash only repeats the others."""
        if self._versions:
            writer.withdraw(list(self._versions), self._given_up, self._differences.withdrawn)
        if self._versions or not (writer.state.plan.listed or self.changes.blocked):
            self._units += writer.extend_plan(self._new_units, listed=True, accepted=self._versions)
        self._state = writer.state

    def work_items(self) -> Iterator[WorkItem]:
        return filter(None, (pending_work(self._state, unit, ()) for unit in self._units))

    def _compare(self, job: Job, covers: Callable[[str], bool]) -> None:
        plan = self._state.plan
        planned: dict[str, str] = {}
        names: dict[str, set[str]] = defaultdict(set)
        for unit in plan.rows:
            for split in plan.splits(unit):
                planned[split.uri] = split.version
                names[split.uri].add(split.source_uri)
        planned |= plan.accepted
        current = {file.uri: file for file in self.files}
        # A listing may be short.
        unlisted = [uri for uri in planned if uri not in current and covers(uri)]
        current |= {
            one.uri: one for one in thread_map(self._output.own_stores.stat, unlisted) if one
        }
        versions = {uri: file.version for uri, file in current.items()}
        removed = [uri for uri in unlisted if uri not in current]

        differing = {uri for uri, version in versions.items() if planned.get(uri) != version}
        unfinished = [split for unit in self._units for split in plan.splits(unit)]
        unreadable = {one.uri for one in unfinished if versions.get(one.uri) != one.version}
        if any(unit in plan.closed or self._is_outdated(plan.splits(unit)) for unit in self._units):
            # Such a unit has lost its part, whose ids may be in any file by now.
            differing = set(current)
        frames = f"{self._output.uri}/{FRAMES}"
        replaced = [uri for uri in planned if uri not in current and uris.holds(frames, uri)]
        lost = [
            uri for uri in (*removed, *replaced) if planned[uri] != UNCOMPARED or not job.input.id
        ]
        self.changes.removed = removed
        if not (differing or unreadable or plan.remainders or lost):
            return
        compared = {*differing, *plan.remainders, *lost, *(split.uri for split in unfinished)}
        files = discovery.as_splits(job, [current[uri] for uri in sorted(compared & {*current})])
        files = [one._replace(revision=plan.segments * (one.uri in planned)) for one in files]
        differences = compare_rows(self._output, self._state, job.input, files, lost)
        self.changes.changed = sorted(uri for uri in differing if uri in planned)
        self._given_up, self._units = self._units, []
        if differences.blocked and job.input.on_change != "replace":
            self.changes = replace(self.changes, blocked=sorted(differences.blocked))
            self.held_back = True
            return
        self._differences = differences
        if differing or self._given_up or plan.remainders or differences.withdrawn or job.input.id:
            self._versions = {
                name: versions.get(uri, UNCOMPARED)
                for uri in compared
                for name in (*names[uri], uri)
            }

    def _is_outdated(self, splits: Sequence[Split]) -> bool:
        return any(self._state.plan.version(split) != split.version for split in splits)
