"""Compares a listing with the plan as it comes, and decides what to do about each difference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map
from shardwork.jobs.config.input import Input
from shardwork.jobs.output.format import UNCOMPARED
from shardwork.jobs.output.relocation import is_left_behind
from shardwork.jobs.output.state import OutputFolder, OutputState
from shardwork.jobs.planning.fingerprints import Fingerprints, Seen

_CONTROLS = 8


@dataclass
class InputChanges:
    """How the input differs from the plan, as lists of file URIs."""

    new: list[Entry] = field(default_factory=list)
    """Changed files to plan again."""
    dropped: list[str] = field(default_factory=list)
    """Files that leave the plan, along with their rows."""
    accepted: dict[str, str] = field(default_factory=dict)
    """Changed files whose rows stay, with their new versions."""
    changed: list[str] = field(default_factory=list)
    """Changed files that have rows in the output."""
    blocked: list[str] = field(default_factory=list)
    """Those of them that wait for the user's choice."""
    removed: list[str] = field(default_factory=list)
    outside: set[str] = field(default_factory=set)
    """Unfinished files that `input.uri` no longer reaches. They are left alone."""
    gone: set[str] = field(default_factory=set)
    """Removed files that a run has begun on. Their unread parts become `missing` rows."""
    warnings: list[str] = field(default_factory=list)

    @property
    def left_out(self) -> set[str]:
        """The files whose splits in earlier units are not to be run."""
        return self.outside.union(self.blocked, self.dropped)


@dataclass
class _Unconfirmed:
    """The planned files that a whole listing has not shown to be unchanged."""

    gone: dict[str, None] = field(default_factory=dict)
    outside: set[str] = field(default_factory=set)
    unfinished: set[str] = field(default_factory=set)
    half_read: set[str] = field(default_factory=set)
    """The unfinished ones that can be read on only in the version that was planned."""
    begun: set[str] = field(default_factory=set)
    """The record files of units on which a run has found a file to be unreadable."""
    planned: dict[str, Split] = field(default_factory=dict)
    """A split of each file that may lose rows."""


