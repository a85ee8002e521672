"""Finds a row that has succeeded, with which a runner can tell a bad row from an outage."""

from typing import Any

import pyarrow.compute as pc

from shardwork.jobs.errors import EXPECTED
from shardwork.jobs.messages import RunContext, WorkItem
from shardwork.jobs.output import source_column
from shardwork.jobs.worker.preprocess import preprocess
from shardwork.jobs.worker.read import FileChanged

_PARTS_TO_SEARCH = 4


def find_good_item(context: RunContext) -> Any:
    """The item of a row that the output holds as a success, preprocessed again. Or None."""
    try:
        state = context.output.load()
        units = [unit for unit, counts in state.parts.items() if counts.rows > counts.failed]
        for unit in units[-_PARTS_TO_SEARCH:]:
            part = context.output.read_part(unit, ["source", "error"])
            source = part.filter(pc.is_null(part["error"]))["source"][0].as_py()
            splits = state.plan.splits(unit)
            file = source_column.file_finder(splits)(source)
            of_file = [split for split in splits if split.uri == file]
            work = WorkItem(unit, of_file, 1, redo=frozenset([source]), is_complete=False)
            shard = preprocess(context, work, None)
            if shard.table["error"].null_count:
                return shard.items.take([0])[0]
    except (*EXPECTED, FileChanged):
        pass
    return None
