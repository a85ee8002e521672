"""Encodes JSON Lines for a class a column at a time, where every line of the unit is sound.

It gives the same shard as `encode` in a quarter of the time, and leaves to it anything unusual.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors import uris
from shardwork.connectors.errors import StoreError
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.text import storable
from shardwork.inference.columns import UNCONVERTIBLE
from shardwork.jobs.messages import RunContext, Shard, WorkItem
from shardwork.jobs.output.schema import kept_array, kept_column


def encode_sound(context: RunContext, work: WorkItem) -> Shard | None:
    job, (split, *others) = context.job, work.splits
    plain = job.backend.type == "python" and not job.has_media
    if others or work.has_part or work.redo or work.take or not plain:
        return None
    stores = context.output.stores.with_attempts(3)
    try:
        found, now = format_of(split).read_valid(stores, split), stores.stat(split.uri)
    except StoreError:
        return None
    if not (found and now and now.version == split.version):
        return None
    positions, lines, records = found
    file, numbers = storable(split.uri), pa.array(positions).cast(pa.string())
    if job.input.id:
        ids = _ids([record.get(job.input.id) for record in records])
    else:
        below = uris.below(storable(job.input.root or ""), file)
        ids = pc.binary_join_element_wise(below, numbers, "#")
    if ids is None:
        return None
    nothing, folders = pa.nulls(len(lines), pa.string()), uris.partitions(split.uri)
    columns = {"id": ids, "source": pc.binary_join_element_wise(file, numbers, "#")}
    columns |= {"error": nothing, "error_message": nothing}
    for name in job.input.keep:
        column, default = context.schema.field(kept_column(name)), folders.get(name)
        values = [record.get(name, default) for record in records]
        columns[column.name], unfit = kept_array(values, column.type)
        if unfit:
            return None
    columns |= {"item": pa.array(lines, pa.large_binary()), "effort": pa.repeat(0, len(lines))}
    return Shard(work, pa.table(columns), unpacked=records)


def _ids(labels: Sequence[Any]) -> pa.Array | None:
    kinds = set(map(type, labels))
    try:
        if kinds == {int}:
            return pa.array(labels, pa.int64()).cast(pa.string())
        return pa.array(labels, pa.string()) if kinds == {str} and all(labels) else None
    except UNCONVERTIBLE:
        return None
