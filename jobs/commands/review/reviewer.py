"""The `Reviewer` interface: all that the commands know about what a task's answers mean."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors.errors import SetupError
from shardwork.inference.columns import is_text
from shardwork.inference.rows import kept_column
from shardwork.jobs.commands.review import distances
from shardwork.jobs.commands.review.cards import Card, clipped, excerpts
from shardwork.jobs.commands.review.distances import Floats, floats
from shardwork.jobs.commands.scoring.accuracy import PairScorer, Scorer
from shardwork.jobs.commands.scoring.top_rows import Row
from shardwork.jobs.commands.scoring.wer import (
    WerPairScorer,
    WerScorer,
    WordAligner,
    reference_column,
    wer_step,
)
from shardwork.jobs.output.reader import OutputReader

_CONFIDENCE_COLUMNS = ("confidence", "score", "probability")
# These hold an endpoint's whole response, which may include a time or a request id.
_RESPONSE_COLUMNS = ("prediction", "raw_response")
_MAX_KEPT_FIELDS = 6
_MAX_ANSWER_FIELDS = 12


class Measure(NamedTuple):
    """Values for one chart: numbers for a histogram, and anything else for a bar chart."""

    title: str
    values: pa.Array | pa.ChunkedArray
    bounds: tuple[float, float] | None = None
    """The histogram's range, as long as all values lie within it."""
    is_label: bool = False
    """Chart the values even if few of them repeat."""


class Reviewer:
    """Charts, compares, scores and displays answers of any type.

    A task works with this class as it is. A subclass adds what is special to one kind of answer.
    """

    main_columns: tuple[str, ...] = ()
    """The columns that are the answer proper. If there are none, every answer column is."""
    required_columns: tuple[str, ...] = ()
    """The other columns that a task must declare to get this reviewer."""
    card_columns: tuple[str, ...] = ()
    """The columns that `difference_card` reads besides the compared ones."""
    export_formats: tuple[str, ...] = ("parquet", "jsonl", "csv")
    compares_words = False
    """Whether `text` is compared word by word even with no `--reference`."""

    worst_caption = "Struck words are the reference's, and underlined ones the model's."
    confidence_caption = "By the model's own score."
    differences_caption = "From A to B."

    def preview(self, row: Row, answer_columns: Sequence[str]) -> dict[str, str]:
        """A row's id and answer as short texts, for `plan`."""
        names = ("id", *(self.main_columns or answer_columns))
        return {name: clipped(row[name], 200) for name in names}

    def audio_seconds(self, rows: pa.Table) -> float:
        """The total length of these rows' audio, if they have any."""
        return 0

    def report_columns(self, reader: OutputReader) -> list[str]:
        """The columns that a report reads besides the common ones."""
        return [*reader.kept_columns, *reader.answer_columns]

    def measures(self, rows: pa.Table, answer_columns: Sequence[str]) -> list[Measure]:
        """What to chart for a table of succeeded rows."""
        measures = []
        for name in answer_columns:
            values = rows[name]
            if pa.types.is_list(values.type):
                values = pc.list_flatten(values)
            if _can_be_charted(values.type):
                measures.append(Measure(name, values))
        return measures

    def confidence(self, rows: pa.Table, answer_columns: Sequence[str]) -> Floats | None:
        """The model's confidence in each row, or None if it gives none."""
        for name in _CONFIDENCE_COLUMNS:
            if name in answer_columns and pa.types.is_floating(rows[name].type):
                return floats(rows[name])
        return None

    def default_reference(self, reader: OutputReader) -> str | None:
        """The kept field that the job's own `wer` step compares with, if the output has it."""
        field = wer_step(reader).get("reference")
        if field not in reader.kept_fields or "text" not in reader.answer_columns:
            return None
        return (
            field
            if is_text(reader.schema.field(kept_column(field, reader.schema.names)).type)
            else None
        )

    def scorer(self, reader: OutputReader, reference: str, by: str | None, *, raw: bool) -> Scorer:
        """The scorer for `report --reference`. `by` is the column to group by."""
        column, step = reference_column(reader, reference), wer_step(reader)
        is_the_steps = (
            step and kept_column(step["reference"], reader.schema.names) == column and not raw
        )
        aligner = WordAligner(step["normalizer"]) if is_the_steps else WordAligner.of(raw=raw)
        return WerScorer(column, by, aligner)

    def card(self, reader: OutputReader, row: Row) -> Card:
        """A succeeded row as a page shows it."""
        # Pages get forwarded, so they show only those input fields that the job kept.
        kept = reader.kept_columns[:_MAX_KEPT_FIELDS]
        names = [*kept, *reader.answer_columns[:_MAX_ANSWER_FIELDS]]
        return Card(row, fields=[(name, clipped(row[name], 300)) for name in names])

    def compared_columns(self, a: OutputReader, b: OutputReader) -> list[str]:
        """The columns that decide whether two outputs agree on a row."""
        if self.main_columns:
            return list(self.main_columns)
        shared = [name for name in a.answer_columns if name in b.answer_columns]
        return [name for name in shared if name not in _RESPONSE_COLUMNS] or shared[:1]

    def distances(
        self, name: str, old: pa.ChunkedArray, new: pa.ChunkedArray, aligner: WordAligner | None
    ) -> Floats:
        """For each row, how far apart its two values of one column are. 0 means that they agree."""
        if name == "text" and aligner:
            return distances.of_words(old, new, aligner)
        if name in _RESPONSE_COLUMNS and old.type == new.type == pa.string():
            return distances.of_json(old, new)
        return distances.of_values(old, new)

    def similarities(self, a: pa.Table, b: pa.Table) -> Floats | None:
        """For answers that are vectors: the cosine of each pair."""
        return None

    def pair_scorer(
        self, a: OutputReader, b: OutputReader, reference: str, *, raw: bool
    ) -> PairScorer:
        """The scorer for `compare --reference`."""
        if "text" not in self.compared_columns(a, b):
            raise SetupError("--reference scores text, labels and detections.")
        is_in_b = reference in b.kept_fields and reference not in a.kept_fields
        column = reference_column(b if is_in_b else a, reference)
        return WerPairScorer(column, WordAligner.of(raw=raw), is_in_b=is_in_b)

    def difference(self, old: Row, new: Row, columns: Sequence[str]) -> tuple[str, str]:
        """The parts of two answers that differ, as short texts."""
        if len(columns) == 1:
            return excerpts(old[columns[0]], new[columns[0]])
        names = [name for name in columns if old[name] != new[name]]
        return excerpts({name: old[name] for name in names}, {name: new[name] for name in names})

    def difference_card(
        self, b: OutputReader, old: Row, new: Row, columns: Sequence[str], *, raw: bool
    ) -> Card:
        """B's row as a page shows it, marked with how it differs from A's."""
        names = [name for name in columns if old[name] != new[name]][:_MAX_ANSWER_FIELDS]
        fields = [(name, " → ".join(excerpts(old[name], new[name]))) for name in names]
        return Card(new, fields=fields)


def _can_be_charted(type: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_string, pa.types.is_boolean)
    return any(check(type) for check in checks)
