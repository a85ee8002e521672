"""Compares a listing with the plan as it comes, and decides what to do about each difference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.stores.driver import Entry
from shardwork.jobs.output.state import Output, OutputState
from shardwork.jobs.planning.fingerprints import Fingerprints, Seen


@dataclass
class Changes:
    new: list[Entry] = field(default_factory=list)
    """Changed files to plan again."""
    dropped: list[str] = field(default_factory=list)
    accepted: dict[str, str] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    """Changed files that have rows in the output."""
    blocked: list[str] = field(default_factory=list)
    """Those of them that wait for the user's choice."""
    removed: list[str] = field(default_factory=list)
    outside: set[str] = field(default_factory=set)
    """Unfinished files that `input.uri` no longer reaches. They are left alone."""
    warnings: list[str] = field(default_factory=list)

    @property
    def left_out(self) -> set[str]:
        """The files whose pieces in earlier units are not to be run."""
        return self.outside.union(self.blocked, self.dropped)


class ListingDiff:
    def __init__(self, output: Output, state: OutputState) -> None:
        self._output, self._state = output, state
        self._units = list(state.plan.rows)
        self._known = Fingerprints(self._planned())
        self._differing: dict[str, Entry] = {}

    def new_files(self, files: Sequence[Entry]) -> list[Entry]:
        """Those of a listing's files that the plan has never had."""
        seen = self._known.see([file.uri for file in files], [file.version for file in files])
        pairs = list(zip(files, seen, strict=True))
        self._differing |= {
            file.uri: file for file, stored_job in pairs if stored_job == Seen.CHANGED
        }
        return [file for file, stored_job in pairs if not stored_job]

    def confirms(self, splits: Sequence[Split]) -> bool:
        """Whether the listing has shown all of their files to be as planned."""
        return set(self._known.recall([split.uri for split in splits])) == {Seen.SAME}

    def conclude(self, covers: Callable[[str], bool], on_change: str, prepared: bool) -> Changes:
        """When the listing has ended. `covers` tells whether it looked where a file would be."""
        changes, plan = Changes(), self._state.plan
        waiting, half_read, gone = set[str](), set[str](), dict[str, None]()
        for unit in self._units if self._differing or not self._known.all_seen else ():
            splits, done = plan.splits(unit), self._state.is_done(unit)
            for split, seen in zip(
                splits, self._known.recall([p.uri for p in splits]), strict=True
            ):
                if seen == Seen.SAME:
                    continue
                if unfinished := not done or split.uri in plan.uncut:
                    waiting.add(split.uri)
                    if not format_of(split).is_one_row:
                        half_read.add(split.uri)
                if seen == Seen.NOT_YET and (prepared or covers(split.uri)):
                    gone[split.uri] = None
                elif seen == Seen.NOT_YET and unfinished:
                    changes.outside.add(split.uri)
        if changes.outside:
            changes.warnings.append(
                "Some planned rows lie outside input.uri, and stay pending until a run includes it."
            )
        changes.removed, lost = list(gone), gone.keys() if prepared else waiting & gone.keys()
        landed = self._output.files_with_rows(self._state, {*lost, *self._differing})
        changes.changed = [uri for uri in self._differing if uri in landed]
        changes.dropped = sorted(lost - landed)
        # A row can move between prepared parts, so none of their old rows can stay beside new ones.
        for uri in landed & lost if prepared else ():
            (changes.dropped if on_change == "replace" else changes.blocked).append(uri)
        for uri, file in self._differing.items():
            if uri not in landed or on_change == "replace":
                changes.dropped.append(uri)
                changes.new.append(file)
            elif on_change == "keep" and uri not in half_read and not prepared:
                changes.accepted[uri] = file.version
            else:
                changes.blocked.append(uri)
        return changes

    def differences(self, covers: Callable[[str], bool]) -> tuple[list[str], list[str], int]:
        """At the listing's end: files changed, files removed, and units that it did not reach."""
        gone, outside = dict[str, None](), 0
        for unit in () if self._known.all_seen else self._units:
            files = [split.uri for split in self._state.plan.splits(unit)]
            seen = zip(files, self._known.recall(files), strict=True)
            reached = {uri: covers(uri) for uri, stored_job in seen if stored_job == Seen.NOT_YET}
            gone |= {uri: None for uri in reached if reached[uri]}
            outside += not all(reached.values())
        return list(self._differing), list(gone), outside

    def _planned(self) -> Iterator[tuple[str, str]]:
        plan = self._state.plan
        accepted = dict(plan.accepted)
        for unit in self._units:
            for split in plan.splits(unit):
                if split.uri not in accepted:
                    if not split.start:
                        yield split.uri, split.version
                # The rest of a record file can be read only from the version that was cut.
                elif not format_of(split).is_one_row and not self._state.is_done(unit):
                    accepted[split.uri] = split.version
        yield from accepted.items()