class ListingDiff:
    """The comparison of one listing with an output's plan, in bounded memory."""

    def __init__(self, output: OutputFolder, state: OutputState) -> None:
        self._output = output
        self._state = state
        self._units = list(state.plan.rows)
        self._differing: dict[str, Entry] = {}
        self._has_listed = False
        self._controls: list[str] = []
        """A few files that the listing has shown."""

    @cached_property
    def _planned(self) -> Fingerprints:
        """Making it reads the whole plan, which a rerun's first units need not wait for."""
        return Fingerprints(self._planned_versions())

    def new_files(self, files: Sequence[Entry]) -> list[Entry]:
        """Compare a batch of the listing, and return the files that the plan has never had."""
        seen = self._planned.see([file.uri for file in files], [file.version for file in files])
        self._has_listed = True
        self._controls = [
            file.uri for file in files[:: len(files) // _CONTROLS + 1]
        ] or self._controls
        pairs = list(zip(files, seen, strict=True))
        self._differing |= {file.uri: file for file, outcome in pairs if outcome == Seen.CHANGED}
        return [file for file, outcome in pairs if outcome == Seen.UNKNOWN]

    def confirms(self, splits: Sequence[Split]) -> bool:
        """Whether the listing has shown all of their files to be as planned."""
        files = [split.uri for split in splits]
        return self._has_listed and set(self._planned.recall(files)) == {Seen.SAME}

    def count_as_unchanged(self, units: Iterable[str]) -> None:
        """Overrule what the listing has shown of these units' files."""
        if self._planned.all_seen and not self._differing:
            return
        for unit in units:
            splits = self._state.plan.splits(unit)
            self._planned.see([split.uri for split in splits], [split.version for split in splits])
            for split in splits:
                self._differing.pop(split.uri, None)

    def conclude(self, covers: Callable[[str], bool], given: Input) -> InputChanges:
        """The changes, once the listing has ended. `covers` tells if it looked where a file was."""
        found = self._unconfirmed(covers if not given.prepared else lambda uri: True)
        self._look_up(found, covers, given)
        if self._differing and self._state.plan.was_compared:
            raise SetupError(
                f"{uris.display(min(self._differing))} has changed, and this output's rows no "
                "longer go with their files. Keep to input.on_change: by_id, or use --overwrite."
            )
        changes = InputChanges(removed=list(found.gone), outside=found.outside)
        if changes.outside:
            changes.warnings.append(
                "Some planned rows lie outside input.uri, and stay pending until a run includes it."
            )
        lost = set(found.gone) if given.prepared else found.unfinished & found.gone.keys()
        with_rows = self._output.files_with_rows(self._state, {*lost, *self._differing})
        # A record file that was planned as empty, as a dangling link is, has no record to lose.
        with_rows -= {
            uri
            for uri in self._differing.keys() & found.planned.keys()
            if not (found.planned[uri].size or format_of(found.planned[uri]).is_one_row)
        }
        changes.changed = [uri for uri in self._differing if uri in with_rows]
        changes.gone = lost & (with_rows | found.begun)
        changes.dropped = sorted(lost - changes.gone)
        if given.prepared:
            # A row can move between prepared parts, so no old row can stay beside new ones.
            target = changes.dropped if given.on_change == "replace" else changes.blocked
            target += with_rows & lost
        for uri, file in self._differing.items():
            if uri not in with_rows or given.on_change == "replace":
                changes.dropped.append(uri)
                changes.new.append(file)
            elif given.on_change == "keep" and uri not in found.half_read and not given.prepared:
                changes.accepted[uri] = file.version
            else:
                changes.blocked.append(uri)
        return changes

    def differences(self, covers: Callable[[str], bool]) -> tuple[list[str], list[str], int]:
        """The files changed, the files removed, and how many units the listing did not reach."""
        if self._planned.all_seen:
            return list(self._differing), [], 0
        gone: dict[str, None] = {}
        units_outside = 0
        for unit in self._units:
            unseen = [split.uri for split, seen in self._recall(unit) if seen == Seen.NOT_YET]
            reached = list(filter(covers, unseen))
            gone |= dict.fromkeys(reached)
            if len(reached) < len(unseen):
                units_outside += 1
        return list(self._differing), list(gone), units_outside

    def _look_up(self, found: _Unconfirmed, covers: Callable[[str], bool], given: Input) -> None:
        """Ask the store about each file that would lose rows. A listing may be short, or stale."""
        doubtful = {uri for uri in found.gone if given.prepared or uri in found.unfinished}
        doubtful = set(filter(covers, doubtful))
        planned = {
            uri: split
            for uri, split in found.planned.items()
            if uri in doubtful or uri in self._differing
        }
        stat = self._output.own_stores.stat
        entries = list(thread_map(stat, planned))
        if not all(entries) and self._controls and not any(map(stat, self._controls)):
            raise FatalError(
                f"Files that were just listed, such as {uris.display(self._controls[0])}, have "
                "gone. Run again once the input is back."
            )
        for (uri, split), entry in zip(planned.items(), entries, strict=True):
            if entry:
                found.gone.pop(uri, None)
                is_half_read = uri in found.half_read
                if entry.version == (
                    split.version if is_half_read else self._state.plan.version(split)
                ):
                    self._differing.pop(uri, None)
                else:
                    self._differing[uri] = entry
            elif uri in self._differing:
                del self._differing[uri]
                found.gone[uri] = None
            elif not given.prepared and is_left_behind(self._output.stores, split):
                del found.gone[uri]
                found.outside.add(uri)

    def _unconfirmed(self, covers: Callable[[str], bool]) -> _Unconfirmed:
        found = _Unconfirmed()
        if self._planned.all_seen and not self._differing:
            return found
        for unit in self._units:
            is_done = self._state.is_done(unit)
            for split, seen in self._recall(unit):
                if seen == Seen.SAME:
                    continue
                is_unfinished = not is_done or split.uri in self._state.plan.remainders
                is_prepared = format_of(split).has_own_keys
                if (
                    split.planned_uri
                    and seen == Seen.NOT_YET
                    and not (is_unfinished or is_prepared)
                ):
                    # It may belong to an earlier root alone.
                    continue
                if is_unfinished or is_prepared or seen == Seen.CHANGED:
                    found.planned[split.uri] = split
                if is_unfinished:
                    found.unfinished.add(split.uri)
                    if not format_of(split).is_one_row:
                        found.half_read.add(split.uri)
                        if unit in self._state.partial and unit not in self._state.parts:
                            found.begun.add(split.uri)
                if seen == Seen.NOT_YET and covers(split.uri):
                    found.gone[split.uri] = None
                elif seen == Seen.NOT_YET and is_unfinished:
                    found.outside.add(split.uri)
        return found

    def _recall(self, unit: str) -> Iterator[tuple[Split, int]]:
        """A unit's splits, each with what the listing has shown of its file."""
        splits = self._state.plan.splits(unit)
        return zip(splits, self._planned.recall([split.uri for split in splits]), strict=True)

    def _planned_versions(self) -> Iterator[tuple[str, str]]:
        """Each planned file once, with the version that counts as unchanged."""
        plan = self._state.plan
        accepted = dict(plan.accepted)
        for unit in self._units:
            for split in plan.splits(unit):
                if split.uri not in accepted:
                    if not split.start:
                        yield split.uri, split.version
                elif accepted[split.uri] == UNCOMPARED:
                    continue
                elif not format_of(split).is_one_row and not self._state.is_done(unit):
                    # The rest of a record file can be read only from the version that was split.
                    accepted[split.uri] = split.version
        yield from accepted.items()
