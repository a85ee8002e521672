"""The ways in which a shard holds its items."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa

from shardwork.connectors import tables
from shardwork.connectors.formats.batches import RowBatch


@dataclass(frozen=True)
class ObjectItems:
    """What a preprocessor has made of each row. No model changes these."""

    items: list[Any]

    def take(self, rows: Sequence[int], fresh: bool = False) -> list[Any]:
        return _pick(self.items, rows)


class RecordItems:
    """Records as their reader gave them, for a model that takes dicts and may change them."""

    def __init__(self, batches: list[RowBatch]) -> None:
        self._batches = batches
        self._starts = np.cumsum([0, *map(len, batches)])
        self._records: list[dict[str, Any]] | None = None

    def take(self, rows: Sequence[int], fresh: bool = False) -> list[Any]:
        if fresh:
            return self._convert_again(rows)
        if self._records is None:
            self._records = list(chain.from_iterable(batch.records() for batch in self._batches))
        return _pick(self._records, rows)

    def _convert_again(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        records = []
        for number, some in groupby(rows, lambda row: self._starts.searchsorted(row, "right") - 1):
            indices = np.array(list(some)) - self._starts[number]
            records += self._batches[number].take(indices).records()
        return records


@dataclass(frozen=True)
class ArrowItems:
    """The input columns of a model that takes record batches."""

    table: pa.Table

    def take(self, rows: Sequence[int], fresh: bool = False) -> pa.RecordBatch:
        if isinstance(rows, range):
            table = self.table[rows.start : rows.stop]
        else:
            first = min(rows)
            table = tables.take(self.table[first : max(rows) + 1], np.array(rows) - first)
        batches = table.to_batches()
        return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def _pick(items: list[Any], rows: Sequence[int]) -> list[Any]:
    if isinstance(rows, range):
        return items[rows.start : rows.stop]
    return [items[row] for row in rows]
