"""Compares two outputs row by row, and says how the second differs from the first."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from shardwork.connectors.errors import SetupError
from shardwork.jobs.commands.compare.join import IdJoin
from shardwork.jobs.commands.destination import page_destination
from shardwork.jobs.commands.review.cards import Card, clipped
from shardwork.jobs.commands.review.distances import of_json
from shardwork.jobs.commands.review.pages import write_page
from shardwork.jobs.commands.review.registry import reviewer_for
from shardwork.jobs.commands.review.thumbnails import add_thumbnail
from shardwork.jobs.commands.scoring.accuracy import AccuracyChange
from shardwork.jobs.commands.scoring.top_rows import TopRows
from shardwork.jobs.commands.scoring.wer import WordAligner
from shardwork.jobs.output.database import DEFAULT_LIMITS, DatabaseLimits, TempDatabase
from shardwork.jobs.output.reader import OutputReader

_MAX_EXAMPLES = 5


class ComparedOutput(BaseModel):
    """The totals of one of the two outputs."""

    output: str
    model: str
    rows: int
    failed: int
    rows_per_second: float | None
    only_here: int = 0


class Comparison(BaseModel, serialize_by_alias=True):
    """The result of `compare`, as `--json` prints it."""

    a: ComparedOutput
    b: ComparedOutput
    joined: int = 0
    both_succeeded: int = 0
    agreeing: int = 0
    agreement: float | None = None
    mean_cosine: float | None = None
    """For embeddings."""
    fixed: int = Field(default=0, serialization_alias="mended")
    """Rows that failed only in A."""
    newly_failed: int = 0
    both_failed: int = 0
    speedup: float | None = None
    fixed_examples: list[dict[str, str]] = Field(default=[], serialization_alias="mended_examples")
    newly_failed_examples: list[dict[str, str]] = []
    largest_differences: list[dict[str, Any]] = []
    accuracy: AccuracyChange | None = None
    warnings: list[str] = []
    page: str | None = None


def compare(
    first: str,
    second: str,
    *,
    reference: str | None = None,
    raw: bool = False,
    to: str | None = None,
    media: bool = True,
    limits: DatabaseLimits = DEFAULT_LIMITS,
) -> Comparison:
    """Compare the outputs at two locations, and also write a page if `to` is given."""
    a, b = OutputReader(first), OutputReader(second)
    if a.task.columns != b.task.columns:
        raise SetupError(
            f"The outputs have different tasks: {a.task_name} in {a.name}, and {b.task_name} in "
            f"{b.name}."
        )
    for reader in (a, b):
        if not reader.summary.rows:
            raise SetupError(f"{reader.name} has no rows yet.")
    destination = page_destination(to, a, b) if to else None
    comparer = _Comparer(a, b, reference, raw=raw)
    with TempDatabase(limits) as database:
        join = IdJoin(database, *comparer.inputs())
        for rows_a, rows_b in join.pairs():
            comparer.add(rows_a, rows_b)
    result = comparer.finish(join)
    if destination:
        cards = comparer.cards()
        if media:
            for card in cards:
                add_thumbnail(card, b)
        result.page = write_page(
            "compare.html", destination, result=result, cards=cards, reviewer=comparer.reviewer
        )
    return result


class _Comparer:
    """Builds a `Comparison` from the joined rows, a pair of tables at a time."""

    def __init__(self, a: OutputReader, b: OutputReader, reference: str | None, *, raw: bool):
        self._a = a
        self._b = b
        self._raw = raw
        self.reviewer = reviewer_for(
            pa.schema([field for field in a.task_columns if field in b.task_columns])
        )
        self._columns = self.reviewer.compared_columns(a, b)
        if not self._columns:
            raise SetupError(
                f"The outputs share no answer column: {a.answer_columns} and {b.answer_columns}."
            )
        self._scorer = self.reviewer.pair_scorer(a, b, reference, raw=raw) if reference else None
        self._aligner = (
            WordAligner.of(raw=raw) if reference or self.reviewer.compares_words else None
        )
        self._largest = TopRows()
        self._cosines: list[float] = []
        self._result = Comparison(a=_totals(a), b=_totals(b), warnings=a.warnings + b.warnings)

    def inputs(self) -> tuple[Iterator[pa.Table], Iterator[pa.Table]]:
        """The rows of A and of B, with only the columns that are needed."""
        columns = ["id", "source", "error", "error_message", *self._columns]
        shared = set(self._a.answer_columns) & set(self._b.answer_columns)
        columns += [name for name in self.reviewer.card_columns if name in shared]
        extra_a, extra_b = self._scorer.columns if self._scorer else ([], [])
        return self._a.tables(columns + extra_a), self._b.tables(columns + extra_b)

    def add(self, a: pa.Table, b: pa.Table) -> None:
        result = self._result
        ok_in_a = a["error"].is_null().to_numpy()
        ok_in_b = b["error"].is_null().to_numpy()
        fixed = a.filter(~ok_in_a & ok_in_b)
        newly_failed = b.filter(ok_in_a & ~ok_in_b)
        result.joined += len(a)
        result.fixed += len(fixed)
        result.newly_failed += len(newly_failed)
        result.both_failed += int((~ok_in_a & ~ok_in_b).sum())
        _add_examples(result.fixed_examples, fixed)
        _add_examples(result.newly_failed_examples, newly_failed)
        ok_in_both = ok_in_a & ok_in_b
        if ok_in_both.any():
            self._add_answers(a.filter(ok_in_both), b.filter(ok_in_both))
        if self._scorer:
            self._scorer.add(a, b)

    def finish(self, join: IdJoin) -> Comparison:
        result = self._result
        if not result.joined:
            raise SetupError(
                "The outputs share no id. Give both jobs the same input.id or input.root."
            )
        result.a.only_here, result.b.only_here = join.unmatched()
        if join.has_repeated_ids:
            result.warnings.append(
                "Some ids are repeated. Their rows are paired in order of source."
            )
        if result.both_succeeded:
            result.agreement = result.agreeing / result.both_succeeded
        if self._cosines:
            result.mean_cosine = sum(self._cosines) / result.both_succeeded
        if result.a.rows_per_second and result.b.rows_per_second:
            result.speedup = result.b.rows_per_second / result.a.rows_per_second
        for pair in self._largest.rows:
            old, new = self.reviewer.difference(pair["a"], pair["b"], self._columns)
            result.largest_differences.append({"id": pair["a"]["id"], "a": old, "b": new})
        if self._scorer:
            result.accuracy = self._scorer.finish()
        return result

    def cards(self) -> list[Card]:
        """The cards of the largest differences."""
        return [
            self.reviewer.difference_card(
                self._b, pair["a"], pair["b"], self._columns, raw=self._raw
            )
            for pair in self._largest.rows
        ]

    def _add_answers(self, a: pa.Table, b: pa.Table) -> None:
        distances = np.zeros(len(a))
        for name in self._columns:
            old, new = _as_stored(a[name]), _as_stored(b[name])
            if isinstance(a[name].type, pa.JsonType) and a[name].type == b[name].type:
                distances += of_json(old, new)
            else:
                distances += self.reviewer.distances(name, old, new, self._aligner)
        if (cosines := self.reviewer.similarities(a, b)) is not None:
            self._cosines.append(float(cosines.sum()))
        self._result.both_succeeded += len(a)
        self._result.agreeing += int((distances == 0).sum())
        pairs = pa.table({"a": a.to_struct_array(), "b": b.to_struct_array()})
        self._largest.add(pairs, np.where(distances > 0, -distances, np.nan))


def _as_stored(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow computes nothing on an extension type, such as uuid or a tensor."""
    is_extension = isinstance(column.type, pa.BaseExtensionType)
    return column.cast(column.type.storage_type) if is_extension else column


def _totals(reader: OutputReader) -> ComparedOutput:
    return ComparedOutput(
        output=reader.name,
        model=reader.model,
        rows=reader.summary.rows,
        failed=reader.summary.failed,
        rows_per_second=reader.output.speed(),
    )


def _add_examples(examples: list[dict[str, str]], failed_rows: pa.Table) -> None:
    for row in failed_rows.slice(0, _MAX_EXAMPLES - len(examples)).to_pylist():
        examples.append(
            {
                "id": clipped(row["id"], 200),
                "error": row["error"],
                "error_message": clipped(row["error_message"], 300),
            }
        )
