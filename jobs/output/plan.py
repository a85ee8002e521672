"""The frozen plan: which splits of which files each unit holds."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, lru_cache

from shardwork.connectors.errors import FatalError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.parts import in_folder, partition_folder
from shardwork.jobs.output.format import UNCOMPARED, SegmentHeader, Units, segment_of, unit_name

_SEGMENTS_IN_MEMORY = 4


class Plan:
    """The stored segments, merged. It holds each unit's row count, and loads splits on demand."""

    def __init__(self, load_segment: Callable[[int], Units] = lambda segment: {}) -> None:
        self.rows: dict[str, int] = {}
        """The planned rows of each unit."""
        self._remainders: dict[str, Split] = {}
        self._accepted: dict[str, str] = {}
        self._locate: Callable[[str], str] | None = None
        self.closed: set[str] = set()
        """Units that are done with the rows that their parts have."""
        self.was_compared = False
        """Whether a file may have records whose rows are of another file, as after `by_id`."""
        self.listed = False
        self.segments = 0
        self._dropped_in: dict[str, int] = {}
        self._load_segment = lru_cache(_SEGMENTS_IN_MEMORY)(load_segment)

    def extend(self, header: SegmentHeader) -> None:
        """Apply the next segment."""
        for uri in header.dropped:
            self._dropped_in[uri] = self.segments
            self._accepted.pop(uri, None)
            self._remainders.pop(uri, None)
        for unit, rows in header.rows.items():
            if rows is None:
                del self.rows[unit]
            else:
                self.rows[unit] = rows
        for uri, rest in header.remainders.items():
            if rest:
                self._remainders[uri] = rest
            else:
                self._remainders.pop(uri, None)
        self._accepted |= header.accepted
        self.was_compared |= UNCOMPARED in header.accepted.values()
        self.closed.update(header.closed)
        self.listed = header.listed
        self.segments += 1
        self.relocate(self._locate)

    def relocate(self, locate: Callable[[str], str] | None) -> None:
        """From now on, give and take each file at the place that `locate` has for it."""
        self._locate = locate
        vars(self).pop("remainders", None)
        vars(self).pop("accepted", None)

    @cached_property
    def remainders(self) -> dict[str, Split]:
        """Of each file that is only partly split, the rest that is in no unit yet."""
        return {rest.uri: rest for rest in self._located(list(self._remainders.values()))}

    @cached_property
    def accepted(self) -> dict[str, str]:
        """The newer versions of files that do not count as a change."""
        if not self._locate:
            return self._accepted
        return {self._locate(uri): version for uri, version in self._accepted.items()}

    def splits(self, unit: str) -> list[Split]:
        """A unit's splits. This is quick for units that are asked for in order."""
        segment = segment_of(unit)
        if (stored := self._load_segment(segment).get(unit)) is None:
            raise FatalError("Another run has replaced this output's plan meanwhile. Run again.")
        if self._dropped_in:
            stored = [split for split in stored if self._dropped_in.get(split.uri, 0) <= segment]
        return self._located(stored)

    def version(self, split: Split) -> str:
        """The version of its file that counts as unchanged."""
        return self._accepted.get(split.source_uri, split.version)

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
        self, units: Sequence[list[Split]], partition_by: Sequence[str], *, listed: bool
    ) -> tuple[SegmentHeader, Units]:
        """The next segment, with these new units."""
        named = {
            in_folder(
                unit_name(self.segments, index), partition_folder(unit[0].uri, partition_by)
            ): unit
            for index, unit in enumerate(units)
        }
        rows: dict[str, int | None] = {name: _rows(unit) for name, unit in named.items()}
        remainders = {
            split.source_uri: split.rest
            and split.rest._replace(uri=split.source_uri, planned_uri=None)
            for unit in units
            for split in unit
            if (split.start or split.end is not None) and split.only is None
        }
        return SegmentHeader(listed, rows, remainders), named

    def segment_amending(self, dropped: list[str], accepted: dict[str, str]) -> SegmentHeader:
        """The next segment, in which files leave the plan or get a newer version."""
        gone = set(dropped)
        rows: dict[str, int | None] = {}
        for unit, splits in self.units_holding(gone):
            left = [split for split in splits if split.uri not in gone]
            rows[unit] = _rows(left) if left else None
        if self._locate:
            named = {*dropped, *accepted}
            splits = [split for _, some in self.units_holding(named) for split in some]
            dropped = sorted({split.source_uri for split in splits if split.uri in gone})
            accepted = {s.source_uri: accepted[s.uri] for s in splits if s.uri in accepted}
        return SegmentHeader(self.listed and not dropped, rows, {}, dropped, accepted)

    def segment_closing(
        self, files: Sequence[str], closed: list[str], removed: list[str]
    ) -> SegmentHeader:
        """The next segment, after which no work is left but to compare these files."""
        remainders = dict.fromkeys(self._remainders)
        accepted = dict.fromkeys(files, UNCOMPARED)
        return SegmentHeader(False, dict.fromkeys(removed), remainders, [], accepted, closed)

    def _located(self, splits: list[Split]) -> list[Split]:
        if not self._locate:
            return splits
        places = zip(splits, map(self._locate, (split.uri for split in splits)), strict=True)
        return [s if uri == s.uri else s._replace(uri=uri, planned_uri=s.uri) for s, uri in places]


def _rows(splits: Sequence[Split]) -> int:
    return sum(split.rows for split in splits)
