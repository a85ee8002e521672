"""A shard as a runner is given it: which rows need an answer, and in which batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwork.jobs.messages import ItemStore
from shardwork.jobs.worker.poison_rows import RetryPlan


@dataclass(frozen=True)
class ShardItems:
    """The `Items` of one stage of one unit."""

    name: str
    items: ItemStore
    runnable: np.ndarray
    """Whether each row needs an answer."""
    plan: RetryPlan
    sort_keys: np.ndarray | None = None

    def rows(self) -> list[int]:
        rows: list[int] = np.flatnonzero(self.runnable).tolist()
        return rows

    def batches(self, size: int) -> Iterator[Sequence[int]]:
        """Suspects of an earlier crash first, in small batches; then the rest, by sort key."""
        size = min(size, self.plan.max_batch_size)
        runnable = self.runnable.copy()
        for suspects in self.plan.suspect_batches:
            if batch := [row for row in suspects if runnable[row]]:
                runnable[batch] = False
                yield batch
        rest = np.flatnonzero(runnable)
        keys = self.sort_keys
        if keys is not None:
            rest = rest[np.argsort(keys[rest], kind="stable")]
        for start in range(0, len(rest), size):
            rows = rest[start : start + size]
            first, last = int(rows[0]), int(rows[-1])
            # A range costs the same to slice and to note, however many rows it has.
            is_range = keys is None and last - first + 1 == len(rows)
            yield range(first, last + 1) if is_range else rows.tolist()

    def take(self, rows: Sequence[int], fresh: bool = False) -> Any:
        return self.items.take(rows, fresh)
