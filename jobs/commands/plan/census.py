"""Counts what a job has left to do, and draws a sample of it."""

import random
from collections import Counter

from shardwork.connectors import uris
from shardwork.connectors.errors import StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.compression import is_compressed
from shardwork.connectors.listing import Listing
from shardwork.connectors.stores.driver import Entry
from shardwork.jobs.config.job import Job
from shardwork.jobs.messages import WorkItem
from shardwork.jobs.output import row_keys
from shardwork.jobs.output.state import Output, OutputState
from shardwork.jobs.planning import discovery
from shardwork.jobs.planning.diff import ListingDiff
from shardwork.jobs.planning.pending import pending_work
from shardwork.jobs.planning.units import UnitSize
from shardwork.jobs.worker.read import split_rows

_UNITS_KEPT = 256
_RECORD_UNITS_READ = 16


class Census:
    def __init__(self, job: Job, output: Output, before: OutputState, listing: Listing) -> None:
        """Lists until it has found new files, or the end."""
        self._job, self._stores, self._before, self._listing = job, output.stores, before, listing
        self._output = output
        self._survey, self._draw = ListingDiff(output, before), random.Random(0)
        self.files = self.bytes = 0
        self.formats = Counter[str]()
        """These three are of the whole corpus. The others are of what is left."""
        self.rows = self.units = self.bytes_left = 0
        self.kept: list[list[Split]] = []
        """A uniform sample of the units."""
        self.warnings: list[str] = []
        self.new = self._more()
        while not (self.new or listing.ended):
            self.new = self._more()
        self._begun: dict[Split, str] = {}
        self._note_pending()

    @property
    def some_splits(self) -> list[Split]:
        """Empty if nothing is left."""
        return discovery.as_splits(self._job, self.new[:8]) or [unit[0] for unit in self.kept[:8]]

    def count(self, size: UnitSize) -> None:
        """Cuts the rest into units as a run would, and stores none."""
        while True:
            ended, files = self._listing.ended, discovery.as_splits(self._job, self.new)
            for splits in discovery.plan_units(self._stores, self._job, files, size, taper=ended):
                self._note(splits, sum(split.rows for split in splits))
            if ended:
                return
            self.new = self._more()
            self._note_pending()

    def sample(self, rows: int, work_items: int) -> list[WorkItem]:
        """So many rows, from all sizes of file, dealt into so many orders."""
        units = self.kept
        if self._job.reads_records:
            units = self._draw.sample(units, min(len(units), _RECORD_UNITS_READ))
        splits = sorted(
            (split for unit in units for split in unit), key=lambda p: (p.size, p.uri, p.start)
        )
        if self._job.reads_records:
            splits = sorted(
                self._draw.sample(splits, min(len(splits), max(rows, _RECORD_UNITS_READ))),
                key=lambda p: (p.uri, p.start),
            )
        begun = {self._begun[split] for split in splits if split in self._begun}
        parts = (self._output.read_part(unit, ["source"])["source"] for unit in begun)
        landed = {source for part in parts for source in part.to_pylist()}
        every = [
            (split, one) for split in splits for one in self._sources(split) if one not in landed
        ]
        count = min(rows, len(every))
        # One from each of as many equal stretches.
        chosen = [
            every[self._draw.randrange(n * len(every) // count, (n + 1) * len(every) // count)]
            for n in range(count)
        ]
        dealt = [chosen[start::work_items] for start in range(min(work_items, count))]
        return [
            WorkItem(
                f"sample-{n}",
                list(dict.fromkeys(p for p, _ in some)),
                len(some),
                redo=frozenset(s for _, s in some),
                is_complete=False,
            )
            for n, some in enumerate(dealt)
        ]

    def _sources(self, split: Split) -> list[str]:
        try:
            return [
                row.source for row in split_rows(self._stores.with_attempts(3), self._job, split)
            ]
        except StoreError:
            return [row_keys.of_split(split)]

    def _more(self) -> list[Entry]:
        files = self._listing.batch()
        self.files, self.bytes = self.files + len(files), self.bytes + sum(f.size for f in files)
        self.formats.update(_format(file.uri) for file in files)
        new, given = self._survey.new_files(files), self._job.input
        if not self._listing.ended:
            return new
        self._changes = self._survey.conclude(self._listing.covers, given.on_change, given.prepared)
        self.warnings += self._changes.warnings
        if blocked := self._changes.blocked:
            self.warnings.append(
                f"A run would exit 1, since files changed after their rows landed, such as "
                f"{uris.display(blocked[0])}. See input.on_change."
            )
        return new + self._changes.new

    def _note_pending(self) -> None:
        """What earlier runs planned, once the listing has shown what is still there."""
        if not self._listing.ended:
            return
        left_out, before = self._changes.left_out, self._before
        for unit in before.plan.rows:
            if not before.is_done(unit) and (work := pending_work(before, unit, left_out)):
                self._begun |= dict.fromkeys(work.splits, unit) if work.has_part else {}
                self._note(work.splits, work.rows)
        if uncut := [uri for uri in before.plan.uncut if uri not in left_out]:
            self.warnings.append(f"The rest of {uris.display(uncut[0])} is not counted.")

    def _note(self, splits: list[Split], rows: int) -> None:
        self.rows, self.units = self.rows + rows, self.units + 1
        self.bytes_left += (
            sum(split.size for split in splits) * rows // max(sum(p.rows for p in splits), 1)
        )
        if len(self.kept) < _UNITS_KEPT:
            self.kept.append(splits)
        elif (place := self._draw.randrange(self.units)) < _UNITS_KEPT:
            self.kept[place] = splits


def _format(uri: str) -> str:
    endings = uris.name(uri).lower().split(".")[1:]
    return ".".join(endings[-1 - is_compressed(uri) :])[:16] or "none"
