"""Where the planned files are, after the corpus has moved to another root.

The plan and the rows' `source` keep the URI under which a file was first listed. job.json has every
earlier root, so nothing more is stored.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map
from shardwork.jobs.output.format import StoredJob
from shardwork.jobs.output.plan import Plan

_SAMPLE_FILES = 32


@dataclass(frozen=True)
class _Move:
    """Gives a file's place below the root, for one that was planned below an earlier root."""

    earlier_roots: Sequence[str]
    root: str

    def __call__(self, uri: str) -> str:
        holders = [root for root in (self.root, *self.earlier_roots) if uris.holds(root, uri)]
        return self.root + uri.removeprefix(max(holders, key=len)) if holders else uri


def relocate(stores: Stores, plan: Plan, stored_job: StoredJob, root: str | None) -> None:
    """Have the plan give its files at their places below `root`."""
    changes = [change.settings.get("input.root", (None,))[0] for change in stored_job.changes]
    earlier = {each for each in (*changes, stored_job.settings["input.root"]) if each} - {root}
    plan.relocate(None)
    if not (root and earlier):
        return
    moved = [each for each in earlier if not _has_only_widened(stores, plan, each, root)]
    plan.relocate(_Move(moved, root) if moved else None)


def has_moved_unchanged(stores: Stores, plan: Plan, last_root: str | None) -> bool:
    """Whether some file of a relocated plan is at its new place, in its planned version.

    That may be where it was first planned, if the corpus has moved back.
    """
    splits = plan.spread(_SAMPLE_FILES)
    moved = [one for one in splits if one.planned_uri or not uris.holds(last_root or "", one.uri)]
    versions = _versions(stores, [split.uri for split in moved])
    return any(plan.version(split) == found for split, found in zip(moved, versions, strict=True))


def refuse_other_moves(stores: Stores, plan: Plan, root: str, files: Sequence[Entry]) -> None:
    """Raise SetupError if most of these files are planned ones, at other places below the root."""
    sample = [file for file in files[:: len(files) // _SAMPLE_FILES + 1] if file.size]
    identities = {(uris.name(file.uri), file.size, file.version) for file in sample}
    places: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for unit in plan.rows:
        for split in plan.splits(unit):
            if (identity := (uris.name(split.uri), split.size, plan.version(split))) in identities:
                places[identity].append(split.uri)
    moves = {
        file.uri: was[0]
        for file in sample
        if (was := places[uris.name(file.uri), file.size, file.version]) and file.uri not in was
    }
    still_there = _versions(stores, list(moves.values()))
    moved = [pair for pair, version in zip(moves.items(), still_there, strict=True) if not version]
    if 2 * len(moved) <= len(sample):
        return
    now, before = moved[0]
    path = uris.below(root, before)
    advice = "Put them back at their paths below the root"
    if now.endswith(f"/{path}"):
        advice = f"Set input.root to {uris.display(now.removesuffix(path))}"
    raise SetupError(
        f"input.uri has files that this output already holds under other paths, such as {path}, "
        f"which is now {uris.display(now)}. Their rows would be written twice. {advice}, or use "
        "another output."
    )


def is_left_behind(stores: Stores, split: Split) -> bool:
    """Whether a file that is not at its new place is still where it was planned."""
    return bool(split.planned_uri and any(_versions(stores, [split.planned_uri])))


def _has_only_widened(stores: Stores, plan: Plan, earlier: str, root: str) -> bool:
    """A root that holds the earlier one may have the same files, or they may have moved up."""
    if not uris.holds(root, earlier):
        return False
    files = [split.uri for split in plan.spread(_SAMPLE_FILES) if uris.holds(earlier, split.uri)]
    moved_up = list(map(_Move([earlier], root), files))
    return any(_versions(stores, files)) or not any(_versions(stores, moved_up))


def _versions(stores: Stores, files: Sequence[str]) -> list[str | None]:
    def version(uri: str) -> str | None:
        with suppress(StoreError):
            if entry := stores.stat(uri):
                return entry.version
        return None

    return list(thread_map(version, files))
