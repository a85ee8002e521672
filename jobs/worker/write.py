"""Builds a unit's part from its rows' outcomes, and stages it for the driver to commit."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors import tables
from shardwork.connectors.bisection import bisect
from shardwork.connectors.errors import FatalError, RowError
from shardwork.connectors.parts import write_part
from shardwork.connectors.stores.confirming import confirming
from shardwork.inference.backends.base import Answered, Failed, RowOutcome
from shardwork.inference.columns import as_table
from shardwork.inference.endpoints.requests import StagedRow
from shardwork.inference.rows import Answer
from shardwork.jobs.messages import RunContext, UnitResult, WorkItem
from shardwork.jobs.monitoring.timing import Timing
from shardwork.jobs.output import source_column
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.format import PendingRows, encode_pending_rows
from shardwork.jobs.output.lease import LOST
from shardwork.jobs.output.schema import answer_schema


class PartBuilder:
    """The outcomes of one unit's rows so far. A row is known by its position in `inputs`."""

    def __init__(self, context: RunContext, work: WorkItem, inputs: pa.Table) -> None:
        """Start from `inputs`: the columns that come from the input, with the errors so far."""
        self._context = context
        self._work = work
        self._inputs = inputs
        self._schema = answer_schema(context.job, context.schema)
        self._answers: list[pa.Table] = []
        self._answered: list[Sequence[int]] = []
        """The rows of each of `_answers`."""
        self._errors: dict[int, RowError] = {}
        self._staged: dict[int, StagedRow] = {}

    def add(self, outcome: RowOutcome) -> None:
        if isinstance(outcome, Answered) and isinstance(outcome.answers, pa.RecordBatch):
            self._answers.append(pa.Table.from_batches([outcome.answers]))
            self._answered.append(outcome.rows)
        elif isinstance(outcome, Answered):
            self._succeed(outcome.rows, outcome.answers)
        elif isinstance(outcome, Failed):
            self.fail(outcome.row, outcome.error)
        else:
            self._staged[outcome.row] = outcome.requests

    def fail(self, row: int, error: RowError) -> None:
        self._errors[row] = error

    def open_rows(self) -> np.ndarray:
        """Whether each row has no outcome yet."""
        is_open: np.ndarray = self._inputs["error"].is_null().to_numpy().copy()
        for rows in (self._answered_rows(), list(self._errors), list(self._staged)):
            is_open[rows] = False
        return is_open

    def answers(self) -> dict[int, Answer]:
        """The answers so far, by row."""
        answers = [answer for table in self._answers for answer in table.to_pylist()]
        return dict(zip(self._answered_rows().tolist(), answers, strict=True))

    def replace_answers(self, answers: Mapping[int, Answer]) -> None:
        """Have only these. A row that is left out and has not failed is open again."""
        self._answers, self._answered = [], []
        self._succeed(list(answers), list(answers.values()))

    def settled_rows(self) -> pa.Table | None:
        """The rows that have an outcome, as a part holds them. None if the backend gave none."""
        if not (self._answered or self._errors):
            return None
        return tables.where(self._table(), ~self.open_rows())

    def restore(self, settled: pa.Table) -> None:
        """Take on the outcomes of `settled_rows` from an earlier attempt."""
        places = pc.index_in(self._inputs["source"], settled["source"].combine_chunks())
        rows = np.flatnonzero(places.is_valid().to_numpy() & self.open_rows())
        found = tables.take(settled.cast(self._context.schema), places.take(rows).to_numpy())
        is_answered = found["error"].is_null().to_numpy()
        if is_answered.any():
            self._answers.append(tables.where(found.select(self._schema.names), is_answered))
            self._answered.append(rows[is_answered].tolist())
        errors = tables.where(found.select(["error", "error_message"]), ~is_answered).to_pylist()
        for row, error in zip(rows[~is_answered].tolist(), errors, strict=True):
            self.fail(row, RowError(error["error"], error["error_message"]))

    def stage(self) -> UnitResult:
        """Stage the part, once every row has an outcome."""
        if count := self.open_rows().sum():
            raise FatalError(f"The backend gave no outcome for {count} of a unit's rows.")
        if self._context.cloud_folder:
            return self._stage_pending_rows()
        return _stage_part(self._context, self._work, self._table())

    def stage_settled(self) -> UnitResult | None:
        """Stage the rows that have an outcome, and leave the others pending.

        Returns None if the backend has settled no row.
        """
        is_open = self.open_rows()
        if not is_open.any():
            return self.stage()
        if (settled := self.settled_rows()) is None:
            return None
        # A failed row that was not retried is still in the part.
        left = set(self._inputs["source"].filter(is_open).to_pylist())
        work = replace(self._work, is_complete=self._work.is_complete and left <= self._work.redo)
        return _stage_part(self._context, work, settled)

    def _succeed(self, rows: Sequence[int], answers: Sequence[Answer]) -> None:
        """Keep answers as columns. One that does not fit them fails."""
        as_columns = partial(as_table, schema=self._schema)
        start = 0
        for some, result in bisect(as_columns, list(answers), RowError):
            if isinstance(result, RowError):
                self.fail(rows[start], result)
            elif some:
                self._answers.append(result)
                self._answered.append(rows[start : start + len(some)])
            start += len(some)

    def _answered_rows(self) -> np.ndarray:
        arrays = [
            np.arange(rows.start, rows.stop) if isinstance(rows, range) else np.array(rows)
            for rows in self._answered
        ]
        return np.concatenate([np.empty(0, np.int64), *arrays])

    def _table(self) -> pa.Table:
        count = len(self._inputs)
        answered = self._answered_rows()
        answers = tables.compact(pa.concat_tables([self._schema.empty_table(), *self._answers]))
        if self._schema and not np.array_equal(answered, np.arange(count)):
            places = np.full(count, len(answered))
            places[answered] = np.arange(len(answered))
            no_answer = pa.Table.from_pylist([{}], self._schema)
            answers = tables.take(pa.concat_tables([answers, no_answer]), places)
        inputs = with_errors(self._context, self._inputs, self._errors)
        schema = self._context.schema
        now = pa.scalar(datetime.now(UTC), schema.field("processed_at").type)
        columns = {
            **dict(zip(inputs.column_names, inputs.columns, strict=True)),
            **dict(zip(answers.column_names, answers.columns, strict=True)),
            "processed_at": pa.repeat(now, count),
        }
        return pa.table([columns[name] for name in schema.names], schema=schema)

    def _stage_pending_rows(self) -> UnitResult:
        """For a batch service, the file that the part is built from when the answers come."""
        work, context = self._work, self._context
        table = with_errors(context, self._inputs, self._errors)
        pending = PendingRows(table, self._staged, work.is_complete, work.redo)
        staged = f"{context.staging}/{uuid.uuid4().hex}"
        write_part(context.output.stores, staged, encode_pending_rows(pending))
        return UnitResult(work.unit, staged, False, RowCounts(), RowCounts())


