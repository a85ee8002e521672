"""The interfaces of scorers, and the results that they return."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pydantic import BaseModel

from shardwork.connectors.errors import SetupError
from shardwork.jobs.commands.scoring.top_rows import Row

Counts = npt.NDArray[np.int64]

_Z_95 = 1.96
_MAX_GROUPS = 50
_OTHER_GROUPS = "(others)"


class GroupAccuracy(BaseModel):
    """The metric for the rows that share one value of the `--by` field."""

    name: str
    rows: int
    value: float | None


class Accuracy(BaseModel):
    """One output's score against the references."""

    metric: str
    value: float | None
    """Failed rows count as empty answers."""
    without_failed: float | None
    rows: int
    failed: int
    unscored: int
    """Rows that have no reference."""
    method: str
    by: str | None = None
    groups: list[GroupAccuracy] = []


class AccuracyChange(BaseModel):
    """The scores of two outputs on the rows that both have."""

    metric: str
    a: float | None
    b: float | None
    change: float | None
    interval: tuple[float, float] | None
    """The 95% confidence interval of the change."""
    rows: int
    failed: tuple[int, int]
    method: str


@dataclass(frozen=True)
class WorstRow:
    """A row that scored badly, with what shows its mistakes."""

    row: Row
    note: str = ""
    word_diff: Sequence[tuple[str, str]] = ()
    true_boxes: Sequence[dict[str, Any]] = ()


class RatioEstimator:
    """A ratio of two sums, such as errors over words, with rows as the independent samples."""

    def __init__(self) -> None:
        self.rows = 0
        self._sums = np.zeros(2)
        self._products = np.zeros((2, 2))

    def add(self, numerators: Counts, denominators: Counts) -> None:
        both = np.stack([numerators, denominators]).astype(np.float64)
        self.rows += len(numerators)
        self._sums += both.sum(axis=1)
        self._products += both @ both.T

    @property
    def value(self) -> float | None:
        return float(self._sums[0] / self._sums[1]) if self._sums[1] else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval, by the delta method."""
        value = self.value
        if value is None or self.rows < 2:
            return None
        weights = np.array([1, -value])
        squares = max(weights @ self._products @ weights, 0) * self.rows / (self.rows - 1)
        margin = float(_Z_95 * np.sqrt(squares) / self._sums[1])
        return value - margin, value + margin


class GroupedRatios:
    """A ratio for each value of the `--by` column, if there is one."""

    def __init__(self, by: str | None) -> None:
        self._by = by
        self._ratios: dict[str, RatioEstimator] = defaultdict(RatioEstimator)

    def add(self, table: pa.Table, numerators: Counts, denominators: Counts) -> None:
        if not self._by:
            return
        rows_by_label: dict[str, list[int]] = defaultdict(list)
        for row, value in enumerate(table[self._by].to_pylist()):
            rows_by_label[value_label(value)].append(row)
        for label, rows in rows_by_label.items():
            self._ratios[group_name(label, self._ratios)].add(numerators[rows], denominators[rows])

    def accuracies(self) -> list[GroupAccuracy]:
        return [
            GroupAccuracy(name=name, rows=ratio.rows, value=ratio.value)
            for name, ratio in self._ratios.items()
        ]


class NoMatchingRows(SetupError):
    """No row has a reference, which is normal early in a run."""


class Scorer(Protocol):
    """Scores one output, a table at a time."""

    columns: list[str]
    """The kept columns that it reads."""

    def add(self, table: pa.Table) -> None: ...

    def finish(self) -> tuple[Accuracy, list[WorstRow]]: ...


class PairScorer(Protocol):
    """Scores two outputs on their joined rows, a pair of tables at a time."""

    columns: tuple[list[str], list[str]]
    """The kept columns that it reads from A, and from B."""

    def add(self, a: pa.Table, b: pa.Table) -> None: ...

    def finish(self) -> AccuracyChange: ...


def value_label(value: object) -> str:
    """A value of the `--by` field, as short text."""
    return "(none)" if value is None else str(value)[:80]


def group_name(label: str, groups: Collection[str]) -> str:
    """The group to count a label in: its own, unless there are too many groups already."""
    return label if label in groups or len(groups) < _MAX_GROUPS else _OTHER_GROUPS
