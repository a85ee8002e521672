"""The unfinished units of earlier runs. One may run once its files are known to be unchanged."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.listing import Listing
from shardwork.connectors.threads import thread_map
from shardwork.jobs.config.input import Input
from shardwork.jobs.output.state import OutputFolder, OutputState
from shardwork.jobs.planning.diff import InputChanges, ListingDiff

_UNITS_PER_LOOKUP = 4


class EarlierUnits:
    """Confirms each unit once: from the listing or, ahead of it, by looking its files up.

    The listing's thread and the one that hands out work both use it. The caller keeps `look_up`
    and `conclude` from running at once.
    """

    def __init__(
        self, output: OutputFolder, state: OutputState, listing: Listing, diff: ListingDiff
    ) -> None:
        self._stores = output.stores.with_attempts(3)
        self._plan = state.plan
        self._listing = listing
        self._diff = diff
        units = [unit for unit in state.plan.rows if not state.is_done(unit)]
        self.rows = sum(map(state.rows_left, units))
        self._waiting = OrderedDict.fromkeys(units)
        self._to_look_up = iter(units)
        self._looked_up: list[str] = []
        self._is_concluded = False
        self._lock = threading.Lock()

    def waiting(self) -> Iterator[str]:
        return iter(list(self._waiting))

    def next_is_listed(self) -> bool:
        """Whether the listing has shown the next unit's files to be unchanged."""
        unit = next(iter(self._waiting), None)
        return unit is not None and self._diff.confirms(self._plan.splits(unit))

    def take_listed(self) -> list[str]:
        """The next units that the listing has confirmed."""
        units = []
        with self._lock:
            while self.next_is_listed():
                units.append(self._waiting.popitem(last=False)[0])
        return units

    def take_all(self) -> list[str]:
        with self._lock:
            units = list(self._waiting)
            self._waiting.clear()
        return units

    def look_up(self) -> list[str] | None:
        """Ask the store about the next few units, and take the unchanged ones. None at the end."""
        waiting = (unit for unit in self._to_look_up if unit in self._waiting)
        units = [] if self._is_concluded else list(islice(waiting, _UNITS_PER_LOOKUP))
        if not units:
            return None
        splits = {unit: self._plan.splits(unit) for unit in units}
        files = {split.uri: split for of_unit in splits.values() for split in of_unit}
        is_same = dict(zip(files, thread_map(self._is_unchanged, files.values()), strict=True))
        with self._lock:
            units = [unit for unit in units if unit in self._waiting]
            units = [unit for unit in units if all(is_same[split.uri] for split in splits[unit])]
            for unit in units:
                del self._waiting[unit]
            self._looked_up += units
        return units

    def conclude(self, given: Input) -> InputChanges:
        """The changes, once the listing has ended.

        A file that has changed since it was looked up may be running, and is left to the next run.
        """
        self._is_concluded = True
        self._diff.count_as_unchanged(self._looked_up)
        return self._diff.conclude(self._listing.covers, given)

    def _is_unchanged(self, split: Split) -> bool:
        try:
            file = self._listing.includes(split.uri) and self._stores.stat(split.uri)
        except (StoreError, FatalError):
            return False
        return bool(file and file.version == split.version == self._plan.version(split))
