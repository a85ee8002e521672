"""The watchdog: records which rows a worker held when it crashed, and ends a worker that hangs.

Before each call a worker notes its rows in a local file, beside which `faulthandler` writes a
stack if the process crashes or runs out of time. The executor starts the unit again, and that
attempt reads both. Nothing is sent per row, and a hang that holds the GIL is caught too.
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
from contextlib import ExitStack, contextmanager
from os import _exit
from pathlib import Path
from typing import NoReturn

from shardwork.connectors import heartbeat
from shardwork.connectors.errors import FatalError, RowError
from shardwork.jobs.worker.poison_rows import (
    CrashRecord,
    Phase,
    RetryPlan,
    crashes_outside_rows,
    plan_retry,
)

_log = logging.getLogger(__name__)

CrashHistory = Callable[[str, str], Sequence[CrashRecord]]
"""Registers an attempt at some work, by key and notes folder, and returns its earlier crashes."""

_open: set["Watchdog"] = set()
# A process has one timer, and one file for its trace.
_watching = threading.RLock()


def read_notes(folder: str) -> CrashRecord | None:
    """How the attempt that kept notes in this folder died. None if it ended by itself."""
    try:
        rows, calls, state = json.loads(Path(folder, "rows").read_text().partition("\n")[0])
        trace = Path(folder, "trace").read_text(errors="replace")
    except (OSError, ValueError):
        return None
    shutil.rmtree(folder, ignore_errors=True)
    if isinstance(rows, dict):
        rows = list(range(rows["from"], rows["to"]))
    error = state["error"] and RowError(*state["error"])
    return CrashRecord(rows, calls, trace[:4000], **state | {"error": error})


class Watchdog:
    """Guards one attempt at one stage of a unit. `notes` and `trace` are file descriptors."""

    def __init__(self, notes: int, trace: int, timeout: float) -> None:
        self.crashes: Sequence[CrashRecord] = ()
        """Those of earlier attempts."""
        self.plan = RetryPlan()
        self.timeout = timeout
        self._notes = notes
        self._mapped: mmap.mmap | bytearray = bytearray()
        self._trace = trace
        # The timer is reset only this often, so it runs this much longer than the limit.
        self._slack = min(1.0, timeout / 10)
        self._armed_at = -math.inf
        self._is_watching = False
        self._timer_lock = threading.Lock()
        self._closed = threading.Event()
        self._disarmer: threading.Thread | None = None
        self._calls = 0
        self._state: dict[str, object] = {}
        self.remember(error=None)

    def remember(self, **fields: Phase | int | tuple[str, str] | None) -> None:
        """Set fields of the `CrashRecord` that a death from now on would leave."""
        self._state |= fields
        self._state_text = json.dumps(self._state)
        self._note([])

    def fit_plan(self, shard_rows: int) -> None:
        """Plan only from the crashes of attempts that had read the unit as this one has."""
        self.remember(shard_rows=shard_rows)
        alike = [crash for crash in self.crashes if crash.shard_rows in (None, shard_rows)]
        if len(alike) < len(self.crashes):
            self.plan = plan_retry(alike, self.timeout)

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

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Watch calls in a process that has other attempts open, without counting against them."""
        with _watching:
            others = _open - {self}
            for other in others:
                other.remember(phase="bystander")
                # Or its idle thread would later stop the timer that this one has started.
                other._disarm()
            faulthandler.enable(self._trace, all_threads=False)
            try:
                yield
            finally:
                self._disarm()
                for other in others:
                    other.remember(phase="run")

    def close(self) -> None:
        self._closed.set()
        self._disarm()

    def abandon(self, rows: Sequence[int], error: RowError) -> NoReturn:
        """End a process that cannot be trusted any more, as a crash on these rows."""
        self.remember(error=(error.cause, error.message))
        self._note(rows)
        _exit(1)

    def _note(self, rows: Sequence[int]) -> None:
        text = f'{{"from": {rows.start}, "to": {rows.stop}}}' if type(rows) is range else list(rows)
        note = f"[{text}, {self._calls}, {self._state_text}]\n".encode()
        if len(note) > len(self._mapped):
            with _naming_full_disk():
                os.pwrite(self._notes, note.ljust(mmap.PAGESIZE), 0)
                self._mapped = mmap.mmap(self._notes, max(len(note), mmap.PAGESIZE))
        # The system keeps what is in a mapped file when the process dies, and it costs no call.
        self._mapped[: len(note)] = note

    def _reset_timer(self) -> None:
        if time.monotonic() - self._armed_at <= self._slack:
            return
        self._armed_at = time.monotonic()
        faulthandler.dump_traceback_later(self.timeout + self._slack, file=self._trace, exit=True)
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
    with ExitStack() as stack:
        with _watching, _naming_full_disk():
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwork-notes-"))
            notes = stack.enter_context(Path(folder, "rows").open("w+b"))
            trace = stack.enter_context(Path(folder, "trace").open("wb"))
            watchdog = Watchdog(notes.fileno(), trace.fileno(), timeout)
            _open.add(watchdog)
            stack.callback(_end, watchdog)
            faulthandler.enable(trace, all_threads=False)
        watchdog.crashes = history(key, folder)
        _report(watchdog.crashes, key)
        watchdog.plan = plan_retry(watchdog.crashes, timeout)
        yield watchdog


def _report(crashes: Sequence[CrashRecord], key: str) -> None:
    """Warn of the last crash. Raises FatalError if trying again is of no use."""
    if unexplained := crashes_outside_rows(crashes):
        last = unexplained[-1]
        raise FatalError(
            f"A worker {'hung' if last.is_timeout else 'died'} {len(unexplained)} times while "
            f"{key}, with no row to blame. {_advice(last)}"
        )
    if crashes and crashes[-1].phase != "bystander":
        ended = "was restarted" if crashes[-1].error else "died"
        advice = _advice(crashes[-1])
        _log.warning("A worker %s while %s, which is done again. %s", ended, key, advice)


def _end(watchdog: Watchdog) -> None:
    with _watching:
        _open.remove(watchdog)
        watchdog.close()
        faulthandler.enable(sys.__stderr__ or 2)


@contextmanager
def _naming_full_disk() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise FatalError(
            f"Cannot write temporary files. Set TMPDIR to a folder with more space. {error}"
        ) from error


def _advice(crash: CrashRecord) -> str:
    if crash.is_timeout and crash.rows:
        return (
            f"A call of {len(crash.rows)} row(s) outlasted limits.row_timeout. If it is "
            "only slow, raise that"
            + (", or lower backend.batch_size." if len(crash.rows) > 1 else ".")
        )
    if crash.is_timeout:
        return f"If it is only slow, raise limits.row_timeout. {crash.describe()}"
    if crash.has_answered and crash.fault == "killed":
        return f"{crash.describe()} If this keeps happening, it may be leaking memory."
    return crash.describe()
