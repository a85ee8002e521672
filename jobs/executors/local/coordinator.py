"""What the local workers share, held in the driver: their crashes and their rate limit."""

import logging
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Sequence

from shardwork.connectors.errors import FatalError
from shardwork.connectors.ratelimit.coordinator import Grant, Quota, RateCoordinator, WorkerReport
from shardwork.jobs.executors.crash_log import CrashLog
from shardwork.jobs.worker.poison_rows import KILLS_OUTSIDE_ROWS_TO_STOP, CrashRecord
from shardwork.jobs.worker.watchdog import read_notes

_log = logging.getLogger(__name__)


class LocalCoordinator:
    """Workers call `history`, `grant` and `warn`, each through a thread of its own."""

    def __init__(self, quota: Quota) -> None:
        self._rate = RateCoordinator(quota)
        self._crashes = CrashLog[str]()
        self._deaths_in_transit = Counter[str]()
        self._lock = threading.Lock()

    def history(self, key: str, notes: str) -> Sequence[CrashRecord]:
        """The `CrashHistory` of this run."""
        with self._lock:
            earlier = self._crashes.begin(key, notes)
            return list(self._crashes.record(key, read_notes(earlier))) if earlier else []

    def died_with(self, unit: str) -> None:
        """Count a death that no watchdog has seen. Raises FatalError once they are too many."""
        with self._lock:
            if not any(map(os.path.exists, self._crashes.latest_notes(unit))):
                self._deaths_in_transit[unit] += 1
            if (count := self._deaths_in_transit[unit]) >= KILLS_OUTSIDE_ROWS_TO_STOP:
                raise FatalError(
                    f"A worker died {count} times while receiving or returning unit {unit}, as "
                    "when memory runs out. Try fewer resources.workers."
                )

    def grant(self, report: WorkerReport) -> Grant:
        with self._lock:
            return self._rate.grant(report, time.monotonic())

    def warn(self, warning: str) -> None:
        _log.warning("%s", warning)

    def started_units(self) -> set[str]:
        with self._lock:
            return self._crashes.started_units()

    def forget(self, unit: str) -> None:
        with self._lock:
            self._crashes.forget(unit)

    def close(self) -> None:
        """Delete the notes of the attempts that the run's end has cut short."""
        with self._lock:
            for notes in self._crashes.latest_notes():
                shutil.rmtree(notes, ignore_errors=True)
