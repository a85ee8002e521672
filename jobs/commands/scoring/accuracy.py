"""The interfaces of scorers, and the results that they return."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa
from pydantic import BaseModel

from shardwork.connectors.errors import SetupError
from shardwork.jobs.commands.scoring.top_rows import Row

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
