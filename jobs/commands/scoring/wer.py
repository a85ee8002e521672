"""Word error rate (WER) against a kept field, as jiwer counts it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jiwer
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors.errors import SetupError
from shardwork.inference.normalizers import DESCRIPTIONS, Normalizer, normalize
from shardwork.jobs.commands.scoring.accuracy import (
    Accuracy,
    AccuracyChange,
    Counts,
    GroupedRatios,
    RatioEstimator,
    WorstRow,
)
from shardwork.jobs.commands.scoring.top_rows import TopRows
from shardwork.jobs.output.reader import OutputReader

_SMOOTHING_WORDS = 5


@dataclass(frozen=True)
class WordAligner:
    """Normalizes texts and aligns them word by word."""

    normalizer: Normalizer = "basic"

    @classmethod
    def of(cls, *, raw: bool) -> "WordAligner":
        """With `raw`, case and punctuation count."""
        return cls("none" if raw else "basic")

    def normalize(self, text: str | None) -> str:
        return normalize(text, self.normalizer)

    def errors(
        self, references: Sequence[str | None], hypotheses: Sequence[str | None]
    ) -> tuple[Counts, Counts]:
        """For each row, its word errors and the number of words in its reference."""
        expected = list(map(self.normalize, references))
        actual = list(map(self.normalize, hypotheses))
        words = np.array([text.count(" ") + 1 if text else 0 for text in expected], np.int64)
        errors = np.zeros_like(words)
        if rows := [row for row, text in enumerate(actual) if text != expected[row]]:
            aligned = _align([expected[row] for row in rows], [actual[row] for row in rows])
            errors[rows] = list(map(_edit_count, aligned.alignments))
        return errors, words

    def diff(self, reference: str | None, hypothesis: str | None) -> list[tuple[str, str]]:
        """Runs of words, each marked as `same`, `deleted` or `inserted`."""
        aligned = _align([self.normalize(reference)], [self.normalize(hypothesis)])
        runs = []
        for chunk in aligned.alignments[0]:
            old = " ".join(aligned.references[0][chunk.ref_start_idx : chunk.ref_end_idx])
            new = " ".join(aligned.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx])
            if chunk.type == "equal":
                runs.append(("same", old))
            else:
                runs += [("deleted", old), ("inserted", new)]
        return [(kind, words) for kind, words in runs if words]


class WerScorer:
    """The WER of an output's `text` column: overall, by group, and its worst rows."""

    def __init__(self, reference: str, by: str | None, aligner: WordAligner) -> None:
        self._reference = reference
        self._by = by
        self._aligner = aligner
        self.columns = [reference, by] if by else [reference]
        self._all = RatioEstimator()
        self._succeeded = RatioEstimator()
        self._groups = GroupedRatios(by)
        self._unscored = 0
        self._worst = TopRows()

    def add(self, table: pa.Table) -> None:
        self._unscored += table[self._reference].null_count
        table = table.filter(pc.is_valid(table[self._reference]))
        if not table:
            return
        references = table[self._reference].to_pylist()
        errors, words = self._aligner.errors(references, _hypotheses(table))
        succeeded = table["error"].is_null().to_numpy()
        self._all.add(errors, words)
        self._succeeded.add(errors[succeeded], words[succeeded])
        has_errors = succeeded & (errors > 0)
        self._worst.add(table, np.where(has_errors, -smoothed_rate(errors, words), np.nan))
        self._groups.add(table, errors, words)

    def finish(self) -> tuple[Accuracy, list[WorstRow]]:
        accuracy = Accuracy(
            metric="WER",
            value=self._all.value,
            without_failed=self._succeeded.value,
            rows=self._all.rows,
            failed=self._all.rows - self._succeeded.rows,
            unscored=self._unscored,
            method=_method(self._reference, self._aligner),
            by=self._by,
            groups=sorted(self._groups.accuracies(), key=lambda group: -(group.value or 0)),
        )
        worst = [
            WorstRow(row, word_diff=self._aligner.diff(row[self._reference], row["text"]))
            for row in self._worst.rows
        ]
        return accuracy, worst


class WerPairScorer:
    """The change in WER between two outputs, of which one has the reference column."""

    def __init__(self, reference: str, aligner: WordAligner, *, is_in_b: bool) -> None:
        self._reference = reference
        self._aligner = aligner
        self._is_in_b = is_in_b
        self.columns: tuple[list[str], list[str]]
        self.columns = ([], [reference]) if is_in_b else ([reference], [])
        self._a = RatioEstimator()
        self._b = RatioEstimator()
        self._change = RatioEstimator()
        self._failed_in_a = 0
        self._failed_in_b = 0

    def add(self, a: pa.Table, b: pa.Table) -> None:
        column = (b if self._is_in_b else a)[self._reference]
        references = column.drop_null().to_pylist()
        a, b = a.filter(column.is_valid()), b.filter(column.is_valid())
        errors_a, words = self._aligner.errors(references, _hypotheses(a))
        errors_b, _ = self._aligner.errors(references, _hypotheses(b))
        self._a.add(errors_a, words)
        self._b.add(errors_b, words)
        self._change.add(errors_b - errors_a, words)
        self._failed_in_a += len(a) - a["error"].null_count
        self._failed_in_b += len(b) - b["error"].null_count

    def finish(self) -> AccuracyChange:
        return AccuracyChange(
            metric="WER",
            a=self._a.value,
            b=self._b.value,
            change=self._change.value,
            interval=self._change.interval,
            rows=self._change.rows,
            failed=(self._failed_in_a, self._failed_in_b),
            method=_method(self._reference, self._aligner),
        )


def smoothed_rate(errors: Counts, words: Counts) -> npt.NDArray[np.float64]:
    """An error rate for ranking rows. It is damped, since short rows reach any rate by chance."""
    return errors / (words + _SMOOTHING_WORDS)


def wer_step(reader: OutputReader) -> dict[str, Any]:
    """The settings of the job's `wer` step, if it has one."""
    steps = reader.stored_job.settings.get("steps", ())
    return next((step for step in steps if step["type"] == "wer"), {})


def reference_column(reader: OutputReader, reference: str) -> str:
    """The column that `--reference` names, after checking that WER applies to the output."""
    if "text" not in reader.answer_columns or reader.schema.field("text").type != pa.string():
        raise SetupError(
            "--reference scores text, labels and detections, and this output has none."
        )
    column = reader.kept_column("--reference", reference)
    if reader.schema.field(column).type not in (pa.string(), pa.large_string()):
        raise SetupError(f"--reference: the kept field {reference!r} is not text.")
    return column


def _hypotheses(rows: pa.Table) -> list[str | None]:
    """A failed row may have kept the text of its bad reply."""
    texts: list[str | None] = pc.if_else(rows["error"].is_null(), rows["text"], None).to_pylist()
    return texts


def _method(column: str, aligner: WordAligner) -> str:
    how = DESCRIPTIONS[aligner.normalizer]
    return f"Words are compared with {column} {how}. A failed row counts with all its words missed."


def _align(references: list[str], hypotheses: list[str]) -> jiwer.WordOutput:
    split = jiwer.ReduceToListOfListOfWords()
    return jiwer.process_words(references, hypotheses, split, split)


def _edit_count(chunks: list[jiwer.AlignmentChunk]) -> int:
    return sum(
        max(chunk.ref_end_idx - chunk.ref_start_idx, chunk.hyp_end_idx - chunk.hyp_start_idx)
        for chunk in chunks
        if chunk.type != "equal"
    )
