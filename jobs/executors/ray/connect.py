"""Finds the Ray that is already there, or starts a private one."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray
import ray.data

from shardwork.connectors.errors import FatalError, SetupError, describe
from shardwork.jobs.executors.ray import nodes
from shardwork.jobs.executors.ray.executor import RayExecutor
from shardwork.jobs.executors.ray.private_ray import start_private_ray
from shardwork.jobs.monitoring.logs import Terminal


class _RayConnection:
    """The process's one connection to Ray. Concurrent runs share it, and the last closes it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()
        self._private = False

    @contextmanager
    def use(self, terminal: Terminal) -> Iterator[bool]:
        """Yields whether the cluster is Shardwork's own."""
        with self._lock:
            if not self._users:
                self._open(terminal)
            self._users += 1
        try:
            yield self._private
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _open(self, terminal: Terminal) -> None:
        address = os.environ.get("RAY_ADDRESS", "")
        self._private = not ray.is_initialized() and address in ("", "local")
        with ExitStack() as undo:
            undo.enter_context(_logging_to(terminal.log))
            if not ray.is_initialized():
                undo.callback(_keeping_sigterm_handler()(ray.shutdown))
                with _keeping_sigterm_handler():
                    if self._private:
                        _start_private(undo, terminal)
                    else:
                        _connect(address, terminal)
            self._undo = undo.pop_all()


_connection = _RayConnection()


@contextmanager
def ray_executor(terminal: Terminal) -> Iterator[RayExecutor]:
    with _connection.use(terminal) as private:
        yield RayExecutor(private=private, can_grow=not (private or nodes.started_here()))


def _start_private(undo: ExitStack, terminal: Terminal) -> None:
    try:
        start_private_ray(undo, log_to_driver=terminal.captured)
    except Exception as error:
        raise FatalError(f"Ray did not start. {describe(error)}") from error


def _connect(address: str, terminal: Terminal) -> None:
    if address.startswith("ray://"):
        raise SetupError("RAY_ADDRESS: Ray Data cannot run over ray://. Use `ray job submit`.")
    try:
        ray.init(log_to_driver=terminal.captured)
    except Exception as error:
        raise FatalError(f"RAY_ADDRESS: cannot join {address}. {describe(error)}") from error


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Put back the program's SIGTERM handler, which Ray replaces if it is on the main thread."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, handler)
    except SystemExit as error:
        # Ray's handler took a signal that was meant for the program's.
        if error.code == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)
        raise


@contextmanager
def _logging_to(path: str) -> Iterator[None]:
    handler = logging.FileHandler(path)
    handler.setLevel(logging.INFO)
    with ExitStack() as undo:
        undo.callback(handler.close)
        for logger in map(logging.getLogger, ("ray", "ray.data")):
            for original in reversed(logger.handlers[:]):
                logger.removeHandler(original)
                undo.callback(logger.addHandler, original)
            logger.addHandler(handler)
            undo.callback(logger.removeHandler, handler)
        yield
