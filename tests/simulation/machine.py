"""A virtual clock, and threads, timers and event loops that run on it in the calling thread."""

import asyncio
import os
import random
import selectors
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from types import SimpleNamespace
from unittest import mock

from shardwork.connectors import threads
from shardwork.connectors.formats import cursors, parquet
from shardwork.inference.backends import endpoint_runner
from shardwork.inference.backends.endpoint_runner import EndpointRunner
from shardwork.jobs.driver import commit_pool
from shardwork.jobs.errors import EXPECTED
from shardwork.jobs.output import resume, writer
from shardwork.jobs.worker import read, watchdog, write

_MAX_SECONDS = 50_000


class Violation(KeyboardInterrupt):
    """A broken promise. Like an interrupt, it passes through whatever catches a model's errors."""


class Machine:
    """The clock, the heartbeats of the leases that it drives, and the watchdog's timer."""

    def __init__(self):
        self.now = 0.0
        self.leases = []
        """Those that are being renewed."""
        self.saved_rows = None
        """The current run's, if its endpoint is priced."""
        self.billed = 0
        """The calls that the endpoint has answered."""
        self.is_in_loop = False
        self._is_beating = False
        self._trace = self._deadline = None

    def sleep(self, seconds):
        self.now += seconds
        if self.now > _MAX_SECONDS:
            raise Violation("The run never ends.")
        if not self._is_beating:
            self._is_beating = True
            try:
                for lease in self.leases:
                    lease.renew_if_due()
            finally:
                self._is_beating = False

    @property
    def can_pause(self):
        """Whether another driver can run here and now, inside the current call."""
        return not (self.is_in_loop or self._is_beating or watchdog.heartbeat.listener.get())

    # The part of `faulthandler` that the watchdog uses.

    def enable(self, file, all_threads=True):
        self._trace = file if isinstance(file, int) else file.fileno()

    def dump_traceback_later(self, timeout, file, exit):
        self._deadline = (self.now + timeout, file)

    def cancel_dump_traceback_later(self):
        self._deadline = None

    def segfault(self):
        os.write(self._trace, b"Fatal Python error: Segmentation fault\n")
        watchdog._exit(1)

    def hang(self):
        if not self._deadline:
            raise Violation("User code hangs with no time limit.")
        deadline, file = self._deadline
        self.sleep(max(deadline - self.now, 0))
        os.write(file, b"Timeout (0:00:10)!\n")
        watchdog._exit(1)

    @contextmanager
    def installed(self, seed):
        machine, names = self, random.Random(seed)

        class Thread:
            """A lease's is driven by the clock, and the planner's runs at once.

            The one that commits paid rows runs while a worker waits. Others never run.
            """

            def __init__(self, target, args=(), **options):
                self.target, self.args = target, args

            def start(self):
                if self.target.__name__ == "_keep_renewing":
                    machine.leases.append(self.target.__self__)
                elif self.target.__name__ == "_store_the_rest":
                    self.target(*self.args)
                elif self.target.__name__ == "_poll":
                    self.earlier, machine.saved_rows = machine.saved_rows, self.target.__self__

            def is_alive(self):
                return getattr(self.target, "__self__", self) in (
                    *machine.leases,
                    machine.saved_rows,
                )

            def join(self, timeout=None):
                if self.target.__name__ == "_poll":
                    machine.saved_rows = self.earlier
                    self.target()
                elif self.is_alive():
                    machine.leases.remove(self.target.__self__)

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                if timeout is None:
                    raise Violation("The endpoint's worker waits for nothing.")
                machine.sleep(max(timeout, 1e-7))
                return []

        def run_in_loop(loop, coroutine):
            machine.is_in_loop = True
            try:
                return loop.run_until_complete(coroutine)
            finally:
                machine.is_in_loop = False

        def wait(tasks, timeout):
            if machine.saved_rows and names.random() < 0.7:
                with mock.patch.object(watchdog, "_open", set()), suppress(*EXPECTED):
                    machine.saved_rows._commit_newest()
            _, pending = run_in_loop(tasks[0].get_loop(), asyncio.wait(tasks, timeout=timeout))
            return SimpleNamespace(not_done=pending)

        def close_loop(runner):
            run_in_loop(runner._loop, runner._cancel_all())
            runner._loop.close()

        async def to_thread(function, *arguments):
            return function(*arguments)

        class Datetime(datetime):
            @classmethod
            def now(cls, zone):
                return datetime.fromtimestamp(time.time(), zone)

        # A history starts in fresh processes, whichever came before it.
        for cached in (parquet._metadata, parquet._group_sizes, read._known_good):
            cached.cache_clear()
        patches = [
            (cursors, "_cache", {}),
            *((module, "datetime", Datetime) for module in (resume, write, writer)),
            (time, "sleep", self.sleep),
            (time, "monotonic", lambda: self.now),
            (time, "time", lambda: self.now + 1e9),
            (uuid, "uuid4", lambda: uuid.UUID(int=names.getrandbits(128))),
            (threading, "Thread", Thread),
            (threading, "Timer", _IdleTimer),
            (threads, "ThreadPoolExecutor", _InlinePool),
            (commit_pool, "ThreadPoolExecutor", _InlinePool),
            (watchdog, "faulthandler", self),
            (asyncio, "new_event_loop", lambda: asyncio.SelectorEventLoop(Selector())),
            (asyncio, "to_thread", to_thread),
            (asyncio, "run_coroutine_threadsafe", lambda work, loop: loop.create_task(work)),
            (endpoint_runner, "wait", wait),
            (endpoint_runner, "_SAVE_SECONDS", 0.1),
            (EndpointRunner, "_wait", lambda runner, work: run_in_loop(runner._loop, work)),
            (EndpointRunner, "close", close_loop),
        ]
        random.seed(seed)
        with ExitStack() as stack:
            for owner, name, fake in patches:
                stack.enter_context(mock.patch.object(owner, name, fake))
            yield


class _IdleTimer:
    def __init__(self, *arguments):
        self.start = self.cancel = lambda: None


class _InlinePool:
    def __init__(self, workers):
        self.shutdown = lambda **options: None

    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future
