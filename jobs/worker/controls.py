"""Finds the control rows with which a runner tells a bad row from an outage."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import pyarrow.compute as pc

from shardwork.inference.backends.base import ControlRow
from shardwork.jobs.errors import EXPECTED
from shardwork.jobs.messages import RunContext, WorkItem
from shardwork.jobs.output import source_column
from shardwork.jobs.worker.preprocess import preprocess
from shardwork.jobs.worker.read import FileChanged, rows_to_run

_PARTS_TO_SEARCH = 4
_UNTRIED_ROWS = 16


def find_controls(context: RunContext) -> Iterator[ControlRow]:
    """Rows that the output holds as successes, and then rows from all over the corpus.

    Each is read and preprocessed only when it is asked for. One that cannot be is left out.
    """
    with suppress(*EXPECTED):
        known_good = ((work, True) for work in _successes(context))
        untried = ((work, False) for work in _rows_from_all_over(context))
        for work, is_known_good in chain(known_good, untried):
            with suppress(FileChanged):
                shard = preprocess(context, work, None)
                if shard.table["error"].null_count:
                    yield ControlRow(shard.items.take([0]), is_known_good)


def _successes(context: RunContext) -> Iterator[WorkItem]:
    state = context.output.load()
    units = [unit for unit, counts in state.parts.items() if counts.rows > counts.failed]
    for unit in sorted(units)[-_PARTS_TO_SEARCH:]:
        part = context.output.read_part(unit, ["source", "error"])
        source = part.filter(pc.is_null(part["error"]))["source"][0].as_py()
        splits = state.plan.splits(unit)
        file = source_column.file_finder(splits)(source)
        of_file = [split for split in splits if split.uri == file]
        yield WorkItem(unit, of_file, 1, redo=frozenset([source]), is_complete=False)


def _rows_from_all_over(context: RunContext) -> Iterator[WorkItem]:
    """The last rows first, since a run begins with the first."""
    splits = context.output.read_plan().spread(_UNTRIED_ROWS)
    for split in reversed(splits):
        with suppress(FileChanged):
            found = rows_to_run(context, WorkItem("", [split], split.rows))
            sources = [source for rows in found for source in rows.columns["source"].to_pylist()]
            step = len(sources) * len(splits) // _UNTRIED_ROWS + 1
            for source in sources[::-step]:
                yield WorkItem("", [split], 1, redo=frozenset([source]), is_complete=False)
