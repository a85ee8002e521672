"""A worker's two stages, preprocessing and the backend, each under the watchdog.

They return errors as outcomes. An exception that reached Ray would lose its type, and leave the
actor holding its resources.
"""

import time
from dataclasses import replace
from functools import partial

from shardwork.connectors.errors import FatalError, describe
from shardwork.connectors.ratelimit.limiter import CoordinatorLink
from shardwork.inference.backends.base import Runner, RunStopping, WorkerEnv
from shardwork.jobs.errors import EXPECTED
from shardwork.jobs.messages import (
    Abort,
    InputChanged,
    PartialResult,
    RunContext,
    Shard,
    UnitOutcome,
    UnitResult,
    WorkItem,
)
from shardwork.jobs.monitoring.timing import Stopwatch
from shardwork.jobs.worker.batching import ShardItems
from shardwork.jobs.worker.controls import find_controls
from shardwork.jobs.worker.poison_rows import all_rows_crash
from shardwork.jobs.worker.preprocess import preprocess
from shardwork.jobs.worker.read import FileChanged
from shardwork.jobs.worker.watchdog import CrashHistory, Watchdog, attempt
from shardwork.jobs.worker.write import PartBuilder

_READING = "reading unit "
RUNNING = "running unit "

Preprocessed = Shard | InputChanged | Abort


def attempt_keys(unit: str) -> tuple[str, str]:
    """The keys under which a unit's two stages keep their crash history."""
    return _READING + unit, RUNNING + unit


def preprocess_stage(context: RunContext, history: CrashHistory, work: WorkItem) -> Preprocessed:
    """The first stage: read, validate and preprocess a unit's rows."""
    began = time.monotonic()
    try:
        with attempt(history, _READING + work.unit, context.job.limits.row_timeout) as watchdog:
            shard = preprocess(context, work, watchdog)
    except FileChanged as error:
        return InputChanged(error.args[0])
    except EXPECTED as error:
        return Abort(context.message(error))
    return replace(shard, seconds=time.monotonic() - began)


class Worker:
    """The second stage: holds an open backend, and turns each shard into a staged part."""

    def __init__(
        self,
        context: RunContext,
        history: CrashHistory,
        rate_link: CoordinatorLink,
        *,
        name: str,
        threads: int = 1,
        gpu: bool = False,
    ) -> None:
        """Open the backend. `name` stays the same when this worker is restarted."""
        self._context = context
        self._history = history
        self._stopwatch = Stopwatch()
        limits = context.job.limits
        env = WorkerEnv(
            pin=context.pin,
            threads=threads,
            gpu=gpu,
            row_timeout=limits.row_timeout,
            outage_timeout=limits.outage_timeout,
            has_success=context.has_success,
            fail_fast=limits.fail_fast,
            rate_link=rate_link,
            find_controls=partial(find_controls, context),
            scrub=context.message,
            log_traceback=context.log_traceback,
            staging_folder=context.cloud_folder,
        )
        self._runner = self._open(env, name)

    def __call__(self, unit: WorkItem | Preprocessed) -> UnitOutcome:
        """Run a unit. One that no other process has preprocessed is preprocessed here."""
        if isinstance(self._runner, Abort):
            return self._runner
        with self._stopwatch.working():
            if isinstance(unit, WorkItem):
                shard = preprocess_stage(self._context, self._history, unit)
            else:
                shard = unit
            if not isinstance(shard, Shard):
                return shard
            outcome = self._run_stage(self._runner, shard)
        if not isinstance(outcome, UnitResult):
            return outcome
        seconds_here = shard.seconds if isinstance(unit, WorkItem) else 0
        timing = self._stopwatch.lap(reading=seconds_here, writing=outcome.timing.writing)
        return replace(outcome, timing=timing, preprocessing=shard.seconds - seconds_here)

    def close(self) -> None:
        if isinstance(self._runner, Runner):
            self._runner.close()

    def _open(self, env: WorkerEnv, name: str) -> Runner | Abort:
        context = self._context
        try:
            with attempt(self._history, f"loading the model (worker {name})", env.row_timeout):
                return context.backend.open(env)
        except EXPECTED as error:
            return Abort(context.message(error))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            context.log_traceback()
            return Abort(context.message(f"The model cannot be loaded. {describe(error)}"))

    def _run_stage(self, runner: Runner, shard: Shard) -> UnitOutcome:
        key = RUNNING + shard.work.unit
        try:
            with attempt(self._history, key, self._context.job.limits.row_timeout) as watchdog:
                return self._run(runner, shard, watchdog)
        except EXPECTED as error:
            return Abort(self._context.message(error))

    def _run(self, runner: Runner, shard: Shard, watchdog: Watchdog) -> UnitOutcome:
        context, plan = self._context, watchdog.plan
        if (
            all_rows_crash(watchdog.crashes, plan)
            and context.job.limits.fail_fast
            and not context.has_success
        ):
            example = next(iter(plan.poison_rows.values()))
            raise FatalError(f"The model has crashed or hung on every row it was given. {example}")
        part = PartBuilder(context, shard.work, shard.table)
        for row, error in plan.poison_rows.items():
            part.fail(row, error)
        try:
            for outcome in runner.run(ShardItems(shard, plan, part), watchdog):
                part.add(outcome)
        except RunStopping as stop:
            message = context.message(stop)
            return PartialResult(shard.work.unit, message, part.stage_settled(), runner.usage)
        return replace(part.stage(), usage=runner.usage)
