"""The reviewers for answers that are right or wrong: labels, and a chat model's replies."""

from collections.abc import Sequence

import pyarrow as pa

from shardwork.connectors.errors import SetupError
from shardwork.jobs.commands.review.cards import Card, clipped
from shardwork.jobs.commands.review.reviewer import Measure, Reviewer
from shardwork.jobs.commands.scoring.accuracy import PairScorer, Scorer
from shardwork.jobs.commands.scoring.labels import LabelMatcher, LabelPairScorer, LabelScorer
from shardwork.jobs.commands.scoring.top_rows import Row
from shardwork.jobs.commands.scoring.wer import wer_step
from shardwork.jobs.output.reader import OutputReader

_ABOUT_A_REPLY = ("finish_reason", "input_tokens", "output_tokens")


class _MatchingReviewer(Reviewer):
    """Scores one column against `--reference FIELD`, or the one in `--reference COLUMN=FIELD`."""

    worst_caption = "Rows whose answer is not the reference's."

    def scorer(self, reader: OutputReader, reference: str, by: str | None, *, raw: bool) -> Scorer:
        return LabelScorer(self._matcher(reader, reference, raw=raw), by)

    def pair_scorer(
        self, a: OutputReader, b: OutputReader, reference: str, *, raw: bool
    ) -> PairScorer:
        field = reference.rpartition("=")[2]
        is_in_b = field in b.kept_fields and field not in a.kept_fields
        matcher = self._matcher(b if is_in_b else a, reference, raw=raw)
        if matcher.column not in self.compared_columns(a, b):
            raise SetupError(f"--reference: the outputs are not compared by {matcher.column}.")
        return LabelPairScorer(matcher, is_in_b=is_in_b)

    def _scored_column(self, reader: OutputReader, field: str) -> str:
        return self.main_columns[0]

    def _matcher(self, reader: OutputReader, reference: str, *, raw: bool) -> LabelMatcher:
        column, _, field = reference.rpartition("=")
        kept = reader.kept_column("--reference", field)
        column = column or self._scored_column(reader, field)
        if column not in reader.answer_columns:
            raise SetupError(f"--reference: {column} is not among {reader.answer_columns}.")
        return LabelMatcher(column, kept, raw=raw)


class LabelReviewer(_MatchingReviewer):
    """Counts labels, and compares the best of each row."""

    main_columns = ("label",)

    def measures(self, rows: pa.Table, answer_columns: Sequence[str]) -> list[Measure]:
        measures = [Measure("Labels", rows["label"], is_label=True)]
        if "score" in answer_columns:
            measures.append(Measure("Scores", rows["score"], bounds=(0, 1)))
        others = [name for name in answer_columns if name not in ("label", "score")]
        return measures + super().measures(rows, others)

    def card(self, reader: OutputReader, row: Row) -> Card:
        best = (f"{one['label']} {one['score'] or 0:.2f}" for one in row.get("labels") or ())
        card = super().card(reader, row | {"labels": ", ".join(best)})
        card.row, card.text = row, clipped(row["label"], 300)
        return card


class ReplyReviewer(_MatchingReviewer):
    """Compares replies by their typed columns or, if they have none, by their text."""

    required_columns = _ABOUT_A_REPLY

    def preview(self, row: Row, answer_columns: Sequence[str]) -> dict[str, str]:
        return super().preview(row, _answer_proper(answer_columns))

    def measures(self, rows: pa.Table, answer_columns: Sequence[str]) -> list[Measure]:
        names = [*_answer_proper(answer_columns), "input_tokens", "output_tokens"]
        return super().measures(rows, names)

    def scorer(self, reader: OutputReader, reference: str, by: str | None, *, raw: bool) -> Scorer:
        if reference == wer_step(reader).get("reference"):
            return Reviewer.scorer(self, reader, reference, by, raw=raw)
        return super().scorer(reader, reference, by, raw=raw)

    def compared_columns(self, a: OutputReader, b: OutputReader) -> list[str]:
        return _answer_proper([name for name in a.answer_columns if name in b.answer_columns])

    def _scored_column(self, reader: OutputReader, field: str) -> str:
        """The field's namesake, or the only column that it could be meant for."""
        columns = _answer_proper(reader.answer_columns)
        schema = reader.stored_job.settings.get("backend.schema") or {}
        choices = [name for name in columns if isinstance(schema.get(name), list)]
        namesakes = [name for name in columns if name == field.rpartition(".")[2]]
        for candidates in (namesakes, columns, choices):
            if len(candidates) == 1:
                return candidates[0]
        raise SetupError(
            f"--reference: say which of {', '.join(columns)} to score, as COLUMN={field}."
        )


def _answer_proper(columns: Sequence[str]) -> list[str]:
    typed = [name for name in columns if name not in ("text", "raw_response", *_ABOUT_A_REPLY)]
    return typed or [name for name in columns if name == "text"]
