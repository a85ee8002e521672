"""The rows of a chained job, which keep the id, the source and the failure of the earlier one."""

import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors.errors import RowError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.batches import RowBatch
from shardwork.jobs.output import source_column

KEY_FIELDS = frozenset({"id", "source", "error", "error_message"})

# It is stored, and tells these rows from those that have failed in this job.
_PASSED_THROUGH = "In the earlier job: "


def sources(split: Split, batch: RowBatch) -> pa.Array:
    """The unreadable rest of a part has one of its own."""
    own = source_column.of_records(split.source_name, batch.positions)
    return pc.coalesce(_text(batch, "source"), own)


def ids(split: Split, batch: RowBatch) -> pa.Array:
    return pc.coalesce(_text(batch, "id"), sources(split, batch))


def causes(batch: RowBatch) -> pa.Array:
    return _text(batch, "error")


def passed_errors(batch: RowBatch) -> dict[int, RowError]:
    found, messages = causes(batch), _text(batch, "error_message")
    return {
        index: RowError(found[index].as_py(), f"{_PASSED_THROUGH}{messages[index].as_py()}")
        for index in pc.indices_nonzero(found.is_valid()).to_pylist()
    }


def passed_causes(part: pa.Table) -> pa.ChunkedArray:
    """Of a chained job's own rows: the cause of each that has failed in the earlier job."""
    return pc.if_else(pc.starts_with(part["error_message"], _PASSED_THROUGH), part["error"], None)


def _text(batch: RowBatch, name: str) -> pa.Array:
    column = batch.column(name)
    return pa.array(batch.values(name), pa.string()) if column is None else column.cast(pa.string())
