"""Turns a shard's answers and errors into its staged part."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors.errors import FatalError, RowError
from shardwork.connectors.parts import write_part
from shardwork.inference.cleaning import Cleaner
from shardwork.inference.columns import as_table
from shardwork.inference.tasks.base import Answer
from shardwork.jobs.messages import RunContext, UnitResult, WorkItem
from shardwork.jobs.monitoring.timing import Timing
from shardwork.jobs.output import row_keys
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.lease import LOST
from shardwork.jobs.output.schema import answer_schema


class Results:
    """Rows are known by their position in the shard."""

    def __init__(self, context: RunContext, shard: pa.Table) -> None:
        self.errors: dict[int, RowError] = {}
        self._context, self._shard = context, shard
        self._schema = answer_schema(context.job, context.schema)
        self._cleaner = Cleaner(context.job.clean, context.folder)
        self._tables = [self._schema.empty_table()]
        self._answered: list[int] = []

    @property
    def any_answered(self) -> bool:
        return bool(self._answered)

    def keep(self, rows: list[int], answers: Sequence[Answer]) -> None:
        try:
            self._tables.append(as_table(self._cleaned(answers), self._schema))
            self._answered += rows
        except RowError as error:
            if len(rows) == 1:
                self.errors[rows[0]] = error
                return
            for row, answer in zip(rows, answers, strict=True):
                self.keep([row], [answer])

    def rows(self) -> pa.Table:
        shard, count = self._shard, len(self._shard)
        causes, messages = shard["error"], shard["error_message"]
        if self.errors:
            causes, messages = causes.to_pylist(), messages.to_pylist()
        for row, error in self.errors.items():
            causes[row], messages[row] = error.cause, self._context.message(error)
        places = np.full(count, -1)
        places[self._answered] = np.arange(len(self._answered))
        answers = pa.concat_tables(self._tables).take(pa.array(places, mask=places < 0))
        schema = self._context.schema
        now = pa.scalar(datetime.now(UTC), schema.field("processed_at").type)
        columns = {
            **dict(zip(shard.column_names, shard.columns, strict=True)),
            **dict(zip(answers.column_names, answers.columns, strict=True)),
            "error": causes,
            "error_message": messages,
            "processed_at": pa.repeat(now, count),
        }
        return pa.table([columns[name] for name in schema.names], schema=schema)

    def _cleaned(self, answers: Sequence[Answer]) -> Sequence[Answer]:
        return list(map(self._cleaner, answers)) if self._context.job.clean else answers


def stage(context: RunContext, work: WorkItem, processed: pa.Table) -> UnitResult:
    began = time.monotonic()
    part, stores = _merged(context, work, processed), context.output.stores
    if not stores.stat(context.claim):
        raise FatalError(LOST)
    staged, new = f"{context.staging}/{uuid.uuid4().hex}", RowCounts.of(processed)
    write_part(stores, staged, part)
    counts, timing = (
        RowCounts.of(part) if work.has_part else new,
        Timing(writing=time.monotonic() - began),
    )
    return UnitResult(work.unit, staged, work.is_complete, counts, new, timing=timing)


def stage_outcomes(
    context: RunContext,
    work: WorkItem,
    shard: pa.Table,
    outcomes: Mapping[int, Answer | RowError | None],
) -> UnitResult | None:
    """Rows whose outcome is None stay pending. None if no row has been settled."""
    results = Results(context, shard)
    results.errors = {row: one for row, one in outcomes.items() if isinstance(one, RowError)}
    answers = {row: one for row, one in outcomes.items() if isinstance(one, dict)}
    results.keep(list(answers), list(answers.values()))
    processed = results.rows()
    if not (pending := {row for row, one in outcomes.items() if one is None}):
        return stage(context, work, processed)
    if len(pending) == len(outcomes):
        return None
    # A failed row that was not retried is still in the part.
    left = {processed["source"][row].as_py() for row in pending}
    work = replace(work, is_complete=work.is_complete and left <= work.redo)
    return stage(context, work, processed.filter([row not in pending for row in range(len(shard))]))


def _merged(context: RunContext, work: WorkItem, processed: pa.Table) -> pa.Table:
    """The new rows, and those of the unit's part that they do not replace."""
    if not work.has_part:
        return processed
    old = context.output.read_part(work.unit).cast(context.schema)
    # A row that stood for a whole piece gives way to the piece's records.
    stand_ins = work.redo.intersection(map(row_keys.of_split, work.splits))
    replaced = pa.array([*processed["source"].to_pylist(), *stand_ins], pa.string())
    return pa.concat_tables([old.filter(pc.invert(pc.is_in(old["source"], replaced))), processed])
