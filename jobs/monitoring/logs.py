"""Keeps what the user reads apart from the output of workers and Ray, which goes to a log file."""

import logging
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from typing import BinaryIO, TextIO

from shardwork.connectors.errors import FatalError
from shardwork.jobs.monitoring.streams import flush, lossy, standard_descriptors, unbuffered

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Terminal:
    """Where a command's progress goes, and its log file."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self.stream = stream or sys.stderr
        """For progress and warnings."""
        self.captured = stream is not None
        """Whether all that the process prints goes to the log."""
        self._log: str | None = None

    @property
    def log(self) -> str:
        """The log file's path. It is made on first use, readable only by its owner."""
        if not self._log:
            prefix = time.strftime("shardwork-%F-%H%M%S-")
            try:
                descriptor, self._log = tempfile.mkstemp(".log", prefix)
            except OSError as error:
                raise FatalError(
                    f"Cannot write temporary files: {error.strerror}. "
                    "Set TMPDIR to a folder with more space."
                ) from error
            os.close(descriptor)
        return self._log

    @property
    def log_in_use(self) -> str | None:
        """The log file's path, if anything has been written to it."""
        # During a long run, the system may have cleaned its temporary folder.
        written = self._log and os.path.exists(self._log) and os.path.getsize(self._log)
        return self._log if written else None

    @contextmanager
    def appending(self) -> Iterator[BinaryIO]:
        """Open the log for other processes to write to. It is removed if it stays empty."""
        try:
            with standard_descriptors(), open(self.log, "ab") as log:
                yield log
        finally:
            if not self.captured:
                self.remove_empty_log()

    def remove_empty_log(self) -> None:
        if self._log and not self.log_in_use:
            with suppress(OSError):
                os.unlink(self._log)
            self._log = None


@contextmanager
def capturing() -> Iterator[Terminal]:
    """Send stdout and stderr to the log, including those of C code and of child processes."""
    sys.stdout.flush()
    with ExitStack() as undo:
        saved = {number: os.dup(number) for number in (1, 2)}
        for number, copy in saved.items():
            undo.callback(os.close, copy)
            undo.callback(os.dup2, copy, number)
        terminal = Terminal(undo.enter_context(unbuffered(saved[2])))
        undo.callback(terminal.remove_empty_log)
        with open(terminal.log, "ab") as log:
            for number in saved:
                os.dup2(log.fileno(), number)
        for stream in (sys.stdout, sys.__stdout__):
            undo.callback(flush, stream)
        undo.enter_context(redirect_stdout(lossy(unbuffered(1))))
        undo.enter_context(redirect_stderr(lossy(unbuffered(2))))
        yield terminal


class LogHandler(logging.FileHandler):
    """Writes records to the log file, and drops them when its disk is full."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class SharedContext:
    """A change to the process's logging that concurrent runs share. The last of them undoes it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    @contextmanager
    def join(self, change: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._undo.enter_context(change())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


def forward_warnings(send: Callable[[str], object]) -> None:
    """In a worker: pass Shardwork's warnings, such as of an outage, on to the driver."""
    logging.getLogger("shardwork").handlers = [_WarningForwarder(send)]


class _WarningForwarder(logging.Handler):
    """A log handler that calls a function with the text of each warning."""

    def __init__(self, send: Callable[[str], object]) -> None:
        super().__init__(logging.WARNING)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(record.getMessage())


def printable(text: str) -> str:
    """Text from a corpus on one line, with nothing that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
