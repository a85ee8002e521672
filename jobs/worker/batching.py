"""A shard as a runner is given it: which rows need an answer, and in which batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwork.jobs.messages import Shard
from shardwork.jobs.worker.poison_rows import RetryPlan
from shardwork.jobs.worker.write import PartBuilder


@dataclass(frozen=True)
class ShardItems:
    """The `Items` of one shard, without the rows that have failed or are known to crash."""

    shard: Shard
    plan: RetryPlan
    part: PartBuilder

    @property
    def name(self) -> str:
        return self.shard.work.unit

    @property
    def has_success(self) -> bool:
        return self.part.has_success

    def rows(self) -> list[int]:
        rows: list[int] = np.flatnonzero(self._runnable()).tolist()
        return rows

    def batches(self, size: int) -> Iterator[Sequence[int]]:
        """Suspects of an earlier crash first, in small batches; then the rest, by sort key."""
        size = min(size, self.plan.max_batch_size)
        runnable = self._runnable()
        for suspects in self.plan.suspect_batches:
            if batch := [row for row in suspects if runnable[row]]:
                runnable[batch] = False
                yield batch
        rest = np.flatnonzero(runnable)
        keys = self.shard.sort_keys
        if keys is not None:
            rest = rest[np.argsort(keys[rest], kind="stable")]
        for start in range(0, len(rest), size):
            rows = rest[start : start + size]
            first, last = int(rows[0]), int(rows[-1])
            # A range costs the same to slice and to note, however many rows it has.
            is_range = keys is None and last - first + 1 == len(rows)
            yield range(first, last + 1) if is_range else rows.tolist()

    def take(self, rows: Sequence[int], fresh: bool = False) -> Any:
        return self.shard.items.take(rows, fresh)

    def _runnable(self) -> Any:
        runnable = self.shard.table["error"].is_null().to_numpy().copy()
        runnable[list(self.plan.poison_rows)] = False
        return runnable