def with_errors(context: RunContext, table: pa.Table, errors: Mapping[int, RowError]) -> pa.Table:
    """The table with these rows' `error` and `error_message` set."""
    if not errors:
        return table
    in_order = sorted(errors.items())
    mask = np.zeros(len(table), bool)
    mask[list(errors)] = True
    texts = {
        "error": [error.cause for _, error in in_order],
        "error_message": [context.message(error) for _, error in in_order],
    }
    for name, values in texts.items():
        old = table[name].combine_chunks()
        column = pc.replace_with_mask(old, mask, pa.array(values, pa.string()))
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table


def _stage_part(context: RunContext, work: WorkItem, processed: pa.Table) -> UnitResult:
    began = time.monotonic()
    stores = context.output.stores
    part = _merge_with_old_part(context, work, processed) if work.has_part else processed
    if not (stores.stat(context.claim) or confirming(stores).stat(context.claim)):
        raise FatalError(LOST)
    staged = f"{context.staging}/{uuid.uuid4().hex}"
    write_part(stores, staged, part)
    new_counts = RowCounts.of(processed)
    part_counts = RowCounts.of(part) if work.has_part else new_counts
    timing = Timing(writing=time.monotonic() - began)
    return UnitResult(work.unit, staged, work.is_complete, part_counts, new_counts, timing=timing)


def _merge_with_old_part(context: RunContext, work: WorkItem, processed: pa.Table) -> pa.Table:
    """The new rows, and those of the unit's part that they do not replace."""
    old = context.output.read_part(work.unit).cast(context.schema)
    # A row that stood for a whole split gives way to the split's records.
    record_splits = work.splits if context.job.reads_records else ()
    placeholders = work.redo.intersection(map(source_column.of_split, record_splits))
    replaced = pa.concat_arrays([*processed["source"].chunks, pa.array(placeholders, pa.string())])
    staying = tables.where(old, pc.invert(pc.is_in(old["source"], replaced)))
    return pa.concat_tables([staying, processed])
