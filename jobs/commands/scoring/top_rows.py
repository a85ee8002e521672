"""A streaming top-k of rows."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwork.connectors import tables

Row = dict[str, Any]

SHOWN_ROWS = 6
"""How many rows each section of a page shows."""


class TopRows:
    """The rows with the smallest keys so far. Earlier rows win ties, and NaN keys are skipped."""

    def __init__(self, count: int = SHOWN_ROWS) -> None:
        self._count = count
        self._entries: list[tuple[float, Row]] = []

    def add(self, table: pa.Table, keys: npt.NDArray[np.float64]) -> None:
        is_full = len(self._entries) == self._count
        threshold = self._entries[-1][0] if is_full else np.inf
        (candidates,) = np.nonzero(keys < threshold)
        if not len(candidates):
            return
        best = candidates[np.argsort(keys[candidates], kind="stable")[: self._count]]
        self._entries += zip(keys[best].tolist(), tables.take(table, best).to_pylist(), strict=True)
        self._entries = sorted(self._entries, key=lambda entry: entry[0])[: self._count]

    @property
    def rows(self) -> list[Row]:
        return [row for _, row in self._entries]
