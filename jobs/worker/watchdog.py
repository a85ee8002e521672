"""Finds the row that kills or hangs a worker.

Before each call a worker notes its rows in a local file, beside which `faulthandler` writes a
stack if the process crashes or runs out of time. Ray starts the unit again, and that attempt
reads both. Nothing is sent per row, and a hang that holds the GIL is caught too.
"""

import faulthandler
import json
import logging
import math
import os
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from shardwork.connectors import heartbeat
from shardwork.connectors.errors import FatalError, RowError

# A bare kill may have come from outside, so it takes more of them to blame a row.
_SILENT_DEATHS_TO_BLAME = 3
_DEATHS_OUTSIDE_ROWS = 6
_CRASHING_ROWS_TO_STOP = 8

_log = logging.getLogger(__name__)


class CrashRecord(NamedTuple):
    rows: list[int]
    """What was in the call, by position in the shard. Empty between calls."""
    calls: int
    """How many calls had returned."""
    trace: str
    """What faulthandler wrote. Empty after a kill."""


History = Callable[[str, str], Sequence[CrashRecord]]
"""Registers an attempt at some work, by key and notes folder, and gives its earlier deaths."""


@dataclass
class RetryPlan:
    poison_rows: dict[int, RowError] = field(default_factory=dict)
    suspects: set[int] = field(default_factory=set)
    """Rows to run alone, and before the others, so that a crash costs little."""
    largest_batch: int = sys.maxsize
    """Smaller than any batch that died with no row to blame: it may be too slow, or too large."""


def plan_retry(deaths: Sequence[CrashRecord], timeout: float) -> RetryPlan:
    verdict, present = RetryPlan(), Counter[int]()
    silent_alone = Counter[int]()
    for death in deaths:
        verdict.suspects.update(death.rows)
        if death.trace:
            present.update(death.rows)
        if len(death.rows) != 1:
            continue
        row = death.rows[0]
        silent_alone[row] += not death.trace
        if (death.trace and present[row] > 1) or silent_alone[row] >= _SILENT_DEATHS_TO_BLAME:
            verdict.poison_rows[row] = _blame(death.trace, timeout)
    for death in deaths:
        if len(death.rows) > 1 and not verdict.poison_rows.keys() & death.rows:
            verdict.largest_batch = min(verdict.largest_batch, math.ceil(len(death.rows) / 4))
    verdict.suspects -= verdict.poison_rows.keys()
    return verdict


def all_rows_crash(deaths: Sequence[CrashRecord], verdict: RetryPlan) -> bool:
    """Whether the model has crashed on row after row without answering once."""
    answered = any(death.calls for death in deaths)
    return len(verdict.poison_rows) >= _CRASHING_ROWS_TO_STOP and not answered


def read_notes(folder: str) -> CrashRecord | None:
    """How the attempt that kept notes in this folder died. None if it ended by itself."""
    try:
        rows, calls = json.loads(Path(folder, "rows").read_text().partition("\n")[0])
        trace = Path(folder, "trace").read_text(errors="replace")
    except (OSError, ValueError):
        return None
    shutil.rmtree(folder, ignore_errors=True)
    return CrashRecord(rows, calls, trace[:4000])


class Watchdog:
    """One attempt at one unit's stage."""

    def __init__(self, notes: int, trace: int, timeout: float) -> None:
        self._notes, self._trace, self._timeout = notes, trace, timeout
        # The timer is reset only this often, so it runs this much longer than the limit.
        self._slack = min(1.0, timeout / 10)
        self._armed = -math.inf
        self._holding, self._timer = False, threading.Lock()
        self._ended = threading.Event()
        self._watcher: threading.Thread | None = None
        self._calls = 0
        self.deaths: Sequence[CrashRecord] = ()
        self.verdict = RetryPlan()
        self._note([])

    @contextmanager
    def watch(self, rows: Sequence[int]) -> Iterator[None]:
        """If the process dies or stalls in here, these rows are the suspects."""
        self._note(rows)
        with self._timer:
            self._holding = True
            self._beat()
        token = heartbeat.listener.set(self._beat)
        try:
            yield
        finally:
            heartbeat.listener.reset(token)
            self._holding = False
            self._calls += 1
            self._note([])

    def close(self) -> None:
        self._ended.set()
        self._disarm()

    def abandon(self, reason: str) -> NoReturn:
        """End a process that can do no more good, as a crash on the rows it holds."""
        os.write(self._trace, reason.encode(errors="replace"))
        os._exit(1)

    def _note(self, rows: Sequence[int]) -> None:
        os.pwrite(self._notes, f"[{list(rows)}, {self._calls}]\n".encode(), 0)

    def _beat(self) -> None:
        if time.monotonic() - self._armed > self._slack:
            self._arm()

    def _arm(self) -> None:
        self._armed = time.monotonic()
        faulthandler.dump_traceback_later(self._timeout + self._slack, file=self._trace, exit=True)
        if not self._watcher:
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()

    def _watch(self) -> None:
        """Stopping the timer after every call would cost more than a quick call does."""
        while not self._ended.wait(self._slack):
            self._disarm()

    def _disarm(self) -> None:
        with self._timer:
            if not self._holding and math.isfinite(self._armed):
                faulthandler.cancel_dump_traceback_later()
                self._armed = -math.inf


@contextmanager
def attempt(history: History, key: str, timeout: float) -> Iterator[Watchdog]:
    """Guard one piece of work. `key` names it in messages, and is the same at each attempt."""
    with (
        tempfile.TemporaryDirectory(prefix="shardwork-notes-") as folder,
        open(Path(folder, "rows"), "wb") as notes,
        open(Path(folder, "trace"), "wb") as trace,
    ):
        watchdog = Watchdog(notes.fileno(), trace.fileno(), timeout)
        watchdog.deaths = history(key, folder)
        unexplained = [death for death in watchdog.deaths if not death.rows]
        if sum(2 if death.trace else 1 for death in unexplained) >= _DEATHS_OUTSIDE_ROWS:
            raise FatalError(
                f"A worker died {len(unexplained)} times while {key}, with no row to blame. "
                f"{_how(unexplained[-1].trace)}"
            )
        if watchdog.deaths:
            _log.warning(
                "A worker died, and its work is being done again. %s", _advice(watchdog.deaths[-1])
            )
        watchdog.verdict = plan_retry(watchdog.deaths, timeout)
        faulthandler.enable(trace, all_threads=False)
        try:
            yield watchdog
        finally:
            watchdog.close()
            faulthandler.enable(sys.__stderr__ or 2)


def _blame(trace: str, timeout: float) -> RowError:
    if trace.startswith("Timeout"):
        return RowError("timeout", f"No progress for limits.row_timeout ({timeout:g} s).")
    return RowError("worker_crash", f"The worker died each time it ran this row. {_how(trace)}")


def _advice(death: CrashRecord) -> str:
    if death.trace.startswith("Timeout"):
        return (
            f"A call of {len(death.rows)} row(s) outlasted limits.row_timeout. If the model is "
            "only slow, raise that, or lower backend.batch_size."
        )
    return _how(death.trace)


def _how(trace: str) -> str:
    if not trace:
        return "It was killed or exited with no trace, as when memory runs out."
    lines = [line.strip() for line in trace.splitlines()]
    return "; ".join([lines[0], *[line for line in lines if line.startswith("File")][:2]])
