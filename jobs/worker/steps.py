"""Applies the steps to a unit's answers, as a stage of its own with its own crash history."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardwork.connectors.errors import RowError, UserCodeError
from shardwork.inference.backends.base import ControlRow, Items, Runner, RunStopping
from shardwork.inference.rows import Answer
from shardwork.inference.steps.chain import StepRow
from shardwork.jobs.config.job import task_of
from shardwork.jobs.messages import RunContext, Shard
from shardwork.jobs.output.schema import step_columns
from shardwork.jobs.worker.batching import ShardItems
from shardwork.jobs.worker.checkpoint import Checkpoint, SaveSchedule
from shardwork.jobs.worker.controls import control_shards
from shardwork.jobs.worker.isolation import Isolator, NeedsRestart, StageHealth
from shardwork.jobs.worker.poison_rows import RetryPlan
from shardwork.jobs.worker.step_items import step_items
from shardwork.jobs.worker.watchdog import CrashHistory, attempt
from shardwork.jobs.worker.write import PartBuilder

IN_STEPS = "running the steps of unit "

_KEPT_CONTROLS = 64

_Batch = Sequence[StepRow] | Callable[[], Sequence[StepRow]]


class StepStage:
    """One worker's steps. A row that makes one raise is not sent to the backend again."""

    def __init__(self, context: RunContext, history: CrashHistory, threads: int, gpu: bool) -> None:
        self._context = context
        self._history = history
        steps = context.steps
        self._chain = steps.load(threads, gpu)
        self._take_items = steps.take_items
        self._batch_size = task_of(context.job).batch_size if steps.take_batches else 1
        self._health = StageHealth()
        self._saves = SaveSchedule()
        self._control_answers: dict[str, Callable[[], list[StepRow]]] = {}

    def run(
        self, shard: Shard, part: PartBuilder, checkpoint: Checkpoint, runner: Runner
    ) -> RunStopping | None:
        """Finish the part's answers. If the run must stop, those that are left are pending."""
        context, unit = self._context, shard.work.unit
        results: dict[int, Answer | RowError] = {}

        def settle() -> None:
            part.finish(results)
            results.clear()

        try:
            rows = self._rows(shard, part)
            timeout = context.job.limits.row_timeout
            with attempt(self._history, IN_STEPS + unit, timeout) as watchdog, watchdog.alone():
                watchdog.fit_plan(len(shard.table))
                if watchdog.crashes:
                    self._saves.begin()
                part.finish(watchdog.plan.poison_rows)
                guard = Isolator(context, watchdog, self._health, partial(self._controls, runner))
                items = ShardItems(unit, rows, part.unfinished_rows(), watchdog.plan)
                try:
                    for some, result in guard.run(self._call, items, self._batch_size):
                        outcomes = [result] if isinstance(result, RowError) else result
                        results.update(zip(some, outcomes, strict=True))
                        if self._saves.is_due():
                            settle()
                            checkpoint.save()
                except NeedsRestart as restart:
                    settle()
                    checkpoint.save()
                    watchdog.abandon(restart.rows, restart.error)
        except RunStopping as stop:
            return stop
        finally:
            settle()
            part.reopen(part.unfinished_rows())
        return None

    def _rows(self, shard: Shard, part: PartBuilder) -> "_StepRows":
        items: dict[int, Any] = {}
        if self._take_items:
            items = step_items(
                self._context, shard, np.flatnonzero(part.unfinished_rows()).tolist()
            )
            part.finish({row: one for row, one in items.items() if isinstance(one, RowError)})
        return _StepRows(part.step_columns(), items)

    def _call(self, batch: _Batch) -> list[Answer]:
        return self._chain(batch() if callable(batch) else batch)

    def _controls(self, runner: Runner, skip: int) -> Iterator[ControlRow]:
        """Rows from outside the unit. The backend answers one only when it is tried."""
        context = self._context
        if not context.job.steps:
            schema = step_columns(context.full_schema)
            plain_text = pa.Table.from_pylist([{"text": "Hello, world."}], schema)
            yield ControlRow([StepRow(None, plain_text)], is_known_good=False)
            return
        for shard, is_known_good in control_shards(context, skip):
            if is_known_good or runner.answers_any_row:
                answer: Callable[[], list[StepRow]] = cache(partial(self._answered, runner, shard))
                # Each answer may be paid for, and a failing step asks for the same ones again.
                if context.backend.profile.quota and len(self._control_answers) < _KEPT_CONTROLS:
                    source = shard.table["source"][0].as_py()
                    answer = self._control_answers.setdefault(source, answer)
                yield ControlRow(answer, is_known_good)

    def _answered(self, runner: Runner, shard: Shard) -> list[StepRow]:
        context = self._context
        part = PartBuilder(context, shard.work, shard.table)
        if not runner.answers_any_row:
            # A cloud job is too slow to ask, so the row is tried as it was written.
            part.restore(context.output.read_part(shard.work.unit))
        else:
            items = ShardItems("control", shard.items, part.open_rows(), RetryPlan())
            for outcome in runner.run(items, _Unguarded()):
                part.add(outcome)
        rows = self._rows(shard, part)
        if not part.unfinished_rows()[0]:
            raise UserCodeError("model_error", "The backend has not answered the control row.")
        return rows.take([0])


@dataclass(frozen=True)
class _StepRows:
    """The `ItemStore` of the steps."""

    columns: pa.Table
    items: dict[int, Any]

    def take(self, rows: Sequence[int], fresh: bool = False) -> list[StepRow]:
        return [StepRow(self.items.get(row), self.columns.slice(row, 1)) for row in rows]


class _Unguarded:
    """The `CrashGuard` of a call that is watched already."""

    def run(
        self, call: Callable[[Any], Any], items: Items, batch_size: int
    ) -> Iterator[tuple[Sequence[int], Any]]:
        for rows in items.batches(batch_size):
            yield rows, call(items.take(rows, fresh=True))
