"""The charts of a report: histograms, bar charts and throughput."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.jobs.commands.review.distances import Floats, floats, is_numeric
from shardwork.jobs.commands.review.pages import number
from shardwork.jobs.commands.review.reviewer import Measure
from shardwork.jobs.output.database import TempDatabase

MAX_VALUES = 5_000_000
"""Beyond this many numbers in all, as with embeddings, histograms are drawn from a sample."""

_MAX_CHARTS = 12
_MAX_CATEGORIES = 5000
_MAX_BARS = 12
_BINS = 20
_TIME_BINS = 40
_OUTLIER_SHARE = 0.005


class Bar(NamedTuple):
    """One bar of a chart."""

    label: str
    value: float


class Chart(NamedTuple):
    """A chart as the page's template takes it."""

    title: str
    caption: str
    bars: list[Bar]
    is_histogram: bool


class Distributions:
    """Collects the measures of an output, a table at a time, and draws a chart for each."""

    def __init__(self, database: TempDatabase, total_rows: int, max_values: int = MAX_VALUES):
        self._database = database
        self._total_rows = total_rows
        self._max_values = max_values
        self._by_title: dict[str, _Histogram | _CategoryCounts] = {}

    def add(self, measures: Sequence[Measure], rows: int) -> None:
        """Add the measures of `rows` rows. Of two with the same title, the first counts."""
        unique: dict[str, Measure] = {}
        for measure in measures:
            unique.setdefault(measure.title, measure)
        for title, measure in unique.items():
            if title not in self._by_title:
                self._by_title[title] = self._new_collector(measure, rows, len(unique))
            self._by_title[title].add(measure.values)

    def charts(self) -> list[Chart]:
        charts: list[Chart] = []
        for title, collector in self._by_title.items():
            if len(charts) == _MAX_CHARTS:
                break
            if chart := collector.chart(title):
                charts.append(chart)
        return charts

    def _new_collector(
        self, measure: Measure, rows: int, measure_count: int
    ) -> "_Histogram | _CategoryCounts":
        if not is_numeric(measure.values.type):
            return _CategoryCounts(is_label=measure.is_label)
        expected_values = max(len(measure.values) / rows, 1) * max(self._total_rows, 1)
        sample_rate = min(self._max_values / measure_count / expected_values, 1)
        table = f"numbers_{len(self._by_title)}"
        return _Histogram(self._database, table, measure.bounds, sample_rate)


