"""Retries with backoff, for everything that can fail transiently."""

import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from shardwork.connectors.errors import FatalError, RowError
from shardwork.connectors.heartbeat import beat

T = TypeVar("T")

_log = logging.getLogger(__name__)


def backoff(failures: int, scale: float = 1.0) -> float:
    """Seconds to wait after so many earlier failures: exponential up to 2 s, with jitter."""
    return min(0.1 * 2.0 ** min(failures, 5), 2.0) * random.uniform(0.5, 1.0) * scale


def is_unavailable(error: Exception) -> bool:
    """Whether a store or a model has failed in a way that may be transient."""
    return isinstance(error, RowError) and error.cause == "unavailable"


@dataclass
class Retry:
    """The retries of one operation. It ends at `max_attempts`, or after `timeout` seconds."""

    delay: Callable[[int], float] = backoff
    """Seconds to wait, given how many waits came before."""
    max_attempts: int | None = None
    timeout: float = math.inf
    subject: str = ""
    """What is failing, such as `store`. With a subject, a long wait is logged."""
    _waits: int = field(default=0, init=False)
    _logged_at: float = field(default=-math.inf, init=False)
    _began: float = field(init=False)

    def __post_init__(self) -> None:
        self._began = time.monotonic()

    def run(
        self, call: Callable[[], T], is_transient: Callable[[Exception], bool] = is_unavailable
    ) -> T:
        """The call's result. Raises its last error, or FatalError at the timeout."""
        while True:
            try:
                return call()
            except Exception as error:
                if not is_transient(error) or self._waits + 1 == self.max_attempts:
                    raise
                self.wait(error)

    def wait(self, error: Exception) -> None:
        """Sleep until the next attempt. Raises FatalError at the timeout."""
        if time.monotonic() - self._began > self.timeout:
            message = f"The {self.subject} kept failing for {self.timeout:g} s. {error}"
            raise FatalError(message) from error
        self.sleep(error)

    def sleep(self, error: Exception) -> None:
        """Sleep until the next attempt, and say what is waited for."""
        seconds = self.delay(self._waits)
        # A brief failure is not logged, and a long one about once a minute.
        is_long = self._waits >= 3 or seconds >= 1
        if self.subject and is_long and time.monotonic() - self._logged_at >= 60:
            self._logged_at = time.monotonic()
            limit = f"up to {self.timeout:g} s " if math.isfinite(self.timeout) else ""
            _log.warning("Waiting %sfor the %s. %s", limit, self.subject, error)
        beat()
        time.sleep(seconds)
        self._waits += 1
