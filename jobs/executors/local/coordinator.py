"""What the local workers share, held in the driver: their crashes and their rate limit."""

import logging
import shutil
import threading
import time
from collections.abc import Sequence

from shardwork.connectors.ratelimit.coordinator import Grant, Quota, RateCoordinator, WorkerReport
from shardwork.jobs.executors.crash_log import CrashLog
from shardwork.jobs.worker.poison_rows import CrashRecord
from shardwork.jobs.worker.watchdog import read_notes

_log = logging.getLogger(__name__)


class Coordinator:
    """Workers call `history`, `grant` and `warn`, each through a thread of its own."""

    def __init__(self, quota: Quota) -> None:
        self._rate = RateCoordinator(quota)
        self._crashes = CrashLog[str]()
        self._lock = threading.Lock()

    def history(self, key: str, notes: str) -> Sequence[CrashRecord]:
        """The `CrashHistory` of this run."""
        with self._lock:
            earlier = self._crashes.begin(key, notes)
            return list(self._crashes.record(key, read_notes(earlier))) if earlier else []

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
