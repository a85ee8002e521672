"""The two stages as a worker runs them: guarded against crashes, with errors as results.

An exception that reached Ray would lose its type, and leave the actor holding its resources.
"""

import math
import time
from dataclasses import replace

from shardwork.connectors.errors import describe
from shardwork.connectors.ratelimit.limiter import Link
from shardwork.inference.backends.base import LocalBackend, Model
from shardwork.inference.backends.cloud_batch import CloudBatchBackend
from shardwork.inference.endpoints.requests import RequestEncoder
from shardwork.inference.endpoints.session import Session
from shardwork.jobs.cloud_batch.pending_rows import stage_requests
from shardwork.jobs.errors import EXPECTED
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import Abort, RunContext, Shard, UnitResult, WorkItem
from shardwork.jobs.monitoring.timing import Stopwatch
from shardwork.jobs.worker.endpoint_runner import call, open_session
from shardwork.jobs.worker.local_runner import infer
from shardwork.jobs.worker.preprocess import encode
from shardwork.jobs.worker.read import FileChanged
from shardwork.jobs.worker.watchdog import History, attempt

_READING, RUNNING = "reading unit ", "running unit "


def attempt_keys(unit: str) -> tuple[str, str]:
    return _READING + unit, RUNNING + unit


def encode_stage(context: RunContext, history: History, work: WorkItem) -> Shard | Abort:
    began = time.monotonic()
    try:
        with attempt(history, _READING + work.unit, context.job.limits.row_timeout) as watchdog:
            return replace(encode(context, work, watchdog), seconds=time.monotonic() - began)
    except FileChanged as error:
        return Abort("The file changed while it was read.", error.args[0])
    except EXPECTED as error:
        return Abort(context.message(error))


class ModelStage:
    def __init__(
        self, context: RunContext, history: History, pool: Pool, worker: str, link: Link
    ) -> None:
        """`worker` stays the same when this worker is restarted."""
        self._context, self._history = context, history
        self._stopwatch = Stopwatch()
        self._timeout = context.job.limits.row_timeout
        self._model: Model | Session | RequestEncoder | Abort
        try:
            with attempt(history, f"loading the model (worker {worker})", self._timeout):
                backend, threads = context.backend, max(math.floor(pool.cpus), 1)
                if isinstance(backend, LocalBackend):
                    self._model = backend.load(context.commit, threads, bool(pool.gpus))
                elif isinstance(backend, CloudBatchBackend):
                    self._model = backend.task(context.job.limits, None)
                else:
                    self._model = open_session(context, link)
        except EXPECTED as error:
            self._model = Abort(context.message(error))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            context.log_traceback()
            self._model = Abort(context.message(f"The model cannot be loaded. {describe(error)}"))

    def __call__(self, unit: WorkItem | Shard | Abort) -> UnitResult | Abort:
        """An order is encoded here."""
        if isinstance(self._model, Abort):
            return self._model
        with self._stopwatch.working():
            shard = (
                encode_stage(self._context, self._history, unit)
                if isinstance(unit, WorkItem)
                else unit
            )
            if isinstance(shard, Abort):
                return shard
            result = self._answer(shard)
        if isinstance(result, Abort):
            return result
        here = shard.seconds * isinstance(unit, WorkItem)
        timing = self._stopwatch.lap(reading=here, writing=result.timing.writing)
        return replace(result, timing=timing, encoding=shard.seconds - here)

    def _answer(self, shard: Shard) -> UnitResult | Abort:
        assert not isinstance(self._model, Abort)
        try:
            with attempt(self._history, RUNNING + shard.work.unit, self._timeout) as watchdog:
                if isinstance(self._model, Session):
                    return call(self._context, self._model, shard)
                if isinstance(self._model, RequestEncoder):
                    return stage_requests(self._context, self._model, shard)
                return infer(self._context, self._model, shard, watchdog)
        except EXPECTED as error:
            return Abort(self._context.message(error))

    def close(self) -> None:
        if isinstance(self._model, Session):
            self._model.close()
