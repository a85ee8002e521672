"""Turns the crashes of a unit's earlier attempts into evidence, and plans the next attempt.

A crashed batch is narrowed down to one row. That row then gets a trial: a fresh worker runs a
control, and the row. If the worker dies, the next one repeats the control, until a good row
has been in the very place where this one failed. `isolation.py` carries the plan out.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardwork.connectors.blame import Fault
from shardwork.connectors.errors import RowError

KILLS_OUTSIDE_ROWS_TO_STOP = 6
_CRASHES_TO_STOP_WAITING = 12
_MAX_SUSPECT_BATCHES = 256

Phase = Literal["run", "control", "trial", "bystander"]
"""What an attempt is doing. A `bystander` waits while another in its process runs user code."""


class CrashRecord(NamedTuple):
    """How one attempt at a unit died."""

    rows: list[int]
    """What was in the call, by position in the shard. Empty between calls."""
    calls: int
    """How many calls of this attempt had returned."""
    trace: str
    """What faulthandler wrote. Empty after a kill."""
    phase: Phase = "run"
    has_answered: bool = False
    """Whether its process had answered any row, and so may have worn out."""
    has_progress: bool = False
    """Whether this attempt had given any row its outcome."""
    good_row: int | None = None
    """A row that got through in this attempt."""
    blamed: int | None = None
    """The row that this attempt had found at fault for the crashes before it."""
    error: RowError | None = None
    """Why the worker gave up, if it ended itself."""
    shard_rows: int | None = None
    """How many rows its shard had. One that is read with another number has other positions."""

    @property
    def is_timeout(self) -> bool:
        return self.trace.startswith("Timeout")

    @property
    def fault(self) -> Fault:
        if self.is_timeout:
            return "timeout"
        return "worker_crash" if self.trace or self.error else "killed"

    def describe(self) -> str:
        if self.error:
            return self.error.message
        if not self.trace:
            return "It was killed or exited with no trace, as when memory runs out."
        lines = [line.strip() for line in self.trace.splitlines()]
        frames = [line for line in lines if line.startswith("File")]
        return "; ".join([lines[0], *frames[:2]])


class Suspect(NamedTuple):
    """A row that has failed alone, and has no verdict yet."""

    row: int
    error: RowError
    fault: Fault
    repeats: int = 1
    calls_before: int = 1
    """How many controls came before it, in the fresh worker that last died on it."""


@dataclass
class RetryPlan:
    """How the next attempt treats a unit's rows."""

    poison_rows: dict[int, RowError] = field(default_factory=dict)
    """Rows that fail without being run again."""
    suspect: Suspect | None = None
    """The row that the last worker died on."""
    good_row: int | None = None
    """A row that has got through."""
    suspect_batches: list[list[int]] = field(default_factory=list)
    """Rows to run before the others, so that a crash costs little."""
    max_batch_size: int = sys.maxsize
    """Smaller than any batch that died with no row to blame: it may be too slow, or too large."""
    crashed_controls: int = 0
    """How many controls to pass over, since each has killed a fresh worker."""
    is_overdue: bool = False
    """Whether so many workers have died, with no row getting an outcome, that waiting is over."""


def plan_retry(crashes: Sequence[CrashRecord], row_timeout: float) -> RetryPlan:
    """Plan the attempt that follows these crashes."""
    plan = RetryPlan()
    undecided = 0
    for crash in crashes:
        suspect = plan.suspect
        if crash.good_row is not None:
            plan.good_row = crash.good_row
        if suspect and crash.blamed == suspect.row:
            plan.poison_rows[suspect.row] = suspect.error
            suspect = plan.suspect = None
        undecided = 0 if crash.has_progress else undecided + (crash.phase != "bystander")
        if crash.phase == "control":
            if crash.calls and crash.has_answered:
                # The worker does not last two calls, so the row goes first in the next.
                plan.suspect = None
            else:
                plan.crashed_controls += 1
                plan.suspect = suspect and suspect._replace(repeats=1)
        elif len(crash.rows) == 1:
            (row,) = crash.rows
            plan.suspect = Suspect(row, _row_error(crash, row_timeout), crash.fault)
            if suspect and _kind(suspect) == _kind(plan.suspect):
                repeats = suspect.repeats + (crash.phase == "trial")
                before = max(crash.calls if crash.phase == "trial" else 0, suspect.calls_before)
                plan.suspect = plan.suspect._replace(repeats=repeats, calls_before=before)
        elif crash.rows:
            plan.suspect = None
    plan.is_overdue = undecided >= _CRASHES_TO_STOP_WAITING
    _plan_batches(plan, crashes)
    return plan


def _kind(suspect: Suspect) -> tuple[int, Fault, str]:
    return suspect.row, suspect.fault, suspect.error.cause


def _plan_batches(plan: RetryPlan, crashes: Sequence[CrashRecord]) -> None:
    """The rows of each crashed call, the latest first, in a bounded number of smaller batches."""
    placed = set(plan.poison_rows)
    for crash in reversed(crashes):
        rows = sorted(set(crash.rows) - placed)
        placed.update(rows)
        # A kill after other answers says little of this batch, until a fresh worker dies on it too.
        if crash.fault == "killed" and crash.has_answered:
            size = max(len(rows), 1)
        else:
            size = max(math.ceil(len(rows) / _MAX_SUSPECT_BATCHES), 1)
            is_explained = plan.poison_rows.keys() & crash.rows or (
                plan.suspect and plan.suspect.row in crash.rows
            )
            if len(crash.rows) > 1 and not (is_explained or crash.error):
                plan.max_batch_size = min(plan.max_batch_size, math.ceil(len(crash.rows) / 4))
        plan.suspect_batches += [rows[start : start + size] for start in range(0, len(rows), size)]


def crashes_outside_rows(crashes: Sequence[CrashRecord]) -> list[CrashRecord]:
    """The crashes with no row to blame and no progress, once so many that the run should stop."""
    unexplained = [
        crash
        for crash in crashes
        if not (crash.rows or crash.calls or crash.phase in ("control", "bystander"))
    ]
    weights = {"killed": 1, "worker_crash": 2, "timeout": 3}
    weight = sum(weights[crash.fault] for crash in unexplained)
    return unexplained if weight >= KILLS_OUTSIDE_ROWS_TO_STOP else []


def _row_error(crash: CrashRecord, row_timeout: float) -> RowError:
    if crash.error:
        return crash.error
    if crash.is_timeout:
        return RowError("timeout", f"No progress for limits.row_timeout ({row_timeout:g} s).")
    return RowError(
        "worker_crash", f"The worker died each time it ran this row. {crash.describe()}"
    )
