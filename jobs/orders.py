"""Decides what is left to do, as orders for the workers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from shardwork.connectors import uris
from shardwork.connectors.errors import StoreError
from shardwork.connectors.threads import overlapped
from shardwork.jobs import sources
from shardwork.jobs.changes import Changes
from shardwork.jobs.output import Output, Snapshot
from shardwork.jobs.rows import FileChanged, rows_to_run
from shardwork.jobs.work import Order, Work


def pending_orders(snapshot: Snapshot, held: Collection[str]) -> list[Order]:
    """An order for each unfinished unit, without the files that are `held` back."""
    orders, done = [], snapshot.done
    for unit, all_pieces in snapshot.plan.units.items():
        if unit not in done and (pieces := [p for p in all_pieces if p.uri not in held]):
            rows = min(snapshot.rows_left(unit), sum(piece.rows for piece in pieces))
            closes = len(pieces) == len(all_pieces)
            orders.append(Order(unit, pieces, rows, unit in snapshot.parts, closes=closes))
    return orders


def limited(work: Work, orders: Sequence[Order], rows: int) -> Iterator[Order]:
    """The first orders, cut to exactly this many rows, so that no others reach the model."""
    for order in orders:
        if rows <= 0:
            return
        try:
            count = len(rows_to_run(work, order))
        except FileChanged:
            # Its worker finds the same, and reports it.
            count = 0
        take = min(count, rows)
        yield replace(order, rows=take, take=take)
        rows -= take


def retry_orders(
    output: Output, snapshot: Snapshot, causes: Collection[str]
) -> tuple[list[Order], Changes]:
    """Orders for the failed rows, and what has become of their files.

    A media file is read as it is now, since mending it is the usual reason for a retry. A changed
    record file cannot be, since its records have moved.
    """
    plan, changes = snapshot.plan, Changes()
    failed: dict[str, dict[str, str | None]] = {}
    for unit, rows in output.failures(snapshot, causes):
        file_of = sources.file_finder(plan.units[unit])
        failed[unit] = {row["source"]: file_of(row["source"]) for row in rows}
    files = {file for rows in failed.values() for file in rows.values()}
    pieces = {p.uri: p for unit in failed for p in plan.units[unit] if p.uri in files}
    versions = overlapped(partial(_version, output), pieces)
    for piece, now in zip(pieces.values(), versions, strict=True):
        if piece.format == "media":
            if now and now != plan.versions[piece.uri]:
                changes.accepted[piece.uri] = now
        elif now is None:
            changes.removed.append(piece.uri)
        elif now and now != piece.version:
            changes.changed.append(piece.uri)
            if now != plan.versions[piece.uri]:
                changes.blocked.append(piece.uri)
            else:
                changes.warnings.append(
                    f"{uris.shown(piece.uri)} changed and its old rows were kept, so they cannot "
                    "be retried. To redo the file, touch it and run with input.on_change: replace."
                )
    files -= {*changes.removed, *changes.changed}

    orders = []
    for unit, file_by_source in failed.items():
        if redo := frozenset(source for source, file in file_by_source.items() if file in files):
            wanted = files.intersection(file_by_source.values())
            chosen = [piece for piece in plan.units[unit] if piece.uri in wanted]
            closes = unit not in snapshot.open
            orders.append(Order(unit, chosen, len(redo), True, redo, closes=closes))
    return orders, changes


def _version(output: Output, uri: str) -> str | None:
    """None if the file is gone, and empty if the store will not say. The worker sorts that out."""
    try:
        entry = output.stores.hasty(3).stat(uri)
    except StoreError:
        return ""
    return entry.version if entry else None
