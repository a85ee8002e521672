"""Decides what is left to do, as orders for the workers."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

from shardwork.connectors import uris
from shardwork.connectors.errors import StoreError
from shardwork.connectors.formats import Piece
from shardwork.connectors.stores import Entry
from shardwork.connectors.threads import overlapped
from shardwork.jobs.messages import Order, Work
from shardwork.jobs.output import row_keys as sources
from shardwork.jobs.output.state import Output, Snapshot
from shardwork.jobs.planning.diff import Changes
from shardwork.jobs.worker.read import FileChanged, rows_to_run


def pending_order(snapshot: Snapshot, unit: str, held: Collection[str]) -> Order | None:
    """What is left of an unfinished unit, without the files that are `held` back."""
    planned = snapshot.plan.pieces(unit) if unit in snapshot.plan.rows else []
    if not (pieces := [piece for piece in planned if piece.uri not in held]):
        return None
    rows = min(snapshot.rows_left(unit), sum(piece.rows for piece in pieces))
    return Order(unit, pieces, rows, unit in snapshot.parts, closes=len(pieces) == len(planned))


def limited(work: Work, orders: Iterable[Order], rows: int) -> Iterator[Order]:
    """The first orders, cut to exactly this many rows, so that no others reach the model."""
    if rows <= 0:
        return
    for order in orders:
        try:
            count = len(rows_to_run(work, order))
        except FileChanged:
            # Its worker finds the same, and reports it.
            count = 0
        take = min(count, rows)
        yield replace(order, rows=take, take=take)
        if (rows := rows - take) <= 0:
            return


class Retrying:
    """Stands in for the planner in a retry, which lists nothing and plans no unit."""

    new: tuple[Entry, ...] = ()
    ended, held_back = True, False

    def __init__(self, output: Output, snapshot: Snapshot, causes: Collection[str]) -> None:
        self._orders, self.changes = _retry_orders(output, snapshot, causes)
        self.rows = sum(order.rows for order in self._orders)
        self.sample = [order.pieces[0] for order in self._orders[:8]]

    def orders(self) -> Iterator[Order]:
        return iter(self._orders)


def _retry_orders(
    output: Output, snapshot: Snapshot, causes: Collection[str]
) -> tuple[list[Order], Changes]:
    """Orders for the failed rows, and what has become of their files.

    A media file is read as it is now, since mending it is the usual reason for a retry. A changed
    record file cannot be, since its records have moved.
    """
    plan, changes = snapshot.plan, Changes()
    failed: dict[str, dict[str, str | None]] = {}
    holding: dict[str, list[Piece]] = {}
    for unit, rows in output.failures(snapshot, causes):
        file_of = sources.file_finder(plan.pieces(unit))
        failed[unit] = {row["source"]: file_of(row["source"]) for row in rows}
        named = set(failed[unit].values())
        holding[unit] = [piece for piece in plan.pieces(unit) if piece.uri in named]
    pieces = {piece.uri: piece for some in holding.values() for piece in some}
    versions = overlapped(partial(_version, output), pieces)
    for piece, now in zip(pieces.values(), versions, strict=True):
        if piece.format == "media":
            if now and now != plan.version(piece):
                changes.accepted[piece.uri] = now
        elif now is None:
            changes.removed.append(piece.uri)
        elif now and now != piece.version:
            changes.changed.append(piece.uri)
            if now != plan.version(piece):
                changes.blocked.append(piece.uri)
            else:
                changes.warnings.append(
                    f"{uris.shown(piece.uri)} changed and its old rows were kept, so they cannot "
                    "be retried. To redo the file, touch it and run with input.on_change: replace."
                )
    files = pieces.keys() - {*changes.removed, *changes.changed}

    orders = []
    for unit, file_by_source in failed.items():
        if redo := frozenset(source for source, file in file_by_source.items() if file in files):
            chosen = [piece for piece in holding[unit] if piece.uri in files]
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
