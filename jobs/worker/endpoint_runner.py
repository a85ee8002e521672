"""The model stage for an endpoint: several units at once, and a stop loses no paid answer."""

import pickle
from dataclasses import replace
from functools import partial

import pyarrow.compute as pc

from shardwork.connectors.ratelimit.limiter import Link
from shardwork.inference.backends.endpoint import EndpointBackend
from shardwork.inference.endpoints.requests import Upload
from shardwork.inference.endpoints.session import Session
from shardwork.jobs.errors import EXPECTED
from shardwork.jobs.messages import Halt, Order, Receipt, Shard, Work
from shardwork.jobs.output import row_keys as sources
from shardwork.jobs.worker.preprocess import encode
from shardwork.jobs.worker.read import FileChanged
from shardwork.jobs.worker.write import stage_outcomes

_PARTS_TO_SEARCH = 4


def open_session(work: Work, link: Link) -> Session:
    backend, limits = work.backend, work.job.limits
    assert isinstance(backend, EndpointBackend)
    return Session(
        backend.task(limits, None),
        partial(backend.connect, limits.row_timeout),
        link,
        limits.row_timeout,
        limits.outage_timeout,
        partial(_good_row, work),
        lands_all=limits.lands_all,
    )


def call(work: Work, session: Session, shard: Shard) -> Receipt | Halt:
    items = {row: item for row, item in enumerate(shard.table["item"].to_pylist()) if item}
    outcomes, stop, usage = session.answer([pickle.loads(item) for item in items.values()])
    receipt = stage_outcomes(
        work, shard.order, shard.table, dict(zip(items, outcomes, strict=True))
    )
    if receipt and not stop:
        return replace(receipt, usage=usage)
    return Halt(work.message(stop), unit=shard.order.unit, salvaged=receipt, usage=usage)


def _good_row(work: Work) -> Upload | None:
    """A row that has landed as a success, encoded again."""
    try:
        snapshot = work.output.load()
        units = [unit for unit, tally in snapshot.parts.items() if tally.rows > tally.failed]
        for unit in units[-_PARTS_TO_SEARCH:]:
            part, pieces = (
                work.output.read_part(unit, ["source", "error"]),
                snapshot.plan.pieces(unit),
            )
            source = part.filter(pc.is_null(part["error"]))["source"][0].as_py()
            file = sources.file_finder(pieces)(source)
            chosen = [piece for piece in pieces if piece.uri == file]
            order = Order(unit, chosen, 1, redo=frozenset([source]), closes=False)
            for item in filter(None, encode(work, order, None).table["item"].to_pylist()):
                upload: Upload = pickle.loads(item)
                return upload
    except (*EXPECTED, FileChanged):
        pass
    return None
