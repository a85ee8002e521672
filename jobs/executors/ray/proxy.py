"""The Ray executor in a child process, for a program that has no connection to Ray of its own.

Ray takes over the process that connects to it: its signal handlers, logging and environment. And
when the raylet or the GCS dies, Ray ends that process from C++, with no message. So the driver,
which may be a user's program, stays out of it and does not even import Ray.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any

from shardwork.jobs.executors.base import Executor
from shardwork.jobs.executors.ray.capacity import Bundles, wait_for_capacity
from shardwork.jobs.executors.ray.child import Reply, ray_stopped
from shardwork.jobs.executors.requirements import NodeRequirements
from shardwork.jobs.executors.sizing import InsufficientResources, Node, Pool
from shardwork.jobs.messages import Outcomes, RunContext, WorkItem
from shardwork.jobs.monitoring.logs import Terminal

# It takes the name of the user's script, since Ray lets workers import from that script's folder.
_PROGRAM = """
import sys
numbers, __file__, *sys.path[:] = sys.argv[1:]
sys.argv[:] = [__file__]
from shardwork.jobs.executors.ray.child import main
main(*map(int, numbers.split()))
"""
_SHUTDOWN_SECONDS = 10

_log = logging.getLogger(__name__)


@contextmanager
def ray_in_a_child(terminal: Terminal) -> Iterator[Executor]:
    with terminal.appending() as log, closing(RayProxy(log)) as executor:
        executor.connect()
        yield executor


class RayProxy(Executor):
    """Passes each call on to a `RayExecutor` in a child process, whose output goes to `log`."""

    def __init__(self, log: IO[Any]) -> None:
        self._calls, their_calls = Pipe()
        self._work_items, their_work_items = Pipe()
        self._feeder: threading.Thread | None = None
        with their_calls, their_work_items:
            descriptors = [their_calls.fileno(), their_work_items.fileno()]
            numbers = " ".join(map(str, [os.getpid(), *descriptors]))
            arguments = [numbers, "".join(sys.argv[:1]), *map(os.path.abspath, sys.path)]
            # In a session of its own, it leaves Ctrl-C to the driver.
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,
            )

    def connect(self) -> None:
        self.can_grow = self._call("connect")

    def nodes(self) -> list[Node]:
        nodes: list[Node] = self._call("nodes")
        return nodes

    def wait_for_capacity(
        self, lacking: Callable[[], InsufficientResources | None], timeout: float
    ) -> None:
        wait_for_capacity(lacking, timeout, self._request)

    def probe(self, requirements: NodeRequirements) -> None:
        self._call("probe", requirements)

    def run(self, context: RunContext, work_items: Iterable[WorkItem], pool: Pool) -> Outcomes:
        began = time.monotonic()
        self._call("run", context, pool)
        source = _WorkItemSource(iter(work_items), self._work_items)
        self._feeder = threading.Thread(target=source.serve, daemon=True)
        self._feeder.start()
        try:
            while outcome := self._call("next"):
                self.starved = source.starved_seconds / (time.monotonic() - began)
                yield outcome
        except GeneratorExit:
            self.close()
            raise
        if source.error:
            raise source.error

    def close(self) -> None:
        """Let the child stop its workers and leave Ray, and then kill whatever is left."""
        if self._calls.closed:
            return
        try:
            self._process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SHUTDOWN_SECONDS)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._calls.close()
            # A feeder that waits for the listing keeps its connection until it is collected.
            if not (self._feeder and self._feeder.is_alive()):
                self._work_items.close()

    def _request(self, bundles: Bundles) -> None:
        # The request of a child that has ended has ended with it.
        if not self._calls.closed:
            self._call("request", bundles)

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            kind, content = self._exchange(method, arguments)
        except (EOFError, OSError):
            self.close()
            raise ray_stopped("the process connected to it", self._process.returncode) from None
        except BaseException:
            # The reply that is still to come would be taken for that of the next call.
            self.close()
            raise
        if kind == "error":
            self.close()
            raise content
        return content

    def _exchange(self, method: str, arguments: tuple[object, ...]) -> tuple[Reply, Any]:
        # A child that has ended may have said why.
        if self._process.poll() is None:
            with suppress(ConnectionError):
                self._calls.send((method, arguments))
        while True:
            kind, content = self._calls.recv()
            if kind != "warning":
                return kind, content
            _log.warning("%s", content)


class _WorkItemSource:
    """Gives the child a work item whenever it asks, and None after the last."""

    def __init__(self, work_items: Iterator[WorkItem], connection: Connection) -> None:
        self.error: BaseException | None = None
        """What ended `work_items` early."""
        self.starved_seconds = 0.0
        self._work_items = work_items
        self._connection = connection

    def serve(self) -> None:
        with suppress(EOFError, OSError):
            while self._connection.recv_bytes():
                self._connection.send(work := self._take())
                if work is None:
                    return

    def _take(self) -> WorkItem | None:
        began = time.monotonic()
        try:
            return next(self._work_items, None)
        except BaseException as error:
            self.error = error
            return None
        finally:
            self.starved_seconds += time.monotonic() - began
