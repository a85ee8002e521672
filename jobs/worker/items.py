"""A shard's items as a runner is given them, and the order in which they are batched."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwork.connectors.formats.jsonl import parse_line
from shardwork.jobs.messages import Shard
from shardwork.jobs.worker.poison_rows import RetryPlan
from shardwork.jobs.worker.write import PartBuilder


def decode_item(item: bytes) -> Any:
    """An item from its bytes, which are a pickle or a record's own line of JSON."""
    return pickle.loads(item) if item.startswith(pickle.PROTO) else parse_line(item)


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

    def batches(self, size: int) -> Iterator[list[int]]:
        """Suspects of an earlier crash alone and first; then the rest, by sort key."""
        size = min(size, self.plan.max_batch_size)
        runnable = self._runnable()
        for row in sorted(self.plan.suspects):
            if runnable[row]:
                runnable[row] = False
                yield [row]
        by_key = np.argsort(self.shard.table["sort_key"].to_numpy(), kind="stable")
        rest = by_key[runnable[by_key]].tolist()
        for start in range(0, len(rest), size):
            yield rest[start : start + size]

    def take(self, rows: Sequence[int], fresh: bool = False) -> list[Any]:
        if not rows:
            return []
        if self.shard.decoded and not fresh:
            return list(map(self.shard.decoded.__getitem__, rows))
        return list(map(decode_item, self.shard.table["item"].take(rows).to_pylist()))

    def _runnable(self) -> Any:
        runnable = self.shard.table["error"].is_null().to_numpy().copy()
        runnable[list(self.plan.poison_rows)] = False
        return runnable
