"""Builds a unit's part from its rows' outcomes, and stages it for the driver to commit."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors import tables
from shardwork.connectors.bisection import bisect
from shardwork.connectors.errors import FatalError, RowError
from shardwork.connectors.parts import write_part
from shardwork.connectors.stores.confirming import confirming
from shardwork.inference.backends.base import Answered, Failed, RowOutcome, Staged
from shardwork.inference.columns import as_table, as_table_unquoted
from shardwork.inference.endpoints.requests import StagedRow
from shardwork.inference.rows import Answer, BadAnswer
from shardwork.jobs.messages import RunContext, UnitResult, WorkItem
from shardwork.jobs.monitoring.timing import Timing
from shardwork.jobs.output import source_column
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.format import PendingRows, SavedPart, encode_pending_rows
from shardwork.jobs.output.lease import LOST
from shardwork.jobs.output.schema import answer_schema, step_columns

_IS_FINISHED = "_shardwork_finished"


class PartBuilder:
    """The outcomes of one unit's rows so far. A row is known by its position in `inputs`."""

    def __init__(self, context: RunContext, work: WorkItem, inputs: pa.Table) -> None:
        """Start from `inputs`: the columns that come from the input, with the errors so far."""
        self._context = context
        self._work = work
        self._inputs = inputs
        self._schema = answer_schema(context.job, context.full_schema)
        self._step_schema = step_columns(context.full_schema)
        self._kept = [name for name in self._step_schema.names if name not in self._schema.names]
        self._is_finished = np.zeros(len(inputs), bool)
        """Whether each row has been through the steps."""
        self._answers: list[pa.Table] = []
        self._answered: list[Sequence[int]] = []
        """The rows of each of `_answers`."""
        self._errors: dict[int, RowError] = {}
        self._evidence: list[tuple[Sequence[int], pa.Table]] = []
        """Failed rows with what they keep of their answers."""
        self._staged: dict[int, StagedRow] = {}

    def add(self, outcome: RowOutcome) -> None:
        if isinstance(outcome, Answered) and isinstance(outcome.answers, pa.RecordBatch):
            self._answers.append(tables.with_schema(pa.table(outcome.answers), self._schema))
            self._answered.append(outcome.rows)
        elif isinstance(outcome, Answered):
            for rows, table in self._as_columns(outcome.rows, outcome.answers, self._schema):
                self._answers.append(table)
                self._answered.append(rows)
        elif isinstance(outcome, Failed):
            self.fail(outcome.row, outcome.error)
        elif isinstance(outcome, Staged):
            self._staged[outcome.row] = outcome.requests

    def fail(self, row: int, error: RowError) -> None:
        self._errors[row] = error
        if isinstance(error, BadAnswer):
            self._evidence.append(([row], as_table([error.evidence], self._schema)))

    def succeeded_rows(self) -> np.ndarray:
        """Whether each row has an answer."""
        is_answered = np.zeros(len(self._inputs), bool)
        is_answered[self._answered_rows()] = True
        return is_answered

    def open_rows(self) -> np.ndarray:
        """Whether each row has no outcome yet."""
        is_open: np.ndarray = self._inputs["error"].is_null().to_numpy().copy()
        for rows in (self._answered_rows(), list(self._errors), list(self._staged)):
            is_open[rows] = False
        return is_open

    def unfinished_rows(self) -> np.ndarray:
        """Whether each row has an answer that the steps are yet to see."""
        is_unfinished: np.ndarray = self.succeeded_rows() & ~self._is_finished
        return is_unfinished

    def step_columns(self) -> pa.Table:
        """The kept columns and the answer's, of every row."""
        return self._table().select(self._step_schema.names)

    def finish(self, results: Mapping[int, Answer | RowError]) -> None:
        """Put what the steps have made of some rows in place of their answers."""
        if not results:
            return
        self.reopen(np.isin(np.arange(len(self._inputs)), list(results)))
        rows = {row: result for row, result in results.items() if isinstance(result, dict)}
        self._errors |= {row: one for row, one in results.items() if isinstance(one, RowError)}
        for some, table in self._as_columns(list(rows), list(rows.values()), self._step_schema):
            self._answers.append(table.select(self._schema.names))
            self._answered.append(some)
            if self._context.job.steps:
                self._set_kept(some, table)
        self._is_finished[list(results)] = True
        if not self._context.job.quotes_rows:
            # The step that has failed may be the one that redacts them.
            failed = [row for row in results if row in self._errors]
            self._set_kept(failed, pa.Table.from_pylist([{}] * len(failed), self._step_schema))

    def reopen(self, is_reopened: np.ndarray) -> None:
        """Forget these rows' answers."""
        rows = self._answered_rows()
        stays = ~is_reopened[rows]
        if not stays.any():
            self._answers, self._answered = [], []
        elif not stays.all():
            self._answers = [tables.where(pa.concat_tables(self._answers), stays)]
            self._answered = [rows[stays].tolist()]

    def progress(self) -> pa.Table | None:
        """The rows that have an outcome, for `restore`. None if the backend gave none."""
        if not (self._answered or self._errors):
            return None
        table = self._table().append_column(_IS_FINISHED, pa.array(self._is_finished))
        return tables.where(table, ~self.open_rows())

    def restore(self, settled: pa.Table) -> None:
        """Take on the outcomes of an earlier attempt's `progress`, or those of a part."""
        places = pc.index_in(self._inputs["source"], settled["source"].combine_chunks())
        rows = np.flatnonzero(places.is_valid().to_numpy() & self.open_rows())
        schema = self._context.full_schema.append(pa.field(_IS_FINISHED, pa.bool_()))
        found = tables.take(tables.with_schema(settled, schema), places.take(rows).to_numpy())
        is_answered = found["error"].is_null().to_numpy()
        if is_answered.any():
            self._answers.append(tables.where(found.select(self._schema.names), is_answered))
            self._answered.append(rows[is_answered].tolist())
        self._set_kept(rows.tolist(), found)
        self._is_finished[rows] = found[_IS_FINISHED].fill_null(False).to_numpy()
        if not is_answered.all():
            evidence = tables.where(found.select(self._schema.names), ~is_answered)
            self._evidence.append((rows[~is_answered].tolist(), evidence))
        errors = tables.where(found.select(["error", "error_message"]), ~is_answered).to_pylist()
        for row, error in zip(rows[~is_answered].tolist(), errors, strict=True):
            self.fail(row, RowError(error["error"], error["error_message"]))

    def restore_committed(self) -> None:
        """Take on the rows that an earlier attempt has had committed early."""
        output, work = self._context.output, self._work
        if not output.own_stores.stat(output.part(work.unit)):
            return
        part = output.read_part(work.unit)
        is_redone = pc.is_in(part["source"], pa.array(list(work.redo), pa.string()))
        settled = tables.where(part, pc.or_(part["error"].is_null(), pc.invert(is_redone)))
        self.restore(settled.append_column(_IS_FINISHED, pa.repeat(True, len(settled))))

    def stage(self) -> UnitResult:
        """Stage the part, once every row has an outcome."""
        if count := self.open_rows().sum():
            raise FatalError(f"The backend gave no outcome for {count} of a unit's rows.")
        if self._context.cloud_folder:
            return self._stage_pending_rows()
        return self._stage_part(self._work, self._table())

    def stage_settled(self, *, is_early: bool = False) -> UnitResult | None:
        """Stage the rows that have an outcome, and leave the others pending.

        Returns None if the backend has settled no row. If it `is_early`, the unit goes on, and
        the driver finds the part by its name.
        """
        is_open = self.open_rows()
        if not (is_open.any() or is_early):
            return self.stage()
        if (settled := self.progress()) is None:
            return None
        # A failed row that was not retried is still in the part.
        left = set(self._inputs["source"].filter(is_open).to_pylist())
        work = replace(self._work, is_complete=self._work.is_complete and left <= self._work.redo)
        name = str(SavedPart(work.unit, len(settled), work.is_complete)) if is_early else None
        return self._stage_part(work, settled, name)

    def _as_columns(
        self, rows: Sequence[int], answers: Sequence[Answer], schema: pa.Schema
    ) -> Iterator[tuple[Sequence[int], pa.Table]]:
        """Runs of rows with their answers as columns. A row that does not fit them fails."""
        convert = as_table if self._context.job.quotes_rows else as_table_unquoted
        start = 0
        for some, result in bisect(partial(convert, schema=schema), list(answers), RowError):
            if isinstance(result, RowError):
                self.fail(rows[start], result)
            elif some:
                yield rows[start : start + len(some)], result
            start += len(some)

    def _set_kept(self, rows: Sequence[int], values: pa.Table) -> None:
        if not (rows and self._kept):
            return
        count = len(self._inputs)
        places = np.arange(count)
        places[rows] = count + np.arange(len(rows))
        both = pa.concat_tables([table.select(self._kept) for table in (self._inputs, values)])
        kept = tables.take(both, places)
        for field, column in zip(kept.schema, kept.columns, strict=True):
            place = self._inputs.schema.get_field_index(field.name)
            self._inputs = self._inputs.set_column(place, field, column)

    def _answered_rows(self) -> np.ndarray:
        arrays = [
            np.arange(rows.start, rows.stop) if isinstance(rows, range) else np.array(rows)
            for rows in self._answered
        ]
        return np.concatenate([np.empty(0, np.int64), *arrays])

    def _table(self) -> pa.Table:
        count = len(self._inputs)
        answered = np.concatenate([self._answered_rows(), *(rows for rows, _ in self._evidence)])
        some = [*self._answers, *(table for _, table in self._evidence)]
        answers = tables.compact(pa.concat_tables([self._schema.empty_table(), *some]))
        if self._schema and not np.array_equal(answered, np.arange(count)):
            places = np.full(count, len(answered))
            places[answered] = np.arange(len(answered))
            no_answer = pa.Table.from_pylist([{}], self._schema)
            answers = tables.take(pa.concat_tables([answers, no_answer]), places)
        inputs = with_errors(self._context, self._inputs, self._errors)
        schema = self._context.full_schema
        now = pa.scalar(datetime.now(UTC), schema.field("processed_at").type)
        columns = {
            **dict(zip(inputs.column_names, inputs.columns, strict=True)),
            **dict(zip(answers.column_names, answers.columns, strict=True)),
            "processed_at": pa.repeat(now, count),
        }
        return pa.table([columns[name] for name in schema.names], schema=schema)

    def _stage_part(
        self, work: WorkItem, processed: pa.Table, name: str | None = None
    ) -> UnitResult:
        began = time.monotonic()
        context, stores = self._context, self._context.output.stores
        processed = tables.with_schema(processed, context.schema)
        part = self._merged_with_old_part(processed) if work.has_part else processed
        if not (stores.stat(context.claim) or confirming(stores).stat(context.claim)):
            raise FatalError(LOST)
        staged = f"{context.staging}/{name or uuid.uuid4().hex}"
        write_part(stores, staged, part)
        new_counts = RowCounts.of(processed)
        counts = RowCounts.of(part) if work.has_part else new_counts
        timing = Timing(writing=time.monotonic() - began)
        return UnitResult(work.unit, staged, work.is_complete, counts, new_counts, timing=timing)

    @cached_property
    def _old_part(self) -> pa.Table:
        """Read once, since the driver replaces it with each part that is staged early."""
        return self._context.output.read_part(self._work.unit).cast(self._context.schema)

    def _merged_with_old_part(self, processed: pa.Table) -> pa.Table:
        """The new rows, and those of the unit's part that they do not replace."""
        work, old = self._work, self._old_part
        # A row that stood for a whole split gives way to the split's records.
        record_splits = work.splits if self._context.job.reads_records else ()
        placeholders = work.redo.intersection(map(source_column.of_split, record_splits))
        sources = [*processed["source"].chunks, pa.array(placeholders, pa.string())]
        is_replaced = pc.is_in(old["source"], pa.concat_arrays(sources))
        return pa.concat_tables([tables.where(old, pc.invert(is_replaced)), processed])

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
