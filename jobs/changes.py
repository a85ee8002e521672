"""Compares a listing with the plan, and decides what to do about each difference."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from shardwork.connectors.listing import Listing
from shardwork.connectors.stores import Entry
from shardwork.jobs.plan import Plan


@dataclass
class Changes:
    new: list[Entry] = field(default_factory=list)
    """Files to plan: those never seen, and those to be done again."""
    dropped: list[str] = field(default_factory=list)
    accepted: dict[str, str] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    """Changed files that have rows in the output."""
    blocked: list[str] = field(default_factory=list)
    """Those of them that wait for the user's choice."""
    removed: list[str] = field(default_factory=list)
    outside: set[str] = field(default_factory=set)
    """Planned files that `input.uri` no longer reaches. They are left alone."""
    warnings: list[str] = field(default_factory=list)


def compare(
    plan: Plan,
    done: Collection[str],
    listing: Listing,
    on_change: str,
    with_rows: Callable[[set[str]], set[str]],
) -> Changes:
    """`done` holds the finished units. `with_rows` tells which of some files have landed rows."""
    changes = Changes(new=[file for uri, file in listing.files.items() if uri not in plan.versions])
    unfinished = [piece for unit in plan.units if unit not in done for piece in plan.units[unit]]
    waiting = {piece.uri for piece in unfinished}
    # The rest of a record file can be read only from the very version that was cut into pieces.
    half_read = {piece.uri: piece.version for piece in unfinished if piece.format != "media"}

    for uri, version in (plan.versions | half_read).items():
        if uri in listing.files:
            if listing.files[uri].version != version:
                changes.changed.append(uri)
        elif listing.covers(uri):
            changes.removed.append(uri)
        else:
            changes.outside.add(uri)

    if waiting & changes.outside:
        changes.warnings.append(
            "Some planned rows lie outside input.uri, and stay pending until a run includes it."
        )
    differing, gone = changes.changed, waiting.intersection(changes.removed)
    landed = with_rows(gone.union(differing))
    changes.changed = [uri for uri in differing if uri in landed]
    changes.dropped = sorted(gone - landed)
    for uri in differing:
        if uri not in landed or on_change == "replace":
            changes.dropped.append(uri)
            changes.new.append(listing.files[uri])
        elif on_change == "keep" and uri not in half_read:
            changes.accepted[uri] = listing.files[uri].version
        else:
            changes.blocked.append(uri)
    return changes
