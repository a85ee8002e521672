"""Summaries of any number of rows, each in bounded memory."""

from collections import Counter
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

_SAMPLED_VALUES = 200_000
_MOST_CATEGORIES = 5000
_BINS = 20


class Bar(NamedTuple):
    label: str
    value: float


class Least:
    """The rows with the smallest keys. Those whose key is NaN are left out."""

    def __init__(self, count: int) -> None:
        self._count, self._found = count, list[tuple[float, dict[str, Any]]]()

    def add(self, table: pa.Table, keys: npt.NDArray[np.float64]) -> None:
        bound = self._found[-1][0] if len(self._found) == self._count else np.inf
        (rows,) = np.nonzero(keys < bound)
        if len(rows := rows[np.argsort(keys[rows], kind="stable")[: self._count]]):
            self._found += zip(keys[rows].tolist(), table.take(rows).to_pylist(), strict=True)
            self._found = sorted(self._found, key=lambda found: found[0])[: self._count]

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [row for _, row in self._found]


class Numbers:
    """Keeps a uniform sample, by halving it whenever it is full."""

    def __init__(self, span: tuple[float, float] | None = None) -> None:
        self._span, self._draw = span, np.random.default_rng(0)
        self._sample, self.share = np.empty(0), 1.0
        self.count, self.total = 0, 0.0

    def add(self, column: pa.Array | pa.ChunkedArray) -> None:
        values = floats(column)
        values = values[np.isfinite(values)]
        self.count, self.total = self.count + len(values), self.total + float(values.sum())
        self._sample = np.concatenate([self._sample, self._thinned(values, self.share)])
        while len(self._sample) > _SAMPLED_VALUES:
            self._sample, self.share = self._thinned(self._sample, 0.5), self.share / 2

    @property
    def median(self) -> float:
        return float(np.median(self._sample))

    def bars(self) -> list[Bar]:
        """The outer bars also hold the outermost hundredth, so that outliers squash nothing."""
        values = self._sample
        fits = self._span and self._span[0] <= values.min() and values.max() <= self._span[1]
        low, high = (
            self._span
            if self._span and fits
            else np.quantile(values, [0.005, 0.995], method="nearest")
        )
        if (values == values.round()).all() and high - low < 2 * _BINS and not fits:
            counts = np.bincount((values.clip(low, high) - low).astype(np.int64))
            labels = [f"{low + step:.0f}" for step in range(len(counts))]
        else:
            span = low, max(high, low + abs(low) * 1e-9 + 1e-9)
            counts, edges = np.histogram(values.clip(low, high), _BINS, span)
            marks = _marks(edges)
            labels = [f"{start} to {end}" for start, end in pairwise(marks)]
        labels[-1] += "+" * bool(values.max() > high)
        return [
            Bar(label, round(count / self.share))
            for label, count in zip(labels, counts, strict=True)
        ]

    def _thinned(self, values: npt.NDArray[np.float64], share: float) -> npt.NDArray[np.float64]:
        return values if share == 1 else values[self._draw.random(len(values)) < share]


class Categories:
    """Gives up where there are too many for a chart to say anything."""

    def __init__(self) -> None:
        self.counts: Counter[str] | None = Counter()

    def add(self, column: pa.Array | pa.ChunkedArray) -> None:
        if self.counts is None:
            return
        found = pc.value_counts(column.drop_null())
        if len(found) <= _MOST_CATEGORIES:
            for one in found.to_pylist():
                self.counts[str(one["values"])[:80]] += one["counts"]
        if max(len(found), len(self.counts)) > _MOST_CATEGORIES:
            self.counts = None

    def bars(self, most: int = 12) -> list[Bar]:
        counts = self.counts or Counter()
        top = [Bar(*one) for one in counts.most_common(most)]
        rest = counts.total() - sum(bar.value for bar in top)
        return top + [Bar(f"{len(counts) - most:,} others", rest)] * bool(rest)


def _marks(edges: npt.NDArray[np.float64]) -> list[str]:
    """With as few digits as tell them apart."""
    for digits in range(3, 18):
        marks = [f"{x:,.0f}" if 10**digits <= abs(x) < 1e15 else f"{x:.{digits}g}" for x in edges]
        if len(set(marks)) == len(marks):
            break
    return marks


def floats(column: pa.Array | pa.ChunkedArray) -> npt.NDArray[np.float64]:
    """With NaN for null."""
    values: npt.NDArray[np.float64]
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values
