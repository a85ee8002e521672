"""The watchdog: records which rows a worker held when it crashed, and ends a worker that hangs.

Before each call a worker notes its rows in a local file, beside which `faulthandler` writes a
stack if the process crashes or runs out of time. The executor starts the unit again, and that
attempt reads both. Nothing is sent per row, and a hang that holds the GIL is caught too.
`poison_rows.py` then decides which row to blame.
"""

import faulthandler
import json
import logging
import math
import mmap
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from shardwork.connectors import heartbeat
from shardwork.connectors.errors import FatalError
from shardwork.jobs.worker.poison_rows import (
    CrashRecord,
    RetryPlan,
    crashes_outside_rows,
    plan_retry,
)

_log = logging.getLogger(__name__)

CrashHistory = Callable[[str, str], Sequence[CrashRecord]]
"""Registers an attempt at some work, by key and notes folder, and returns its earlier crashes."""


def read_notes(folder: str) -> CrashRecord | None:
    """How the attempt that kept notes in this folder died. None if it ended by itself."""
    try:
        rows, calls = json.loads(Path(folder, "rows").read_text().partition("\n")[0])
        trace = Path(folder, "trace").read_text(errors="replace")
    except (OSError, ValueError):
        return None
    shutil.rmtree(folder, ignore_errors=True)
    if isinstance(rows, dict):
        rows = list(range(rows["from"], rows["to"]))
    return CrashRecord(rows, calls, trace[:4000])


class Watchdog:
    """Guards one attempt at one stage of a unit. `notes` and `trace` are file descriptors."""

    def __init__(self, notes: int, trace: int, timeout: float) -> None:
        self.crashes: Sequence[CrashRecord] = ()
        """Those of earlier attempts."""
        self.plan = RetryPlan()
        self._notes = notes
        self._mapped: mmap.mmap | bytearray = bytearray()
        self._trace = trace
        self._timeout = timeout
        # The timer is reset only this often, so it runs this much longer than the limit.
        self._slack = min(1.0, timeout / 10)
        self._armed_at = -math.inf
        self._is_watching = False
        self._timer_lock = threading.Lock()
        self._closed = threading.Event()
        self._disarmer: threading.Thread | None = None
        self._calls = 0
        self._note([])

    @contextmanager
    def watch(self, rows: Sequence[int]) -> Iterator[None]:
        """Mark these rows as the suspects, should the process die or hang inside the block."""
        self._note(rows)
        with self._timer_lock:
            self._is_watching = True
            self._reset_timer()
        token = heartbeat.listener.set(self._reset_timer)
        try:
            yield
        finally:
            heartbeat.listener.reset(token)
            self._is_watching = False
            self._calls += 1
            self._note([])

    def close(self) -> None:
        self._closed.set()
        self._disarm()

    def abandon(self, reason: str) -> NoReturn:
        """End a process that cannot go on, as a crash on the rows being watched."""
        os.write(self._trace, reason.encode(errors="replace"))
        os._exit(1)

    def _note(self, rows: Sequence[int]) -> None:
        text = f'{{"from": {rows.start}, "to": {rows.stop}}}' if type(rows) is range else list(rows)
        note = f"[{text}, {self._calls}]\n".encode()
        if len(note) > len(self._mapped):
            os.pwrite(self._notes, note.ljust(mmap.PAGESIZE), 0)
            self._mapped = mmap.mmap(self._notes, 0)
        # The system keeps what is in a mapped file when the process dies, and it costs no call.
        self._mapped[: len(note)] = note

    def _reset_timer(self) -> None:
        if time.monotonic() - self._armed_at <= self._slack:
            return
        self._armed_at = time.monotonic()
        faulthandler.dump_traceback_later(self._timeout + self._slack, file=self._trace, exit=True)
        if not self._disarmer:
            self._disarmer = threading.Thread(target=self._disarm_when_idle, daemon=True)
            self._disarmer.start()

    def _disarm_when_idle(self) -> None:
        # Stopping the timer after every call would cost more than a quick call does.
        while not self._closed.wait(self._slack):
            self._disarm()

    def _disarm(self) -> None:
        with self._timer_lock:
            if not self._is_watching and math.isfinite(self._armed_at):
                faulthandler.cancel_dump_traceback_later()
                self._armed_at = -math.inf


@contextmanager
def attempt(history: CrashHistory, key: str, timeout: float) -> Iterator[Watchdog]:
    """Guard one attempt at some work. `key` names it in messages, and is the same each time."""
    with (
        tempfile.TemporaryDirectory(prefix="shardwork-notes-") as folder,
        open(Path(folder, "rows"), "w+b") as notes,
        open(Path(folder, "trace"), "wb") as trace,
    ):
        watchdog = Watchdog(notes.fileno(), trace.fileno(), timeout)
        watchdog.crashes = crashes = history(key, folder)
        if unexplained := crashes_outside_rows(crashes):
            raise FatalError(
                f"A worker died {len(unexplained)} times while {key}, with no row to blame. "
                f"{unexplained[-1].describe()}"
            )
        if crashes:
            _log.warning(
                "A worker died, and its work is being done again. %s", _advice(crashes[-1])
            )
        watchdog.plan = plan_retry(crashes, timeout)
        faulthandler.enable(trace, all_threads=False)
        try:
            yield watchdog
        finally:
            watchdog.close()
            faulthandler.enable(sys.__stderr__ or 2)


def _advice(crash: CrashRecord) -> str:
    if crash.is_timeout:
        return (
            f"A call of {len(crash.rows)} row(s) outlasted limits.row_timeout. If the model is "
            "only slow, raise that, or lower backend.batch_size."
        )
    return crash.describe()
