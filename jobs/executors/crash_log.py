"""The attempts at unfinished work, and how each one died. It lives where workers cannot lose it."""

from collections import defaultdict
from typing import Generic, TypeVar

from shardwork.jobs.worker.poison_rows import CrashRecord
from shardwork.jobs.worker.worker import RUNNING, attempt_keys

Notes = TypeVar("Notes")


class CrashLog(Generic[Notes]):
    """Crashes by the key of their work. `Notes` says where an attempt's watchdog keeps notes."""

    def __init__(self) -> None:
        self._latest: dict[str, Notes] = {}
        self._crashes: dict[str, list[CrashRecord]] = defaultdict(list)

    def begin(self, key: str, notes: Notes) -> Notes | None:
        """Register an attempt, and return the one before it."""
        earlier = self._latest.get(key)
        self._latest[key] = notes
        return earlier

    def record(self, key: str, crash: CrashRecord | None) -> list[CrashRecord]:
        """Add how the attempt before died, if it did, and return all the work's crashes."""
        if crash:
            self._crashes[key].append(crash)
        elif not any(earlier.rows for earlier in self._crashes[key]):
            # The work has been done since, so these were chance.
            self._crashes[key].clear()
        return self._crashes[key]

    def started_units(self) -> set[str]:
        """The unfinished units that have reached a backend."""
        return {key.removeprefix(RUNNING) for key in self._latest if key.startswith(RUNNING)}

    def latest_notes(self, unit: str | None = None) -> list[Notes]:
        """Of the latest attempts at a unit, or at any work."""
        keys = attempt_keys(unit) if unit else self._latest
        return [self._latest[key] for key in keys if key in self._latest]

    def forget(self, unit: str) -> None:
        for key in attempt_keys(unit):
            self._latest.pop(key, None)
            self._crashes.pop(key, None)
