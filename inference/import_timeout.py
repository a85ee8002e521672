"""Imports a module, and gives up once it has stopped making progress."""

import importlib
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType, ModuleType

_NOTICE_SECONDS = 10
_POLL_SECONDS = 0.1
# Hosts and modules set their own handlers for SIGALRM and SIGUSR1, and hardly ever for this one.
_SIGNAL = signal.SIGVTALRM

_log = logging.getLogger(__name__)


class ImportHangs(BaseException):
    """An import has made no progress. A module's own `except Exception` does not catch it."""


def import_within(name: str, timeout: float) -> ModuleType:
    """Import a module. Raises ImportHangs after `timeout` seconds in which no other was loaded."""
    if threading.current_thread() is threading.main_thread():
        return _import_interruptibly(name, timeout)
    return _import_in_background(name, timeout)


def _import_interruptibly(name: str, timeout: float) -> ModuleType:
    """In the main thread, which is the only one where a module may install signal handlers."""
    ended = threading.Event()
    main_thread = threading.get_ident()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not ended.is_set():
            raise ImportHangs

    def watch() -> None:
        while not _wait(name, ended.wait, timeout):
            signal.pthread_kill(main_thread, _SIGNAL)

    previous = signal.signal(_SIGNAL, interrupt)
    watchdog = threading.Thread(target=watch, daemon=True)
    watchdog.start()
    try:
        return importlib.import_module(name)
    finally:
        ended.set()
        watchdog.join()
        if signal.getsignal(_SIGNAL) is interrupt:
            signal.signal(_SIGNAL, previous or signal.SIG_DFL)


def _import_in_background(name: str, timeout: float) -> ModuleType:
    """No other thread can be interrupted, so the import gets one that can be left behind."""
    ended = threading.Event()
    module: Future[ModuleType] = Future()

    def load() -> None:
        try:
            module.set_result(importlib.import_module(name))
        except BaseException as error:
            module.set_exception(error)
        ended.set()

    threading.Thread(target=load, daemon=True).start()
    if not _wait(name, ended.wait, timeout):
        raise ImportHangs
    return module.result()


def _wait(name: str, has_ended: Callable[[float], bool], timeout: float) -> bool:
    """Whether the import ends before it stalls. A large package takes long, but keeps loading."""
    loaded, since, has_told = len(sys.modules), time.monotonic(), False
    while not has_ended(_POLL_SECONDS):
        if len(sys.modules) > loaded:
            loaded, since = len(sys.modules), time.monotonic()
        stalled = time.monotonic() - since
        if stalled > min(_NOTICE_SECONDS, timeout / 2) and not has_told:
            _log.warning("Waiting for the import of %s, for up to %g s.", name, timeout)
            has_told = True
        if stalled > timeout:
            return False
    return True