class _Histogram:
    """The finite values of a numeric measure, kept in a table of the database."""

    def __init__(
        self,
        database: TempDatabase,
        table: str,
        bounds: tuple[float, float] | None,
        sample_rate: float,
    ) -> None:
        self._database = database
        self._table = table
        self._bounds = bounds
        self._sample_rate = sample_rate
        self._random = np.random.default_rng(0)
        self._count = 0
        self._sum = 0.0
        self._stored = 0
        self._all_integers = True

    def add(self, column: pa.Array | pa.ChunkedArray) -> None:
        values = floats(column)
        values = values[np.isfinite(values)]
        self._count += len(values)
        self._sum += float(values.sum())
        if self._sample_rate < 1:
            values = values[self._random.random(len(values)) < self._sample_rate]
        self._stored += len(values)
        if (values != values.round()).any():
            self._all_integers = False
        self._database.insert(self._table, pa.table({"value": values}))

    def chart(self, title: str) -> Chart | None:
        """The histogram. Its outer bars hold the outermost 1%, so that outliers squash nothing."""
        if not self._stored:
            return None
        last = self._stored - 1
        outlier_ranks = round(last * _OUTLIER_SHARE), round(last * (1 - _OUTLIER_SHARE))
        ranks = [0, last, *outlier_ranks, last // 2, self._stored // 2]
        minimum, maximum, low, high, *middle = self._values_at(ranks)
        is_bounded = False
        if self._bounds and self._bounds[0] <= minimum and maximum <= self._bounds[1]:
            is_bounded = True
            low, high = self._bounds
        if self._all_integers and high - low < 2 * _BINS and not is_bounded:
            starts = low + np.arange(high - low + 1)
            labels = [f"{start:.0f}" for start in starts]
        else:
            min_high = low + abs(low) * 1e-9 + 1e-9
            edges = np.linspace(low, max(high, min_high), _BINS + 1)
            starts = edges[:-1]
            labels = [f"{start} to {end}" for start, end in pairwise(_edge_labels(edges))]
        if maximum > high:
            labels[-1] += "+"
        counts = self._bin_counts(starts.tolist(), high)
        bars = [
            Bar(label, round(count / self._sample_rate))
            for label, count in zip(labels, counts, strict=True)
        ]
        median = middle[0] / 2 + middle[1] / 2
        caption = f"Median {number(median)}, mean {number(self._sum / self._count)}."
        if self._sample_rate < 1:
            caption += " The bars are from a sample."
        return Chart(title, caption, bars, is_histogram=True)

    def _values_at(self, ranks: list[int]) -> list[float]:
        """The values at these positions in sorted order."""
        # DuckDB's quantile functions hold every value in memory, whereas its sort spills to disk.
        sql = f"""
            SELECT row_number() OVER () - 1 AS rank, value
            FROM (SELECT value FROM {self._table} ORDER BY value)
            QUALIFY rank IN ({", ".join("?" for _ in ranks)})
        """
        rows = pa.concat_tables(self._database.query(sql, ranks)).to_pylist()
        by_rank = {row["rank"]: row["value"] for row in rows}
        return [by_rank[rank] for rank in ranks]

    def _bin_counts(self, starts: list[float], high: float) -> list[int]:
        """How many values fall into each bin, after clipping them to the first start and `high`."""
        counters = ", ".join(f"count(*) FILTER (value >= ?) AS n{n}" for n in range(len(starts)))
        sql = f"SELECT {counters} FROM (SELECT least(value, ?) AS value FROM {self._table})"
        (result,) = self._database.query(sql, [-np.inf, *starts[1:], float(high)])
        at_or_above = [column[0].as_py() for column in result.columns]
        return [here - above for here, above in pairwise([*at_or_above, 0])]


class _CategoryCounts:
    """The counts of a measure's distinct values. It gives up if there are too many to chart."""

    def __init__(self, *, is_label: bool) -> None:
        self._is_label = is_label
        self._counts: Counter[str] | None = Counter()

    def add(self, column: pa.Array | pa.ChunkedArray) -> None:
        if self._counts is None:
            return
        distinct = pc.value_counts(column.drop_null())
        if len(distinct) <= _MAX_CATEGORIES:
            for entry in distinct.to_pylist():
                self._counts[str(entry["values"])[:80]] += entry["counts"]
        if max(len(distinct), len(self._counts)) > _MAX_CATEGORIES:
            self._counts = None

    def chart(self, title: str) -> Chart | None:
        counts = self._counts
        if not counts:
            return None
        # A column in which most values differ is free text, and not a label.
        if not self._is_label and len(counts) > max(counts.total() // 2, 1):
            return None
        bars = [Bar(label, count) for label, count in counts.most_common(_MAX_BARS)]
        if rest := counts.total() - sum(bar.value for bar in bars):
            bars.append(Bar(f"{len(counts) - _MAX_BARS:,} others", rest))
        return Chart(title, "", bars, is_histogram=False)


def throughput_chart(rows_by_second: Counter[int]) -> Chart | None:
    """Rows per second over time, from the number of rows written in each second of Unix time."""
    if len(rows_by_second) < 2:
        return None
    first, last = min(rows_by_second), max(rows_by_second)
    bins = min(_TIME_BINS, max(len(rows_by_second) // 2, 2))
    bin_seconds = (last - first) // bins + 1
    counts = Counter[int]()
    for second, rows in rows_by_second.items():
        counts[(second - first) // bin_seconds] += rows
    time_format = "%H:%M:%S" if last - first < 86_400 else "%b %d, %H:%M"
    bars = []
    for index in range(max(counts) + 1):
        start = datetime.fromtimestamp(first + index * bin_seconds, UTC)
        bars.append(Bar(start.strftime(time_format), counts[index] / bin_seconds))
    day = datetime.fromtimestamp(first, UTC).date()
    caption = f"By when their parts were written, from {day}, in UTC."
    return Chart("Rows per second", caption, bars, is_histogram=True)


def _edge_labels(edges: Floats) -> list[str]:
    """The edges as text, with as few digits as tell them apart."""
    for digits in range(3, 18):
        labels = [f"{x:,.0f}" if 10**digits <= abs(x) < 1e15 else f"{x:.{digits}g}" for x in edges]
        if len(set(labels)) == len(labels):
            break
    return labels
