"""Counts of rows, and the rule for when too many have failed."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

COUNTED_COLUMNS = ("id", "error", "error_message")

_ENOUGH_FAILURES_TO_STOP = 100


@dataclass
class RowCounts:
    """A number of rows, with how many failed for each cause and one example of each."""

    rows: int = 0
    causes: dict[str, int] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, table: pa.Table) -> "RowCounts":
        failed = table.select(COUNTED_COLUMNS).filter(table["error"].is_valid()).to_pylist()
        examples = {
            row["error"]: f"{row['id'][:200]}: {row['error_message'][:300]}"
            for row in reversed(failed)
        }
        return cls(len(table), dict(Counter(row["error"] for row in failed)), examples)

    @classmethod
    def total(cls, all_counts: Iterable["RowCounts"]) -> "RowCounts":
        total = cls()
        for counts in all_counts:
            total.add(counts)
        return total

    def add(self, other: "RowCounts") -> None:
        self.rows += other.rows
        if other.causes:
            self.causes = dict((Counter(self.causes) + Counter(other.causes)).most_common())
            self.examples = other.examples | self.examples

    def without(self, earlier: "RowCounts") -> "RowCounts":
        return RowCounts(
            max(self.rows - earlier.rows, 0), dict(Counter(self.causes) - Counter(earlier.causes))
        )

    @property
    def failed(self) -> int:
        return sum(self.causes.values())

    @property
    def failure_rate(self) -> float:
        """The share of rows that failed. Archived objects are left out: they are no fault."""
        archived = self.causes.get("archived", 0)
        return (self.failed - archived) / max(self.rows - archived, 1)

    def should_stop(self, max_rate: float) -> bool:
        """Whether enough rows have failed to stop a run before its end."""
        counted = self.failed - self.causes.get("archived", 0)
        return counted >= _ENOUGH_FAILURES_TO_STOP and self.failure_rate > max_rate
