"""The items that steps get: those of a `python` backend, whichever backend the job has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardwork.connectors import uris
from shardwork.connectors.errors import RowError
from shardwork.inference.backends.base import RunStopping
from shardwork.jobs.config.job import with_plain_items
from shardwork.jobs.messages import RunContext, Shard
from shardwork.jobs.worker.preprocess import preprocess
from shardwork.jobs.worker.read import UnreadFile

_GONE = RowError("missing", "The row is no longer in its file.")


def step_items(context: RunContext, shard: Shard, rows: Sequence[int]) -> dict[int, Any]:
    """Each row's item or, if it had to be read again and that failed, its RowError."""
    if not rows:
        return {}
    if context.backend.profile.has_plain_items:
        return dict(zip(rows, shard.items.take(rows, fresh=True), strict=True))
    sources = shard.table["source"].take(rows).to_pylist()
    work = replace(
        shard.work, redo=frozenset(sources), is_complete=False, has_part=False, limit=None
    )
    plain = replace(context, job=with_plain_items(context.job), input_schema=None)
    try:
        again = preprocess(plain, work, None)
    except UnreadFile as unread:
        raise RunStopping(
            f"The steps cannot read {uris.display(unread.uri)} as the backend did. "
            f"{unread.reason or 'It has changed.'}"
        ) from None
    outcomes = again.table.select(["source", "error", "error_message"]).to_pylist()
    items = again.items.take(range(len(outcomes)))
    found = {
        row["source"]: RowError(row["error"], row["error_message"]) if row["error"] else item
        for row, item in zip(outcomes, items, strict=True)
    }
    return {row: found.get(source, _GONE) for row, source in zip(rows, sources, strict=True)}
