"""The model stage for an endpoint: several units at once, and a stop loses no paid answer."""

import pickle
from dataclasses import replace
from functools import partial

import pyarrow.compute as pc

from shardwork.connectors.ratelimit.limiter import Link
from shardwork.inference.backends.endpoint import EndpointBackend
from shardwork.inference.endpoints.requests import RowRequest
from shardwork.inference.endpoints.session import Session
from shardwork.jobs.errors import EXPECTED
from shardwork.jobs.messages import Abort, RunContext, Shard, UnitResult, WorkItem
from shardwork.jobs.output import row_keys
from shardwork.jobs.worker.preprocess import encode
from shardwork.jobs.worker.read import FileChanged
from shardwork.jobs.worker.write import stage_outcomes

_PARTS_TO_SEARCH = 4


def open_session(context: RunContext, link: Link) -> Session:
    backend, limits = context.backend, context.job.limits
    assert isinstance(backend, EndpointBackend)
    return Session(
        backend.task(limits, None),
        partial(backend.connect, limits.row_timeout),
        link,
        limits.row_timeout,
        limits.outage_timeout,
        partial(_good_row, context),
        lands_all=limits.lands_all,
    )


def call(context: RunContext, session: Session, shard: Shard) -> UnitResult | Abort:
    items = {row: item for row, item in enumerate(shard.table["item"].to_pylist()) if item}
    outcomes, stop, usage = session.answer([pickle.loads(item) for item in items.values()])
    receipt = stage_outcomes(
        context, shard.work, shard.table, dict(zip(items, outcomes, strict=True))
    )
    if receipt and not stop:
        return replace(receipt, usage=usage)
    return Abort(context.message(stop), unit=shard.work.unit, salvaged=receipt, usage=usage)


def _good_row(context: RunContext) -> RowRequest | None:
    """A row that has landed as a success, encoded again."""
    try:
        state = context.output.load()
        units = [unit for unit, counts in state.parts.items() if counts.rows > counts.failed]
        for unit in units[-_PARTS_TO_SEARCH:]:
            part, splits = (
                context.output.read_part(unit, ["source", "error"]),
                state.plan.splits(unit),
            )
            source = part.filter(pc.is_null(part["error"]))["source"][0].as_py()
            file = row_keys.file_finder(splits)(source)
            chosen = [split for split in splits if split.uri == file]
            work = WorkItem(unit, chosen, 1, redo=frozenset([source]), is_complete=False)
            for item in filter(None, encode(context, work, None).table["item"].to_pylist()):
                upload: RowRequest = pickle.loads(item)
                return upload
    except (*EXPECTED, FileChanged):
        pass
    return None
