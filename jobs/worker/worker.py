"""The two stages as a worker runs them: guarded against crashes, with errors as results.

An exception that reached Ray would lose its type, and leave the actor holding its resources.
"""

import math
import time
from dataclasses import replace

from shardwork.connectors.errors import describe
from shardwork.connectors.ratelimit.limiter import Link
from shardwork.inference.backends.base import LocalBackend, Model
from shardwork.inference.backends.cloud_batch import ManagedBackend
from shardwork.inference.endpoints.requests import Uploading
from shardwork.inference.endpoints.session import Session
from shardwork.jobs.cloud_batch.pending_rows import stage_requests
from shardwork.jobs.errors import EXPECTED
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import Halt, Order, Receipt, Shard, Work
from shardwork.jobs.monitoring.timing import Stopwatch
from shardwork.jobs.worker.endpoint_runner import call, open_session
from shardwork.jobs.worker.local_runner import infer
from shardwork.jobs.worker.preprocess import encode
from shardwork.jobs.worker.read import FileChanged
from shardwork.jobs.worker.watchdog import History, attempt

_READING, RUNNING = "reading unit ", "running unit "


def attempt_keys(unit: str) -> tuple[str, str]:
    return _READING + unit, RUNNING + unit


def encode_stage(work: Work, history: History, order: Order) -> Shard | Halt:
    began = time.monotonic()
    try:
        with attempt(history, _READING + order.unit, work.job.limits.row_timeout) as guard:
            return replace(encode(work, order, guard), seconds=time.monotonic() - began)
    except FileChanged as error:
        return Halt("The file changed while it was read.", error.args[0])
    except EXPECTED as error:
        return Halt(work.message(error))


class ModelStage:
    def __init__(self, work: Work, history: History, pool: Pool, worker: str, link: Link) -> None:
        """`worker` stays the same when this worker is restarted."""
        self._work, self._history = work, history
        self._stopwatch = Stopwatch()
        self._timeout = work.job.limits.row_timeout
        self._model: Model | Session | Uploading | Halt
        try:
            with attempt(history, f"loading the model (worker {worker})", self._timeout):
                backend, threads = work.backend, max(math.floor(pool.cpus), 1)
                if isinstance(backend, LocalBackend):
                    self._model = backend.load(work.commit, threads, bool(pool.gpus))
                elif isinstance(backend, ManagedBackend):
                    self._model = backend.task(work.job.limits, None)
                else:
                    self._model = open_session(work, link)
        except EXPECTED as error:
            self._model = Halt(work.message(error))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            work.log_traceback()
            self._model = Halt(work.message(f"The model cannot be loaded. {describe(error)}"))

    def __call__(self, unit: Order | Shard | Halt) -> Receipt | Halt:
        """An order is encoded here."""
        if isinstance(self._model, Halt):
            return self._model
        with self._stopwatch.working():
            shard = (
                encode_stage(self._work, self._history, unit) if isinstance(unit, Order) else unit
            )
            if isinstance(shard, Halt):
                return shard
            result = self._answer(shard)
        if isinstance(result, Halt):
            return result
        here = shard.seconds * isinstance(unit, Order)
        timing = self._stopwatch.lap(reading=here, writing=result.timing.writing)
        return replace(result, timing=timing, encoding=shard.seconds - here)

    def _answer(self, shard: Shard) -> Receipt | Halt:
        assert not isinstance(self._model, Halt)
        try:
            with attempt(self._history, RUNNING + shard.order.unit, self._timeout) as guard:
                if isinstance(self._model, Session):
                    return call(self._work, self._model, shard)
                if isinstance(self._model, Uploading):
                    return stage_requests(self._work, self._model, shard)
                return infer(self._work, self._model, shard, guard)
        except EXPECTED as error:
            return Halt(self._work.message(error))

    def close(self) -> None:
        if isinstance(self._model, Session):
            self._model.close()
