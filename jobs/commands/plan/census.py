"""Counts what a job has left to do, and draws a sample of it."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence

from shardwork.connectors import uris
from shardwork.connectors.errors import StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.compression import is_compressed
from shardwork.connectors.listing import Listing
from shardwork.connectors.stores.driver import Entry
from shardwork.inference.unit_size import UnitSize
from shardwork.jobs.config.input import compares_rows
from shardwork.jobs.config.job import Job
from shardwork.jobs.messages import WorkItem
from shardwork.jobs.output import source_column
from shardwork.jobs.output.state import OutputFolder, OutputState
from shardwork.jobs.planning import discovery
from shardwork.jobs.planning.diff import InputChanges, ListingDiff
from shardwork.jobs.planning.new_rows import NewRows
from shardwork.jobs.planning.pending import SAMPLE_SPLITS, pending_work
from shardwork.jobs.planning.units import plan_units
from shardwork.jobs.worker.media_rows import split_rows

_SAMPLED_UNITS = 256
_RECORD_UNITS_TO_READ = 16


class Census:
    """One pass over the listing, which plans units as a run would and stores none."""

    def __init__(
        self, job: Job, output: OutputFolder, before: OutputState, listing: Listing
    ) -> None:
        """List until there are new files, or to the end."""
        self._job = job
        self._output = output
        self._before = before
        self._listing = listing
        self._diff = ListingDiff(output, before)
        self._random = random.Random(0)
        self._unit_of_partial: dict[Split, str] = {}
        # Of the whole corpus:
        self.files = 0
        self.bytes = 0
        self.formats = Counter[str]()
        # Of what is left:
        self.rows = 0
        self.units = 0
        self.bytes_left = 0
        self.sampled_units: list[list[Split]] = []
        self.warnings: list[str] = []

        self._new_rows = None
        if compares_rows(job.input) and before.parts:
            self._new_rows = NewRows(job, output, before, listing)
            self.new_files: list[Entry] = []
            self._count_files(self._new_rows.files)
            self._note(self._new_rows.changes)
            self._add_pending_units(self._new_rows.work_items())
            return
        self._list_more()
        while not (self.new_files or listing.ended):
            self._list_more()

    @property
    def some_splits(self) -> list[Split]:
        """A few splits of the work. Empty if nothing is left."""
        if self._new_rows:
            return list(self._new_rows.sample)
        new = discovery.as_splits(self._job, self.new_files[:SAMPLE_SPLITS])
        return new or [unit[0] for unit in self.sampled_units[:SAMPLE_SPLITS]]

    def count(self, size: UnitSize) -> None:
        """Go through the rest of the listing."""
        for splits in self._new_rows.new_units(size) if self._new_rows else ():
            self._add_unit(splits, sum(split.rows for split in splits))
        while True:
            ended = self._listing.ended
            files = discovery.as_splits(self._job, self.new_files)
            for splits in plan_units(self._output.stores, self._job, files, size, taper=ended):
                self._add_unit(splits, sum(split.rows for split in splits))
            if ended:
                return
            self._list_more()

    def sample(self, rows: int, work_items: int) -> list[WorkItem]:
        """Draw `rows` rows from all sizes of file, and spread them over `work_items`."""
        candidates = self._candidate_rows(self._sample_splits(rows))
        count = min(rows, len(candidates))
        # A stratified sample: one row from each of as many equal stretches.
        chosen = []
        for stratum in range(count):
            start, end = (edge * len(candidates) // count for edge in (stratum, stratum + 1))
            chosen.append(candidates[self._random.randrange(start, end)])
        sample = []
        for number in range(min(work_items, count)):
            dealt = chosen[number::work_items]
            splits = list(dict.fromkeys(split for split, _ in dealt))
            redo = frozenset(source for _, source in dealt)
            sample.append(
                WorkItem(f"sample-{number}", splits, len(dealt), redo=redo, is_complete=False)
            )
        return sample

    def _sample_splits(self, rows: int) -> list[Split]:
        """The splits to draw rows from. Record files must be read for that, so they are few."""
        units = self.sampled_units
        if self._job.reads_records:
            units = self._random.sample(units, min(len(units), _RECORD_UNITS_TO_READ))
        splits = [split for unit in units for split in unit]
        splits.sort(key=lambda split: (split.size, split.uri, split.start))
        if self._job.reads_records:
            splits = self._random.sample(splits, min(len(splits), max(rows, _RECORD_UNITS_TO_READ)))
            splits.sort(key=lambda split: (split.uri, split.start))
        return splits

    def _candidate_rows(self, splits: list[Split]) -> list[tuple[Split, str]]:
        """The split and source of each of their rows that is not in the output yet."""
        written: set[str] = set()
        for unit in {self._unit_of_partial[one] for one in splits if one in self._unit_of_partial}:
            written.update(self._output.read_part(unit, ["source"])["source"].to_pylist())
        rows = ((split, source) for split in splits for source in self._sources(split))
        return [(split, source) for split, source in rows if source not in written]

    def _sources(self, split: Split) -> list[str]:
        try:
            rows = split_rows(self._output.stores.with_attempts(3), self._job, split)
        except StoreError:
            return [source_column.of_split(split)]
        return [row.source for row in rows]

    def _list_more(self) -> None:
        files = self._listing.batch()
        self._count_files(files)
        self.new_files = self._diff.new_files(files)
        if not self._listing.ended:
            return
        changes = self._diff.conclude(self._listing.covers, self._job.input)
        self.new_files += changes.new
        self._note(changes)
        before, left_out = self._before, changes.left_out
        units = (unit for unit in before.plan.rows if not before.is_done(unit))
        self._add_pending_units(pending_work(before, unit, left_out) for unit in units)
        if unsplit := [uri for uri in before.plan.remainders if uri not in left_out]:
            self.warnings.append(f"The rest of {uris.display(unsplit[0])} is not counted.")

    def _count_files(self, files: Sequence[Entry]) -> None:
        self.files += len(files)
        self.bytes += sum(file.size for file in files)
        self.formats.update(_extension(file.uri) for file in files)

    def _note(self, changes: InputChanges) -> None:
        self.warnings += changes.warnings
        if changes.blocked:
            self.warnings.append(
                f"A run would exit 1, since files changed after their rows were written, such as "
                f"{uris.display(changes.blocked[0])}. See input.on_change."
            )

    def _add_pending_units(self, work_items: Iterable[WorkItem | None]) -> None:
        """Count what earlier runs planned, once the listing has shown what is still there."""
        for work in filter(None, work_items):
            if work.has_part:
                self._unit_of_partial |= dict.fromkeys(work.splits, work.unit)
            self._add_unit(work.splits, work.rows)

    def _add_unit(self, splits: list[Split], rows: int) -> None:
        self.rows += rows
        self.units += 1
        planned_rows = max(sum(split.rows for split in splits), 1)
        self.bytes_left += sum(split.size for split in splits) * rows // planned_rows
        # Reservoir sampling.
        if len(self.sampled_units) < _SAMPLED_UNITS:
            self.sampled_units.append(splits)
        elif (place := self._random.randrange(self.units)) < _SAMPLED_UNITS:
            self.sampled_units[place] = splits


def _extension(uri: str) -> str:
    """A file's extension, such as `wav` or `jsonl.gz`."""
    suffixes = uris.name(uri).lower().split(".")[1:]
    count = 2 if is_compressed(uri) else 1
    return ".".join(suffixes[-count:])[:16] or "none"
