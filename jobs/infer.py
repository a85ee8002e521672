"""The model stage: answers a shard's rows, isolates those that fail, and stages the part."""

import pickle
import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors.errors import Cause, FatalError, RowError, describe
from shardwork.connectors.parts import write_part
from shardwork.connectors.stores import backoff
from shardwork.inference.backend import Model
from shardwork.inference.devices import gpu_is_broken, is_out_of_memory
from shardwork.inference.tasks import Answer
from shardwork.jobs import sources
from shardwork.jobs.crashes import Guard, hopeless
from shardwork.jobs.lease import LOST
from shardwork.jobs.schema import UNCONVERTIBLE, answer_schema, exact_array
from shardwork.jobs.tally import Tally
from shardwork.jobs.work import Order, Receipt, Shard, Work

_TRIES = 10
_STARVED_ROWS_TO_STOP = 3


def infer(work: Work, model: Model, shard: Shard, guard: Guard) -> Receipt:
    if hopeless(guard.deaths, guard.verdict) and not work.proven:
        example = next(iter(guard.verdict.condemned.values()))
        raise FatalError(f"The model has crashed or hung on every row it was given. {example}")
    answers = _Answers(work, model, shard.table, guard)
    for batch in _batches(shard.table, model.batch_size, guard):
        answers.ask(batch)
    processed = answers.rows()
    part = _merged(work, shard.order, processed)
    stores = work.output.stores
    if not stores.stat(work.claim):
        raise FatalError(LOST)
    staged = f"{work.staging}/{uuid.uuid4().hex}"
    write_part(stores, staged, part)
    order, new = shard.order, Tally.of(processed)
    return Receipt(order.unit, staged, order.closes, Tally.of(part) if order.has_part else new, new)


def _batches(shard: pa.Table, size: int, guard: Guard) -> Iterator[list[int]]:
    """Suspects alone and first; then the rest, with rows of like effort together."""
    verdict, efforts = guard.verdict, shard["effort"].to_pylist()
    size = min(size, verdict.largest_batch)
    good = [row for row, failed in enumerate(shard["error"].is_valid().to_pylist()) if not failed]
    yield from ([row] for row in good if row in verdict.suspects)
    cleared = (row for row in good if row not in verdict.suspects and row not in verdict.condemned)
    rest = sorted(cleared, key=efforts.__getitem__)
    yield from (rest[start : start + size] for start in range(0, len(rest), size))


class _Answers:
    """Collects an answer or an error for each good row of a shard."""

    def __init__(self, work: Work, model: Model, shard: pa.Table, guard: Guard) -> None:
        self._work, self._model, self._shard, self._guard = work, model, shard, guard
        self._task = work.task
        self._schema = answer_schema(work.job, work.schema)
        self._items = shard["item"].to_pylist()
        self._errors: dict[int, RowError] = dict(guard.verdict.condemned)
        self._tables = [self._schema.empty_table()]
        self._answered: list[int] = []
        self._starved = 0

    def ask(self, rows: list[int]) -> None:
        """Split a failing batch until the row at fault stands alone."""
        result = self._call(rows)
        for tries in range(1, _TRIES if len(rows) == 1 else 0):
            if isinstance(result, RowError) and result.cause == "unavailable":
                time.sleep(backoff(tries))
                result = self._call(rows)
        if not isinstance(result, RowError):
            self._keep(rows, result)
        elif len(rows) == 1:
            self._errors[rows[0]] = result
            self._starved += result.cause == "unavailable"
            if self._starved >= _STARVED_ROWS_TO_STOP and not (self._answered or self._work.proven):
                raise FatalError(f"The model has run out of memory on every row. {result}")
        else:
            self.ask(rows[: len(rows) // 2])
            self.ask(rows[len(rows) // 2 :])

    def rows(self) -> pa.Table:
        shard, count = self._shard, len(self._shard)
        causes, messages = shard["error"].to_pylist(), shard["error_message"].to_pylist()
        for row, error in self._errors.items():
            causes[row], messages[row] = error.cause, self._work.message(error)
        places: list[int | None] = [None] * count
        for place, row in enumerate(self._answered):
            places[row] = place
        answers = pa.concat_tables(self._tables).take(pa.array(places, pa.int64()))
        schema = self._work.schema
        now = pa.scalar(datetime.now(UTC), schema.field("processed_at").type)
        columns = {
            **dict(zip(shard.column_names, shard.columns, strict=True)),
            **dict(zip(answers.column_names, answers.columns, strict=True)),
            "error": causes,
            "error_message": messages,
            "processed_at": pa.repeat(now, count),
        }
        return pa.table([columns[name] for name in schema.names], schema=schema)

    def _call(self, rows: list[int]) -> list[Answer] | RowError:
        # Unpacked anew for each call, since a model may have changed its items before it failed.
        items = [pickle.loads(self._items[row]) for row in rows]
        with self._guard.holding(rows):
            try:
                answers = self._model(items)
                if strange := [answer for answer in answers if not isinstance(answer, dict)]:
                    raise TypeError(f"each answer must be a dict, not {type(strange[0]).__name__}")
                return [self._task.complete(*pair) for pair in zip(items, answers, strict=True)]
            except (FatalError, KeyboardInterrupt):
                raise
            except RowError as error:
                return RowError(error.cause, error.message)
            # Not only Exception: a model can exit, be cancelled, or panic in Rust.
            except BaseException as error:
                if gpu_is_broken():
                    self._guard.abandon(self._work.message(describe(error)))
                if len(rows) == 1:
                    self._work.log_traceback()
                cause: Cause = "unavailable" if is_out_of_memory(error) else "model_error"
                return RowError(cause, describe(error))

    def _keep(self, rows: list[int], answers: Sequence[Answer]) -> None:
        try:
            self._tables.append(_as_table(answers, self._schema))
            self._answered += rows
        except RowError as error:
            if len(rows) == 1:
                self._errors[rows[0]] = error
                return
            for row, answer in zip(rows, answers, strict=True):
                self._keep([row], [answer])


def _as_table(answers: Sequence[Answer], schema: pa.Schema) -> pa.Table:
    if undeclared := set().union(*answers).difference(schema.names):
        raise RowError(
            "model_error",
            f"The answer has {sorted(map(str, undeclared))}, but the columns are {schema.names}. "
            "Declare it in the class's `columns`.",
        )
    columns = []
    for column in schema:
        values = [answer.get(column.name) for answer in answers]
        try:
            columns.append(exact_array(values, column.type))
        except UNCONVERTIBLE as error:
            message = f"The answer's {column.name!r} is not {column.type}: {error}"
            raise RowError("model_error", message) from error
    return pa.table(columns, schema=schema)


def _merged(work: Work, order: Order, processed: pa.Table) -> pa.Table:
    """The new rows, and those of the unit's part that they do not replace."""
    if not order.has_part:
        return processed
    old = work.output.read_part(order.unit).cast(work.schema)
    # A row that stood for a whole piece gives way to the piece's records.
    stand_ins = order.redo.intersection(map(sources.of_piece, order.pieces))
    replaced = pa.array([*processed["source"].to_pylist(), *stand_ins], pa.string())
    return pa.concat_tables([old.filter(pc.invert(pc.is_in(old["source"], replaced))), processed])
