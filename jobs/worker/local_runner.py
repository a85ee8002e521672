"""The model stage for a local model: answers a shard's rows, and isolates those that fail."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardwork.connectors.errors import Cause, FatalError, RowError, describe
from shardwork.connectors.retry import backoff
from shardwork.inference.backends.base import LocalBackend, Model, answered
from shardwork.inference.models.devices import gpu_is_broken, is_out_of_memory
from shardwork.inference.tasks.base import Answer
from shardwork.jobs.messages import RunContext, Shard, UnitResult, unpacked
from shardwork.jobs.worker.watchdog import Watchdog, all_rows_crash
from shardwork.jobs.worker.write import Results, stage

_TRIES = 10
_STARVED_ROWS_TO_STOP = 3


def infer(context: RunContext, model: Model, shard: Shard, watchdog: Watchdog) -> UnitResult:
    if all_rows_crash(watchdog.deaths, watchdog.verdict) and not context.has_success:
        example = next(iter(watchdog.verdict.poison_rows.values()))
        raise FatalError(f"The model has crashed or hung on every row it was given. {example}")
    answers = _Answers(context, model, shard, watchdog)
    for batch in _batches(shard.table, model.batch_size, watchdog):
        answers.ask(batch)
    return stage(context, shard.work, answers.results.rows())


def _batches(shard: pa.Table, size: int, watchdog: Watchdog) -> Iterator[list[int]]:
    """Suspects alone and first; then the rest, with rows of like effort together."""
    verdict, size = watchdog.verdict, min(size, watchdog.verdict.largest_batch)
    good = shard["error"].is_null().to_numpy().copy()
    yield from ([row] for row in sorted(verdict.suspects) if good[row])
    good[[*verdict.suspects, *verdict.poison_rows]] = False
    by_effort = np.argsort(shard["effort"].to_numpy(), kind="stable")
    rest = by_effort[good[by_effort]].tolist()
    yield from (rest[start : start + size] for start in range(0, len(rest), size))


class _Answers:
    """Collects an answer or an error for each good row of a shard."""

    def __init__(self, context: RunContext, model: Model, shard: Shard, watchdog: Watchdog) -> None:
        self.results = Results(context, shard.table)
        self.results.errors.update(watchdog.verdict.poison_rows)
        self._context, self._model, self._watchdog = context, model, watchdog
        backend = context.backend
        assert isinstance(backend, LocalBackend)
        self._task = backend.task(context.job.limits, context.commit)
        self._items, self._unpacked = shard.table["item"], shard.unpacked
        self._starved = 0

    def ask(self, rows: list[int], again: bool = False) -> None:
        """Split a failing batch until the row at fault stands alone."""
        result = self._call(rows, again)
        for tries in range(1, _TRIES if len(rows) == 1 else 0):
            if isinstance(result, RowError) and result.cause == "unavailable":
                time.sleep(backoff(tries))
                result = self._call(rows)
        if not isinstance(result, RowError):
            self.results.keep(rows, result)
        elif len(rows) == 1:
            self.results.errors[rows[0]] = result
            self._starved += result.cause == "unavailable"
            has_success = self.results.any_answered or self._context.has_success
            if self._starved >= _STARVED_ROWS_TO_STOP and not has_success:
                raise FatalError(f"The model has run out of memory on every row. {result}")
        else:
            self.ask(rows[: len(rows) // 2], again=True)
            self.ask(rows[len(rows) // 2 :], again=True)

    def _call(self, rows: list[int], again: bool = True) -> list[Answer] | RowError:
        items = self._fresh(rows, again)
        with self._watchdog.watch(rows):
            try:
                return answered(self._model, self._task, items)
            except (FatalError, KeyboardInterrupt):
                raise
            except RowError as error:
                return RowError(error.cause, error.message)
            # Not only Exception: a model can exit, be cancelled, or panic in Rust.
            except BaseException as error:
                if gpu_is_broken():
                    self._watchdog.abandon(self._context.message(describe(error)))
                if len(rows) == 1:
                    self._context.log_traceback()
                cause: Cause = "unavailable" if is_out_of_memory(error) else "model_error"
                return RowError(cause, describe(error))

    def _fresh(self, rows: list[int], again: bool) -> list[Any]:
        """Unpacked anew for another try, since a model may change its items before it fails."""
        if self._unpacked and not again:
            return list(map(self._unpacked.__getitem__, rows))
        return list(map(unpacked, self._items.take(rows).to_pylist()))
