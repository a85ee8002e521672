"""Builds a report in one pass over an output."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors import tables
from shardwork.connectors.errors import SetupError
from shardwork.jobs.commands.destination import REPORT, page_destination
from shardwork.jobs.commands.report.charts import Distributions, throughput_chart
from shardwork.jobs.commands.review.cards import Card, clipped
from shardwork.jobs.commands.review.pages import write_page
from shardwork.jobs.commands.review.registry import reviewer_for
from shardwork.jobs.commands.review.reviewer import Reviewer
from shardwork.jobs.commands.review.thumbnails import add_thumbnail
from shardwork.jobs.commands.scoring.accuracy import Accuracy, NoMatchingRows, Scorer, WorstRow
from shardwork.jobs.commands.scoring.top_rows import TopRows
from shardwork.jobs.output.database import TempDatabase
from shardwork.jobs.output.format import COMMON_COLUMNS
from shardwork.jobs.output.reader import OutputReader
from shardwork.jobs.output.versions import rows_by_version
from shardwork.jobs.summary import Summary

_EXAMPLES_PER_CAUSE = 5
_SUMMARY_KEYS = {
    "output",
    "rows",
    "succeeded",
    "failed",
    "causes",
    "versions",
    "pending",
    "complete",
    "running",
    "input_tokens",
    "output_tokens",
    "cost",
    "cost_reserved",
}


def report(
    location: str,
    *,
    to: str | None = None,
    reference: str | None = None,
    by: str | None = None,
    raw: bool = False,
    media: bool = True,
) -> dict[str, Any]:
    """Write the page, and return what `report --json` prints."""
    reader = OutputReader(location)
    reviewer = reviewer_for(reader.task_columns)
    destination = page_destination(to or reader.output.own(REPORT), reader)
    columns = [*COMMON_COLUMNS.names, *reviewer.report_columns(reader)]
    scorer = None
    if reference := reference or reviewer.default_reference(reader):
        group_column = reader.kept_column("--by", by) if by else None
        scorer = reviewer.scorer(reader, reference, group_column, raw=raw)
        columns += scorer.columns
    elif by or raw:
        raise SetupError("--by and --raw need --reference.")

    with TempDatabase() as database:
        stats = _ReportStats(reader, reviewer, database)
        for table in reader.tables(columns):
            stats.add(table)
            if scorer:
                scorer.add(table)
        charts = stats.distributions.charts()
    accuracy, worst_rows = _finish_scoring(scorer, reader)

    cards = {
        "worst": [_worst_card(reviewer, reader, worst) for worst in worst_rows],
        "least_confident": [reviewer.card(reader, row) for row in stats.least_confident.rows],
        "random": [reviewer.card(reader, row) for row in stats.random_sample.rows],
    }
    if media:
        for section in cards.values():
            for card in section:
                add_thumbnail(card, reader)
    summary = stats.summary()
    page = write_page(
        "report.html",
        destination,
        reader=reader,
        reviewer=reviewer,
        summary=summary,
        speed=reader.output.speed(),
        audio_seconds=stats.audio_seconds,
        throughput=throughput_chart(stats.rows_by_second),
        examples=stats.failure_examples,
        charts=charts,
        accuracy=accuracy,
        cards=cards,
    )
    return {
        "report": page,
        **summary.model_dump(include=_SUMMARY_KEYS),
        "accuracy": accuracy.model_dump() if accuracy else None,
        "distributions": {chart.title: dict(chart.bars) for chart in charts},
    }


class _ReportStats:
    """The counts, examples and distributions of a report, collected a table at a time."""

    def __init__(self, reader: OutputReader, reviewer: Reviewer, database: TempDatabase) -> None:
        self._reader = reader
        self._reviewer = reviewer
        self._random = np.random.default_rng(0)
        self._rows = 0
        self._causes = Counter[str]()
        self.failure_examples: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self.rows_by_second = Counter[int]()
        self.audio_seconds = 0.0
        self.random_sample = TopRows()
        self.least_confident = TopRows()
        self.distributions = Distributions(database, reader.summary.succeeded)

    def add(self, table: pa.Table) -> None:
        self._rows += len(table)
        for entry in pc.value_counts(table["processed_at"].cast(pa.int64())).to_pylist():
            self.rows_by_second[entry["values"] // 1_000_000] += entry["counts"]
        self._add_failures(table)
        if succeeded := tables.where(table, pc.is_null(table["error"])):
            self._add_answers(succeeded)

    def summary(self) -> Summary:
        """The output's summary, with the counts of the rows that were read."""
        failed = self._causes.total()
        counts = {
            "rows": self._rows,
            "succeeded": self._rows - failed,
            "failed": failed,
            "causes": dict(self._causes.most_common()),
            "versions": rows_by_version(self._reader.output, self._reader.state),
        }
        return self._reader.summary.model_copy(update=counts)

    def _add_failures(self, table: pa.Table) -> None:
        for entry in pc.value_counts(table["error"].drop_null()).to_pylist():
            cause = entry["values"]
            self._causes[cause] += entry["counts"]
            examples = self.failure_examples[cause]
            if wanted := _EXAMPLES_PER_CAUSE - len(examples):
                failed = tables.where(table, pc.equal(table["error"], cause).fill_null(False))
                for row in failed[:wanted].to_pylist():
                    examples.append((clipped(row["id"], 200), clipped(row["error_message"])))

    def _add_answers(self, rows: pa.Table) -> None:
        columns = self._reader.answer_columns
        self.random_sample.add(rows, self._random.random(len(rows)))
        confidence = self._reviewer.confidence(rows, columns)
        if confidence is not None:
            self.least_confident.add(rows, confidence)
        self.audio_seconds += self._reviewer.audio_seconds(rows)
        self.distributions.add(self._reviewer.measures(rows, columns), len(rows))


def _finish_scoring(
    scorer: Scorer | None, reader: OutputReader
) -> tuple[Accuracy | None, list[WorstRow]]:
    if scorer is None:
        return None, []
    try:
        return scorer.finish()
    except NoMatchingRows:
        if reader.summary.complete:
            raise
        return None, []


def _worst_card(reviewer: Reviewer, reader: OutputReader, worst: WorstRow) -> Card:
    card = reviewer.card(reader, worst.row)
    card.note = worst.note or card.note
    card.set_word_diff(worst.word_diff)
    card.set_reference_boxes(worst.true_boxes)
    return card
