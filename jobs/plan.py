"""The frozen plan: which pieces of which files each unit holds."""

import gzip
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from shardwork.connectors.records import Piece

Units = dict[str, list[Piece]]


@dataclass(frozen=True)
class Segment:
    """One run's addition to the plan. Once stored it never changes."""

    dropped: list[str] = field(default_factory=list)
    """Files that leave all earlier units, along with their rows."""
    accepted: dict[str, str] = field(default_factory=dict)
    """Newer versions of files that no longer count as a change."""
    units: Units = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.dropped or self.accepted or self.units)

    def to_bytes(self) -> bytes:
        return gzip.compress(json.dumps(vars(self)).encode(), compresslevel=3)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Segment":
        stored = json.loads(gzip.decompress(data))
        units = {unit: [Piece(*row) for row in rows] for unit, rows in stored["units"].items()}
        return cls(stored["dropped"], stored["accepted"], units)


@dataclass(frozen=True)
class Plan:
    units: Units = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    """Each planned file, with the version that counts as unchanged."""
    segments: int = 0

    def extended(self, segments: Iterable[Segment]) -> "Plan":
        units, versions, count = dict(self.units), dict(self.versions), self.segments
        for segment in filter(None, segments):
            if dropped := set(segment.dropped):
                kept = ((unit, [p for p in units[unit] if p.uri not in dropped]) for unit in units)
                units = {unit: pieces for unit, pieces in kept if pieces}
                versions = {uri: versions[uri] for uri in versions.keys() - dropped}
            units |= segment.units
            versions |= {p.uri: p.version for pieces in segment.units.values() for p in pieces}
            versions |= segment.accepted
            count += 1
        return Plan(units, versions, count)

    def named(self, units: Sequence[list[Piece]]) -> Units:
        """Ids for the units of the next segment."""
        return {f"{self.segments:05d}-{index:06d}": unit for index, unit in enumerate(units)}

    def units_holding(self, files: set[str]) -> list[str]:
        if not files:
            return []
        return [unit for unit, pieces in self.units.items() if any(p.uri in files for p in pieces)]
