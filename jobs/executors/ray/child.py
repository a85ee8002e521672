"""The program of the process that is connected to Ray. It answers the calls of `proxy.py`."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from subprocess import Popen
from typing import Any, Literal, NoReturn

from shardwork.connectors.errors import FatalError, SetupError, describe
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import RunContext, WorkItem
from shardwork.jobs.monitoring.logs import forward_warnings
from shardwork.jobs.monitoring.streams import make_output_lossy

Reply = Literal["value", "error", "warning"]

_WATCH_SECONDS = 0.2
_LEAVING_SECONDS = 5


def ray_stopped(process: str, status: int) -> FatalError:
    """The error for a process that has ended with this status, and Ray with it."""
    if status == -signal.SIGKILL:
        how = "was killed, as when memory runs out"
    elif status < 0:
        how = f"ended on signal {-status} ({signal.strsignal(-status)})"
    else:
        how = f"ended with status {status}"
    return FatalError(f"Ray has stopped: {process} {how}. Run the job again to resume.")


def main(driver: int, calls: int, work_items: int) -> NoReturn:
    """Serve until SIGINT. The arguments are the driver's process id and two descriptors."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    make_output_lossy()
    for descriptor in (calls, work_items):
        os.set_inheritable(descriptor, False)
    try:
        with suppress(KeyboardInterrupt, EOFError, ConnectionError):
            _Session(driver, Connection(calls), Connection(work_items)).serve()
    except BaseException:
        traceback.print_exc()
    finally:
        if os.getppid() != driver:
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


class _Session:
    """One run's connection to Ray, and its way to the driver."""

    def __init__(self, driver: int, calls: Connection, work_items: Connection) -> None:
        self._driver = driver
        self._calls = calls
        self._work_items = work_items
        self._sending = threading.Lock()
        self._vital: dict[str, Popen[bytes]] = {}
        self._methods: dict[str, Callable[..., Any]] = {"connect": self._connect}
        self._undo = ExitStack()
        self._is_leaving = False

    def serve(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()
        forward_warnings(lambda warning: self._send("warning", warning))
        with self._undo:
            try:
                while True:
                    method, arguments = self._calls.recv()
                    self._send(*self._answer(method, arguments))
            finally:
                self._is_leaving = True

    def _answer(self, method: str, arguments: tuple[Any, ...]) -> tuple[Reply, object]:
        try:
            return "value", self._methods[method](*arguments)
        except (SetupError, FatalError) as error:
            return "error", error
        except Exception as error:
            traceback.print_exc()
            return "error", FatalError(f"Ray could not go on: {describe(error)}")

    def _connect(self) -> bool:
        from shardwork.jobs.executors.ray.connect import connect

        executor, self._vital = connect(self._undo)

        def run(context: RunContext, pool: Pool) -> None:
            outcomes = executor.run(context, self._take_work_items(), pool)
            self._undo.enter_context(closing(outcomes))
            self._methods["next"] = lambda: next(outcomes, None)

        self._methods.update(
            nodes=executor.nodes, probe=executor.probe, request=executor.request, run=run
        )
        return executor.can_grow

    def _take_work_items(self) -> Iterator[WorkItem]:
        while True:
            self._work_items.send_bytes(b"next")
            if (work := self._work_items.recv()) is None:
                return
            yield work

    def _send(self, kind: Reply, content: object) -> None:
        with self._sending:
            self._calls.send((kind, content))

    def _watch(self) -> None:
        """End this process and Ray's once the driver, or one of Ray's vital processes, has died."""
        try:
            while os.getppid() == self._driver:
                for name, process in self._vital.items():
                    if (status := process.poll()) is not None:
                        self._send("error", ray_stopped(f"its {name}", status))
                        return
                time.sleep(_WATCH_SECONDS)
            # Ray Data keeps a dead execution's share of a cluster from the next for three minutes.
            if not self._is_leaving:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(_LEAVING_SECONDS)
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)
