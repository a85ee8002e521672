"""The frozen plan: which pieces of which files each unit holds."""

import gzip
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import BinaryIO

from shardwork.connectors.formats.base import Split

Units = dict[str, list[Split]]

_SEGMENTS_IN_MEMORY = 4


@dataclass(frozen=True)
class SegmentHeader:
    """What a segment changes in the plan, without its pieces. Once stored it never changes."""

    listed: bool
    """Whether all of a listing is in the plan by now."""
    rows: dict[str, int | None] = field(default_factory=dict)
    """The rows of its new units, or of earlier ones that lose files. None for one that goes."""
    uncut: dict[str, Split | None] = field(default_factory=dict)
    """Of each file that it cuts, the rest that is in no unit yet."""
    dropped: list[str] = field(default_factory=list)
    """Files that leave all earlier units, along with their rows."""
    accepted: dict[str, str] = field(default_factory=dict)
    """Newer versions of files that no longer count as a change."""


def segment_bytes(head: SegmentHeader, units: Units) -> bytes:
    """Two lines of JSON, so that the first can be read alone."""
    text = f"{json.dumps(vars(head))}\n{json.dumps(units, separators=(',', ':'))}\n"
    return gzip.compress(text.encode(), compresslevel=1)


def read_head(file: BinaryIO) -> SegmentHeader:
    stored = json.loads(gzip.GzipFile(fileobj=file).readline())
    uncut = {uri: rest and Split(*rest) for uri, rest in stored["uncut"].items()}
    return SegmentHeader(**{**stored, "uncut": uncut})


def read_units(data: bytes) -> Units:
    stored = json.loads(gzip.decompress(data).partition(b"\n")[2])
    return {unit: list(map(Split._make, splits)) for unit, splits in stored.items()}


class Plan:
    """Holds a count for each unit. The pieces stay in the store until they are asked for."""

    def __init__(self, load: Callable[[int], Units] = lambda segment: {}) -> None:
        self.rows: dict[str, int] = {}
        self.uncut: dict[str, Split] = {}
        self.accepted: dict[str, str] = {}
        self.listed = False
        self.segments = 0
        self._dropped_in: dict[str, int] = {}
        self._load = lru_cache(_SEGMENTS_IN_MEMORY)(load)

    def extend(self, head: SegmentHeader) -> None:
        for uri in head.dropped:
            self._dropped_in[uri] = self.segments
            self.accepted.pop(uri, None)
            self.uncut.pop(uri, None)
        for unit, rows in head.rows.items():
            if rows is None:
                del self.rows[unit]
            else:
                self.rows[unit] = rows
        for uri, rest in head.uncut.items():
            if rest:
                self.uncut[uri] = rest
            else:
                self.uncut.pop(uri, None)
        self.accepted |= head.accepted
        self.listed = head.listed
        self.segments += 1

    def splits(self, unit: str) -> list[Split]:
        """Quick for units that are asked for in order."""
        segment = int(unit.partition("-")[0])
        stored = self._load(segment)[unit]
        if not self._dropped_in:
            return stored
        return [split for split in stored if self._dropped_in.get(split.uri, 0) <= segment]

    def version(self, split: Split) -> str:
        """The version of its file that counts as unchanged."""
        return self.accepted.get(split.uri, split.version)

    def units_holding(self, files: Collection[str]) -> Iterator[tuple[str, list[Split]]]:
        for unit in list(self.rows) if files else ():
            if any(split.uri in files for split in self.splits(unit)):
                yield unit, self.splits(unit)

    def spread(self, count: int) -> list[Split]:
        """Up to this many pieces, from all over."""
        units = list(self.rows)
        splits = [
            split for unit in units[:: len(units) // count + 1] for split in self.splits(unit)
        ]
        return splits[:: len(splits) // count + 1]

    def adding(self, units: Sequence[list[Split]], listed: bool) -> tuple[SegmentHeader, Units]:
        """The next segment, with these units."""
        named = {f"{self.segments:05d}-{index:06d}": unit for index, unit in enumerate(units)}
        split = (split for unit in units for split in unit if split.start or split.end is not None)
        rows: dict[str, int | None] = {unit: _rows(splits) for unit, splits in named.items()}
        return SegmentHeader(listed, rows, {split.uri: split.rest for split in split}), named

    def amending(self, dropped: list[str], accepted: dict[str, str]) -> SegmentHeader:
        """The next segment, with these files leaving the plan."""
        gone, rows = set(dropped), dict[str, int | None]()
        for unit, splits in self.units_holding(gone):
            left = [split for split in splits if split.uri not in gone]
            rows[unit] = _rows(left) if left else None
        return SegmentHeader(self.listed and not dropped, rows, {}, dropped, accepted)


def _rows(splits: Sequence[Split]) -> int:
    return sum(split.rows for split in splits)
