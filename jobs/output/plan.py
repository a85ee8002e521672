"""The frozen plan: which splits of which files each unit holds."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache

from shardwork.connectors.formats.base import Split
from shardwork.jobs.output.format import SegmentHeader, Units, segment_of, unit_name

_SEGMENTS_IN_MEMORY = 4


class Plan:
    """The stored segments, merged. It holds each unit's row count, and loads splits on demand."""

    def __init__(self, load_segment: Callable[[int], Units] = lambda segment: {}) -> None:
        self.rows: dict[str, int] = {}
        """The planned rows of each unit."""
        self.remainders: dict[str, Split] = {}
        """Of each file that is only partly split, the rest that is in no unit yet."""
        self.accepted: dict[str, str] = {}
        self.listed = False
        self.segments = 0
        self._dropped_in: dict[str, int] = {}
        self._load_segment = lru_cache(_SEGMENTS_IN_MEMORY)(load_segment)

    def extend(self, header: SegmentHeader) -> None:
        """Apply the next segment."""
        for uri in header.dropped:
            self._dropped_in[uri] = self.segments
            self.accepted.pop(uri, None)
            self.remainders.pop(uri, None)
        for unit, rows in header.rows.items():
            if rows is None:
                del self.rows[unit]
            else:
                self.rows[unit] = rows
        for uri, rest in header.remainders.items():
            if rest:
                self.remainders[uri] = rest
            else:
                self.remainders.pop(uri, None)
        self.accepted |= header.accepted
        self.listed = header.listed
        self.segments += 1

    def splits(self, unit: str) -> list[Split]:
        """A unit's splits. This is quick for units that are asked for in order."""
        segment = segment_of(unit)
        stored = self._load_segment(segment)[unit]
        if not self._dropped_in:
            return stored
        return [split for split in stored if self._dropped_in.get(split.uri, 0) <= segment]

    def version(self, split: Split) -> str:
        """The version of its file that counts as unchanged."""
        return self.accepted.get(split.uri, split.version)

    def units_holding(self, files: Collection[str]) -> Iterator[tuple[str, list[Split]]]:
        if not files:
            return
        for unit in list(self.rows):
            splits = self.splits(unit)
            if any(split.uri in files for split in splits):
                yield unit, splits

    def spread(self, count: int) -> list[Split]:
        """Up to this many splits, from all over the plan."""
        units = list(self.rows)
        chosen = units[:: len(units) // count + 1]
        splits = [split for unit in chosen for split in self.splits(unit)]
        return splits[:: len(splits) // count + 1]

    def segment_adding(
        self, units: Sequence[list[Split]], *, listed: bool
    ) -> tuple[SegmentHeader, Units]:
        """The next segment, with these new units."""
        named = {unit_name(self.segments, index): unit for index, unit in enumerate(units)}
        rows: dict[str, int | None] = {name: _rows(unit) for name, unit in named.items()}
        remainders = {
            split.uri: split.rest
            for unit in units
            for split in unit
            if split.start or split.end is not None
        }
        return SegmentHeader(listed, rows, remainders), named

    def segment_amending(self, dropped: list[str], accepted: dict[str, str]) -> SegmentHeader:
        """The next segment, in which files leave the plan or get a newer version."""
        gone = set(dropped)
        rows: dict[str, int | None] = {}
        for unit, splits in self.units_holding(gone):
            left = [split for split in splits if split.uri not in gone]
            rows[unit] = _rows(left) if left else None
        return SegmentHeader(self.listed and not dropped, rows, {}, dropped, accepted)


def _rows(splits: Sequence[Split]) -> int:
    return sum(split.rows for split in splits)
