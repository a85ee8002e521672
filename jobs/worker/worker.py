"""A worker's stages, preprocessing, the backend and the steps, each under the watchdog.

They return errors as outcomes. An exception that reached Ray would lose its type, and leave the
actor holding its resources.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from shardwork.connectors.errors import StoreError, describe
from shardwork.connectors.ratelimit.limiter import CoordinatorLink
from shardwork.inference.backends.base import Runner, RunStopping, SavePoint, WorkerEnv
from shardwork.inference.models.devices import has_left_gpu_closed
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
    staged_result,
)
from shardwork.jobs.monitoring.timing import Stopwatch
from shardwork.jobs.worker.batching import ShardItems
from shardwork.jobs.worker.checkpoint import Checkpoint, SaveSchedule
from shardwork.jobs.worker.controls import find_controls
from shardwork.jobs.worker.isolation import Isolator, NeedsRestart, StageHealth
from shardwork.jobs.worker.preprocess import preprocess
from shardwork.jobs.worker.read import UnreadFile
from shardwork.jobs.worker.steps import IN_STEPS, StepStage
from shardwork.jobs.worker.watchdog import CrashHistory, Watchdog, attempt
from shardwork.jobs.worker.write import PartBuilder

_READING = "reading unit "
RUNNING = "running unit "
# Loading may take this many times `limits.row_timeout`, and twice that at the second try.
_ROW_TIMEOUTS_TO_LOAD = 10
_SLOW_LOAD_SECONDS = 15

Preprocessed = Shard | InputChanged | Abort

_log = logging.getLogger(__name__)


def attempt_keys(unit: str) -> tuple[str, ...]:
    """The keys under which a unit's stages keep their crash history."""
    return _READING + unit, RUNNING + unit, IN_STEPS + unit


def preprocess_stage(
    context: RunContext, history: CrashHistory, work: WorkItem, *, spills: bool = False
) -> Preprocessed:
    """The first stage: read, validate and preprocess a unit's rows."""
    began = time.monotonic()
    controls = partial(find_controls, context)
    try:
        with attempt(history, _READING + work.unit, context.job.limits.row_timeout) as watchdog:
            try:
                shard = preprocess(context, work, watchdog, controls, spills=spills)
            except NeedsRestart as restart:
                watchdog.abandon(restart.rows, restart.error)
    except UnreadFile as unread:
        return InputChanged(work.unit, unread.uri, unread.reason)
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
        self._model_health = StageHealth()
        self._saves = SaveSchedule()
        self._steps: StepStage | None = None
        is_unasked = gpu and context.job.resources.gpus_per_worker is None
        self._doubts_gpu = is_unasked and not context.backend.profile.expects_gpu
        limits = context.job.limits
        env = WorkerEnv(
            pin=context.pin,
            threads=threads,
            gpu=gpu,
            row_timeout=limits.row_timeout,
            outage_timeout=limits.outage_timeout,
            has_success=context.has_success,
            fail_fast=limits.fail_fast,
            quota=context.quota,
            rate_link=rate_link,
            find_controls=partial(find_controls, context),
            staging_folder=context.cloud_folder,
        )
        self._is_metered = env.quota.is_metered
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
        if not (result := staged_result(outcome)):
            return outcome
        seconds_here = shard.seconds if isinstance(unit, WorkItem) else 0
        timing = self._stopwatch.lap(reading=seconds_here, writing=result.timing.writing)
        files = () if self._context.job.reads_records else shard.work.splits
        self._warn_of_an_unused_gpu(result)
        result = replace(
            result,
            timing=timing,
            preprocessing=shard.seconds - seconds_here,
            decoded_bytes=shard.decoded_bytes,
            file_bytes=sum(file.size for file in files),
        )
        return replace(outcome, result=result) if isinstance(outcome, PartialResult) else result

    def close(self) -> None:
        if isinstance(self._runner, Runner):
            self._runner.close()

    def _warn_of_an_unused_gpu(self, result: UnitResult) -> None:
        if self._doubts_gpu and result.processed.rows > result.processed.failed:
            self._doubts_gpu = False
            if has_left_gpu_closed():
                _log.warning(
                    "Warning: the model has not used its worker's GPU, and there is only one "
                    "worker for each GPU. To have one on each core, set resources.gpus_per_worker "
                    "to 0."
                )

    def _open(self, env: WorkerEnv, name: str) -> Runner | Abort:
        context = self._context
        tuning = context.output.stores.tuning
        timeout = max(_ROW_TIMEOUTS_TO_LOAD * env.row_timeout, tuning.min_load_seconds)
        try:
            with attempt(self._history, f"loading the model (worker {name})", timeout) as watchdog:
                watchdog.timeout *= 1 + any(crash.is_timeout for crash in watchdog.crashes)
                delay = min(_SLOW_LOAD_SECONDS, timeout / 2)
                message = f"Waiting up to {watchdog.timeout:g} s for the model to load."
                with _warning_after(delay, message), watchdog.watch([]):
                    if context.steps and not context.cloud_folder:
                        self._steps = StepStage(context, self._history, env.threads, env.gpu)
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
        context, unit = self._context, shard.work.unit
        part = PartBuilder(context, shard.work, shard.table)
        checkpoint = Checkpoint(context, unit, part)
        watchdog.fit_plan(len(shard.table))
        if watchdog.crashes:
            self._saves.begin()
        # A node that is lost leaves no record of a crash.
        if self._is_metered:
            part.restore_committed()
        if watchdog.crashes or self._is_metered:
            checkpoint.restore()
        for row, error in watchdog.plan.poison_rows.items():
            part.fail(row, error)
        items = ShardItems(unit, shard.items, part.open_rows(), watchdog.plan, shard.sort_keys)
        guard = Isolator(context, watchdog, self._model_health, partial(find_controls, context))
        stop = None
        try:
            for outcome in runner.run(items, guard):
                part.add(outcome)
                if isinstance(outcome, SavePoint):
                    self._save_paid_rows(runner, shard, part, checkpoint)
                elif self._saves.is_due():
                    checkpoint.save()
        except NeedsRestart as restart:
            checkpoint.save()
            watchdog.abandon(restart.rows, restart.error)
        except RunStopping as error:
            stop = error
        if self._steps:
            # A crash in a step must not have answers paid for again.
            if watchdog.crashes or context.backend.profile.quota:
                checkpoint.save()
            stop = self._steps.run(shard, part, checkpoint, runner) or stop
        result = part.stage_settled() if stop else part.stage()
        if result and shard.truncated:
            result = replace(result, truncated=int(part.succeeded_rows()[shard.truncated].sum()))
        if stop:
            return PartialResult(unit, context.message(stop), result, runner.usage)
        assert result
        return replace(result, usage=runner.usage, spilled=[*shard.spilled, *checkpoint.saved])

    def _save_paid_rows(
        self, runner: Runner, shard: Shard, part: PartBuilder, checkpoint: Checkpoint
    ) -> None:
        """Keep them for this worker's successor and, once through the steps, for the next run."""
        checkpoint.save()
        if self._steps and (stop := self._steps.run(shard, part, checkpoint, runner)):
            raise stop
        with suppress(StoreError):
            part.stage_settled(is_early=True)


@contextmanager
def _warning_after(seconds: float, message: str) -> Iterator[None]:
    timer = threading.Timer(seconds, _log.warning, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
