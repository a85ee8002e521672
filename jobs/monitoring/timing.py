"""Where the workers' time goes, and which stage is the bottleneck."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Literal

Stage = Literal["listing", "reading", "model", "endpoint", "writing", "scheduling"]

_WAITING_SHARE_TO_BLAME = 0.25


@dataclass(frozen=True)
class Timing:
    """The seconds that workers have spent, by activity, from each one's first unit on."""

    answering: float = 0
    reading: float = 0
    """Where they read and preprocess their own rows."""
    writing: float = 0
    waiting: float = 0

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def busy(self) -> float:
        return self.answering + self.reading + self.writing

    @property
    def total(self) -> float:
        return self.busy + self.waiting

    @property
    def idle(self) -> float:
        return 1 - self.answering / self.total if self.total else 0

    def bottleneck(self, starved: float, *, is_remote: bool) -> Stage:
        """The slowest stage. `starved` is the share of the time in which no unit was ready."""
        waited_for: Stage
        if starved > 0.5:
            waited_for = "listing"
        elif self.reading:
            waited_for = "scheduling"
        else:
            waited_for = "reading"
        answered: Stage = "endpoint" if is_remote else "model"
        spent: list[tuple[float, Stage]] = [
            (self.answering, answered),
            (self.reading, "reading"),
            (self.writing, "writing"),
            (self.waiting, waited_for),
        ]
        # A stage that runs elsewhere holds the model up as soon as the model waits for it.
        if self.waiting >= _WAITING_SHARE_TO_BLAME * self.total and not self.reading:
            return waited_for
        return max(spent)[1]


class Stopwatch:
    """A timer for one worker. With several units at once, it waits only while it has none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._units = 0
        self._since = 0.0
        self._busy = self._waiting = 0.0

    @contextmanager
    def working(self) -> Iterator[None]:
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)

    def lap(self, reading: float, writing: float) -> Timing:
        """The time since the last lap, of which these went to reading and to writing."""
        with self._lock:
            busy, waiting = self._busy, self._waiting
            self._busy = self._waiting = 0.0
        return Timing(max(busy - reading - writing, 0), reading, writing, waiting)

    def _count(self, change: int) -> None:
        with self._lock:
            now = time.monotonic()
            if self._units:
                self._busy += now - self._since
            elif self._since:
                self._waiting += now - self._since
            self._units += change
            self._since = now
