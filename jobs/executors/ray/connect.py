"""Finds the Ray that is already there, or starts a private one."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import ray
import ray.data
from ray._private import ray_constants
from ray._private.node import Node

from shardwork.connectors.errors import FatalError, SetupError, describe
from shardwork.jobs.executors.ray.executor import RayExecutor
from shardwork.jobs.monitoring.logs import Terminal

_PRIVATE_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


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
                undo.callback(ray.shutdown)
                # Ray would replace the program's own SIGTERM handler.
                with mock.patch("ray._private.utils.set_sigterm_handler"):
                    if self._private:
                        _start_private(undo, terminal)
                    else:
                        _connect(address, terminal)
            self._undo = undo.pop_all()


_connection = _RayConnection()


@contextmanager
def ray_executor(terminal: Terminal) -> Iterator[RayExecutor]:
    with _connection.use(terminal) as private:
        # A Ray that this very process started has one node, and no autoscaler.
        node = ray._private.worker._global_node
        yield RayExecutor(private=private, can_grow=not (node and node.head))


def _start_private(undo: ExitStack, terminal: Terminal) -> None:
    # Ray has no argument for either of these. It reads the loopback switch once, at import. And
    # even with the dashboard off it starts a usage process, which probes the clouds' metadata
    # addresses and costs a second or two.
    undo.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    with (
        mock.patch.dict(os.environ, _PRIVATE_ENVIRONMENT),
        mock.patch.object(Node, "start_api_server"),
        # Nor has one machine a use for the autoscaler or the metrics agent, at a second each.
        mock.patch.object(Node, "start_monitor"),
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        try:
            ray.init(
                "local",
                include_dashboard=False,
                log_to_driver=terminal.captured,
                _system_config={"enable_metrics_collection": False},
            )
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
def _logging_to(path: str) -> Iterator[None]:
    handler = logging.FileHandler(path)
    handler.setLevel(logging.INFO)
    with ExitStack() as undo:
        undo.callback(handler.close)
        for name in ("ray", "ray.data"):
            undo.enter_context(mock.patch.object(logging.getLogger(name), "handlers", [handler]))
        yield
