"""Finds the control rows with which a runner tells a bad row from an outage."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

import pyarrow.compute as pc

from shardwork.inference.backends.base import ControlRow
from shardwork.jobs.errors import EXPECTED
from shardwork.jobs.messages import RunContext, Shard, WorkItem
from shardwork.jobs.output import source_column
from shardwork.jobs.output.state import OutputState
from shardwork.jobs.worker.preprocess import preprocess
from shardwork.jobs.worker.read import UnreadFile, rows_to_run

_PARTS_TO_SEARCH = 4
_UNTRIED_ROWS = 16


def find_controls(context: RunContext, skip: int = 0) -> Iterator[ControlRow]:
    for shard, is_known_good in control_shards(context, skip):
        yield ControlRow(shard.items.take([0]), is_known_good)


def control_shards(context: RunContext, skip: int) -> Iterator[tuple[Shard, bool]]:
    """Rows that the output holds as successes, and then rows from all over the corpus.

    Each is read and preprocessed only when it is asked for. One that cannot be is left out.
    """
    with suppress(*EXPECTED):
        state = context.output.load()
        known_good = ((work, True) for work in _successes(context, state))
        untried = ((work, False) for work in _rows_from_all_over(context, state))
        for work, is_known_good in islice(chain(known_good, untried), skip, None):
            with suppress(UnreadFile, *EXPECTED):
                shard = preprocess(context, work, None)
                if shard.table["error"].null_count:
                    yield shard, is_known_good


def _successes(context: RunContext, state: OutputState) -> Iterator[WorkItem]:
    units = [unit for unit, counts in state.parts.items() if counts.rows > counts.failed]
    for unit in sorted(units)[-_PARTS_TO_SEARCH:]:
        part = context.output.read_part(unit, ["source", "error"])
        source = part.filter(pc.is_null(part["error"]))["source"][0].as_py()
        splits = state.plan.splits(unit)
        file = source_column.file_finder(splits)(source)
        of_file = [split for split in splits if split.uri == file]
        yield WorkItem(
            unit, of_file, 1, redo=frozenset([source]), is_complete=False, is_control=True
        )


def _rows_from_all_over(context: RunContext, state: OutputState) -> Iterator[WorkItem]:
    """The last rows first, since a run begins with the first."""
    splits = state.plan.spread(_UNTRIED_ROWS)
    for split in reversed(splits):
        with suppress(UnreadFile, *EXPECTED):
            found = rows_to_run(context, WorkItem("", [split], split.rows, is_control=True))
            sources = [source for rows in found for source in rows.columns["source"].to_pylist()]
            step = len(sources) * len(splits) // _UNTRIED_ROWS + 1
            for source in sources[::-step]:
                yield WorkItem(
                    "", [split], 1, redo=frozenset([source]), is_complete=False, is_control=True
                )
