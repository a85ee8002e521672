"""Keeps what the user reads apart from the output of workers and Ray, which goes to a log file."""

import logging
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TextIO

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
            descriptor, self._log = tempfile.mkstemp(".log", time.strftime("shardwork-%F-%H%M%S-"))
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
            with open(self.log, "ab") as log:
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
    stdout = os.dup(1)
    with open(os.dup(2), "w", buffering=1, errors="backslashreplace") as stderr:
        terminal = Terminal(stderr)
        with open(terminal.log, "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            yield terminal
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os.dup2(stdout, 1)
            os.dup2(stderr.fileno(), 2)
            os.close(stdout)
            terminal.remove_empty_log()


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
