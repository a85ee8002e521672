"""Connects to Ray: the program's own, the one at RAY_ADDRESS, or a private one."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from subprocess import Popen

import ray
import ray.data

from shardwork.connectors.errors import FatalError, SetupError, describe
from shardwork.jobs.executors.ray import nodes
from shardwork.jobs.executors.ray.executor import RayExecutor
from shardwork.jobs.executors.ray.private_ray import start_private_ray
from shardwork.jobs.monitoring.logs import LogHandler, SharedContext, Terminal

_STARTING_BYTES = 1 << 20

_redirection = SharedContext()


@contextmanager
def on_running_ray(terminal: Terminal) -> Iterator[RayExecutor]:
    """An executor on the connection that the program has made, which stays open."""
    with _redirection.join(lambda: _logging_to(terminal.log)):
        yield RayExecutor(private=False, can_grow=not nodes.started_here())


def connect(undo: ExitStack) -> tuple[RayExecutor, dict[str, Popen[bytes]]]:
    """Join the Ray at RAY_ADDRESS, or start one. Also returns a private Ray's vital processes.

    This changes the process for good, so only `child.py` calls it.
    """
    undo.callback(ray.shutdown)
    address = os.environ.get("RAY_ADDRESS", "")
    if address.startswith("ray://"):
        raise SetupError("RAY_ADDRESS: Ray Data cannot run over ray://. Use `ray job submit`.")
    if address in ("", "local"):
        _check_temporary_folder()
        try:
            return RayExecutor(private=True, can_grow=False), start_private_ray()
        except Exception as error:
            raise FatalError(f"Ray did not start. {describe(error)}") from error
    try:
        ray.init()
    except Exception as error:
        raise FatalError(f"RAY_ADDRESS: cannot join {address}. {describe(error)}") from error
    return RayExecutor(private=False, can_grow=True), {}


def _check_temporary_folder() -> None:
    """With no room for its files, Ray waits half a minute and then reports a timeout."""
    variable = "RAY_TMPDIR" if "RAY_TMPDIR" in os.environ else "TMPDIR"
    folder = os.environ.get(variable) or "/tmp"
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_STARTING_BYTES))
    except OSError as error:
        raise FatalError(
            f"Cannot write temporary files in {folder}: {error.strerror}. "
            f"Set {variable} to a folder with more space."
        ) from error


@contextmanager
def _logging_to(path: str) -> Iterator[None]:
    handler = LogHandler(path)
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
