"""Isolates the row that crashes or hangs a worker: decides, from earlier crashes, whom to blame.

These are pure decisions. `watchdog.py` records the crashes.
"""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwork.connectors.errors import RowError

# A bare kill may have come from outside, so it takes more of them to blame a row.
_KILLS_TO_BLAME = 3
KILLS_OUTSIDE_ROWS_TO_STOP = 6
_POISON_ROWS_TO_STOP = 8
_MAX_SUSPECT_BATCHES = 256


class CrashRecord(NamedTuple):
    """How one attempt at a unit died."""

    rows: list[int]
    """What was in the call, by position in the shard. Empty between calls."""
    calls: int
    """How many calls had returned."""
    trace: str
    """What faulthandler wrote. Empty after a kill."""

    @property
    def is_timeout(self) -> bool:
        return self.trace.startswith("Timeout")

    def describe(self) -> str:
        if not self.trace:
            return "It was killed or exited with no trace, as when memory runs out."
        lines = [line.strip() for line in self.trace.splitlines()]
        frames = [line for line in lines if line.startswith("File")]
        return "; ".join([lines[0], *frames[:2]])


@dataclass
class RetryPlan:
    """How the next attempt treats a unit's rows."""

    poison_rows: dict[int, RowError] = field(default_factory=dict)
    """Rows that fail without being run again."""
    suspect_batches: list[list[int]] = field(default_factory=list)
    """Rows to run before the others, so that a crash costs little. Alone, unless they are many."""
    max_batch_size: int = sys.maxsize
    """Smaller than any batch that died with no row to blame: it may be too slow, or too large."""


def plan_retry(crashes: Sequence[CrashRecord], row_timeout: float) -> RetryPlan:
    """Plan the next attempt. A row is blamed once it has crashed alone, and crashed before."""
    plan = RetryPlan()
    traced = Counter[int]()
    killed_alone = Counter[int]()
    for crash in crashes:
        if crash.trace:
            traced.update(crash.rows)
        if len(crash.rows) != 1:
            continue
        (row,) = crash.rows
        if not crash.trace:
            killed_alone[row] += 1
        if (crash.trace and traced[row] > 1) or killed_alone[row] >= _KILLS_TO_BLAME:
            plan.poison_rows[row] = _row_error(crash, row_timeout)
    for crash in crashes:
        if len(crash.rows) > 1 and not plan.poison_rows.keys() & crash.rows:
            plan.max_batch_size = min(plan.max_batch_size, math.ceil(len(crash.rows) / 4))
    plan.suspect_batches = _suspect_batches(crashes, set(plan.poison_rows))
    return plan


def _suspect_batches(crashes: Sequence[CrashRecord], placed: set[int]) -> list[list[int]]:
    """The rows of each crashed call, the smallest call first, in a bounded number of batches."""
    batches = []
    for crash in sorted(crashes, key=lambda crash: len(crash.rows)):
        rows = sorted(set(crash.rows) - placed)
        placed.update(rows)
        size = max(math.ceil(len(rows) / _MAX_SUSPECT_BATCHES), 1)
        batches += [rows[start : start + size] for start in range(0, len(rows), size)]
    return batches


def all_rows_crash(crashes: Sequence[CrashRecord], plan: RetryPlan) -> bool:
    """Whether the model has crashed on row after row without answering once."""
    has_answered = any(crash.calls for crash in crashes)
    return len(plan.poison_rows) >= _POISON_ROWS_TO_STOP and not has_answered


def crashes_outside_rows(crashes: Sequence[CrashRecord]) -> list[CrashRecord]:
    """The crashes with no row to blame, once they are so many that the run should stop."""
    unexplained = [crash for crash in crashes if not crash.rows]
    weight = sum(2 if crash.trace else 1 for crash in unexplained)
    return unexplained if weight >= KILLS_OUTSIDE_ROWS_TO_STOP else []


def _row_error(crash: CrashRecord, row_timeout: float) -> RowError:
    if crash.is_timeout:
        return RowError("timeout", f"No progress for limits.row_timeout ({row_timeout:g} s).")
    return RowError(
        "worker_crash", f"The worker died each time it ran this row. {crash.describe()}"
    )
