"""Shows Shardwork's log messages beside the progress, and leaves the program's logging as it was.

While runs last, one handler stands between the `shardwork` logger and the root's handlers. So a
message is shown at any level that the root has, and the root's handlers still get what they would.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

from shardwork.jobs.monitoring.logs import SharedContext

_REPEAT_SECONDS = 15

_displays: list[tuple[TextIO, Callable[[str], None]]] = []
_interception = SharedContext()


@contextmanager
def showing_messages(stream: TextIO, show: Callable[[str], None]) -> Iterator[None]:
    """Call `show` with each message that nothing else writes to `stream`."""
    _displays.append((stream, show))
    try:
        with _interception.join(_intercepting):
            yield
    finally:
        _displays.remove((stream, show))


@contextmanager
def _intercepting() -> Iterator[None]:
    logger = logging.getLogger("shardwork")
    relay = _Relay(logger.level, logger.propagate)
    with ExitStack() as undo:
        if not logger.level and logger.getEffectiveLevel() > logging.INFO:
            undo.callback(logger.setLevel, logging.NOTSET)
            logger.setLevel(logging.INFO)
        undo.callback(setattr, logger, "propagate", logger.propagate)
        logger.propagate = False
        undo.callback(logger.removeHandler, relay)
        logger.addHandler(relay)
        yield


class _Relay(logging.Handler):
    """Passes a message to the root's handlers as the program has asked, and to the displays."""

    def __init__(self, level: int, propagate: bool) -> None:
        """Take the `shardwork` logger's settings, as the program has made them."""
        super().__init__()
        self._level = level
        self._propagate = propagate
        self._logged_at: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        # In an outage every request logs the same opening sentence.
        message = record.getMessage()
        now = time.monotonic()
        opening = message.partition(". ")[0]
        if now - self._logged_at.get(opening, -_REPEAT_SECONDS) < _REPEAT_SECONDS:
            return
        self._logged_at[opening] = now

        handlers = logging.getLogger("shardwork").handlers[:]
        if self._propagate and record.levelno >= (self._level or logging.root.level):
            for handler in logging.root.handlers[:]:
                handlers.append(handler)
                if record.levelno >= handler.level:
                    handler.handle(record)
        written = [getattr(h, "stream", None) for h in handlers if record.levelno >= h.level]
        for stream, show in _displays[:]:
            if record.levelno >= logging.INFO and stream not in written:
                written.append(stream)
                show(message)
