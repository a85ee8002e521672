"""Preprocesses JSON Lines a column at a time, where every line of the unit is valid.

It gives the same shard as `preprocess` in a quarter of the time, and leaves to it anything unusual.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors import uris
from shardwork.connectors.errors import StoreError
from shardwork.connectors.formats.base import Split, ValidLines
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.text import storable
from shardwork.inference.columns import UNCONVERTIBLE
from shardwork.jobs.messages import RunContext, Shard, WorkItem
from shardwork.jobs.output.schema import kept_array, kept_column


def preprocess_valid_lines(context: RunContext, work: WorkItem) -> Shard | None:
    """The unit's shard, or None if it needs the general path."""
    is_whole_unit = not (work.has_part or work.redo or work.limit)
    if len(work.splits) != 1 or not is_whole_unit or not context.backend.profile.takes_records:
        return None
    (split,) = work.splits
    if not (found := _read(context, split)):
        return None

    given = context.job.input
    file = storable(split.uri)
    positions = pa.array(found.positions).cast(pa.string())
    if given.id:
        ids = _ids([record.get(given.id) for record in found.records])
    else:
        below_root = uris.below(storable(given.root or ""), file)
        ids = pc.binary_join_element_wise(below_root, positions, "#")
    if ids is None:
        return None

    no_errors = pa.nulls(len(found.lines), pa.string())
    columns = {
        "id": ids,
        "source": pc.binary_join_element_wise(file, positions, "#"),
        "error": no_errors,
        "error_message": no_errors,
    }
    partitions = uris.partitions(split.uri)
    for name in given.keep:
        column = context.schema.field(kept_column(name))
        default = partitions.get(name)
        values = [record.get(name, default) for record in found.records]
        columns[column.name], unfit = kept_array(values, column.type)
        if unfit:
            return None
    columns["item"] = pa.array(found.lines, pa.large_binary())
    columns["sort_key"] = pa.repeat(0, len(found.lines))
    return Shard(work, pa.table(columns), decoded=found.records)


def _read(context: RunContext, split: Split) -> ValidLines | None:
    stores = context.output.stores.with_attempts(3)
    if not stores.tuning.jsonl_fast_path:
        return None
    try:
        found = format_of(split).read_valid(stores, split)
        current = found and stores.stat(split.uri)
    except StoreError:
        return None
    return found if current and current.version == split.version else None


def _ids(labels: Sequence[Any]) -> pa.Array | None:
    """The ids, if the labels are all integers or all text that is not empty."""
    kinds = set(map(type, labels))
    try:
        if kinds == {int}:
            return pa.array(labels, pa.int64()).cast(pa.string())
        return pa.array(labels, pa.string()) if kinds == {str} and all(labels) else None
    except UNCONVERTIBLE:
        return None
