"""The share of rows whose label is that of a kept field."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.inference.columns import as_text
from shardwork.jobs.commands.scoring.accuracy import (
    Accuracy,
    AccuracyChange,
    Counts,
    GroupedRatios,
    RatioEstimator,
    WorstRow,
    value_label,
)
from shardwork.jobs.commands.scoring.top_rows import TopRows

_METRIC = "Accuracy"


class LabelMatcher:
    """Compares an answer column with a reference column, as text."""

    def __init__(self, column: str, reference: str, *, raw: bool) -> None:
        self.column = column
        self.reference = reference
        self._raw = raw

    @property
    def method(self) -> str:
        how = "exactly" if self._raw else "as text, whatever the case and outer spaces"
        return f"{self.column} is compared with {self.reference} {how}. A failed row is wrong."

    def right(self, rows: pa.Table, references: pa.ChunkedArray) -> Counts:
        """1 for each row that has succeeded with its reference's label."""
        pairs = zip(rows[self.column].to_pylist(), references.to_pylist(), strict=True)
        is_same = [self._text(label) == self._text(truth) for label, truth in pairs]
        return np.array(np.array(is_same, bool) & rows["error"].is_null().to_numpy(), np.int64)

    def _text(self, value: object) -> str:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        text = as_text(value) if isinstance(value, list | dict) else str(value)
        return (text or "") if self._raw else (text or "").strip().casefold()


class LabelScorer:
    """An output's accuracy: overall, by group, and some of its wrong rows."""

    def __init__(self, matcher: LabelMatcher, by: str | None) -> None:
        self._matcher = matcher
        self._by = by
        self.columns = [matcher.reference, by] if by else [matcher.reference]
        self._all = RatioEstimator()
        self._succeeded = RatioEstimator()
        self._groups = GroupedRatios(by)
        self._unscored = 0
        self._worst = TopRows()

    def add(self, table: pa.Table) -> None:
        reference = self._matcher.reference
        self._unscored += table[reference].null_count
        if not (table := table.filter(pc.is_valid(table[reference]))):
            return
        right = self._matcher.right(table, table[reference])
        ones = np.ones_like(right)
        succeeded = table["error"].is_null().to_numpy()
        self._all.add(right, ones)
        self._succeeded.add(right[succeeded], ones[succeeded])
        # The surest of the wrong rows tell the most.
        has_score = "score" in table.column_names and pa.types.is_floating(table["score"].type)
        sureness = table["score"].fill_null(0).to_numpy() if has_score else ones
        self._worst.add(table, np.where(succeeded & (right == 0), -sureness, np.nan))
        self._groups.add(table, right, ones)

    def finish(self) -> tuple[Accuracy, list[WorstRow]]:
        accuracy = Accuracy(
            metric=_METRIC,
            value=self._all.value,
            without_failed=self._succeeded.value,
            rows=self._all.rows,
            failed=self._all.rows - self._succeeded.rows,
            unscored=self._unscored,
            method=self._matcher.method,
            by=self._by,
            groups=sorted(self._groups.accuracies(), key=lambda group: group.value or 0),
        )
        reference = self._matcher.reference
        notes = [f"Should be {value_label(row[reference])}." for row in self._worst.rows]
        return accuracy, list(map(WorstRow, self._worst.rows, notes))


class LabelPairScorer:
    """The change in accuracy between two outputs, of which one has the reference column."""

    def __init__(self, matcher: LabelMatcher, *, is_in_b: bool) -> None:
        self._matcher = matcher
        self._is_in_b = is_in_b
        self.columns: tuple[list[str], list[str]]
        self.columns = ([], [matcher.reference]) if is_in_b else ([matcher.reference], [])
        self._a, self._b, self._change = RatioEstimator(), RatioEstimator(), RatioEstimator()
        self._failed = np.zeros(2, np.int64)

    def add(self, a: pa.Table, b: pa.Table) -> None:
        column = (b if self._is_in_b else a)[self._matcher.reference]
        both = [table.filter(column.is_valid()) for table in (a, b)]
        in_a, in_b = (self._matcher.right(table, column.drop_null()) for table in both)
        for ratio, right in ((self._a, in_a), (self._b, in_b), (self._change, in_b - in_a)):
            ratio.add(right, np.ones_like(right))
        self._failed += [len(table) - table["error"].null_count for table in both]

    def finish(self) -> AccuracyChange:
        return AccuracyChange(
            metric=_METRIC,
            a=self._a.value,
            b=self._b.value,
            change=self._change.value,
            interval=self._change.interval,
            rows=self._change.rows,
            failed=(int(self._failed[0]), int(self._failed[1])),
            method=self._matcher.method,
        )
