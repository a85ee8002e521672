"""The program of a local worker's process: it takes units from the driver, and returns outcomes."""

import gc
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from shardwork.connectors.errors import describe
from shardwork.connectors.ratelimit.coordinator import Grant, WorkerReport
from shardwork.jobs.messages import Abort, RunContext
from shardwork.jobs.monitoring.logs import forward_warnings
from shardwork.jobs.worker.watchdog import CrashHistory
from shardwork.jobs.worker.worker import Worker, preprocess_stage


@dataclass(frozen=True)
class Assignment:
    """What a process is to do."""

    context: RunContext
    threads: int = 1
    concurrency: int = 1
    """How many units it is given at once."""
    only_preprocesses: bool = False


class _Driver:
    """The way to the driver's `LocalCoordinator`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            try:
                self._connection.send((method, arguments))
                return self._connection.recv()
            except (EOFError, OSError):
                os._exit(1)

    async def link(self, report: WorkerReport) -> Grant:
        import asyncio

        grant: Grant = await asyncio.to_thread(self.call, "grant", report)
        return grant


def main(descriptors: Sequence[int]) -> NoReturn:
    """The first connection is for calls to the coordinator. Each other takes a unit at a time."""
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    connections: list[Connection] = [Connection(descriptor) for descriptor in descriptors]
    calls, first, *others = connections
    assignment, name = calls.recv()
    calls.send(True)
    driver = _Driver(calls)
    forward_warnings(partial(driver.call, "warn"))

    context = assignment.context
    history: CrashHistory = partial(driver.call, "history")
    stage: Callable[[Any], object]
    if assignment.only_preprocesses:
        stage = partial(preprocess_stage, context, history)
    else:
        stage = Worker(context, history, driver.link, name=name, threads=assignment.threads)
    # A unit makes many small objects, and each collection would go over the model's too.
    gc.freeze()
    for connection in others:
        threading.Thread(target=_work, args=(connection, stage, context), daemon=True).start()
    _work(first, stage, context)


def _work(connection: Connection, stage: Callable[[Any], object], context: RunContext) -> NoReturn:
    try:
        connection.send_bytes(b"ready")
        while True:
            connection.send_bytes(_answer(stage, connection.recv_bytes(), context))
    finally:
        os._exit(1)


def _answer(stage: Callable[[Any], object], unit: bytes, context: RunContext) -> bytes:
    try:
        return pickle.dumps(stage(pickle.loads(unit)), pickle.HIGHEST_PROTOCOL)
    except BaseException as error:
        context.log_traceback()
        return pickle.dumps(Abort(context.message(f"A worker could not go on: {describe(error)}")))
