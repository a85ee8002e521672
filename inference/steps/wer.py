"""The `wer` step: each row's word error rate against a kept field."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from shardwork.inference.normalizers import Normalizer, normalize
from shardwork.inference.rows import Answer, kept_column
from shardwork.inference.steps.base import Step, StepCall, StepContext, StepError, row_by_row

if TYPE_CHECKING:
    import pyarrow as pa

WER = "wer"


class WerStep(Step):
    """Adds the column `wer`, a fraction. It is null where the reference is."""

    type: Literal["wer"]
    field: str = Field(alias="reference", description="The kept field with the true text.")
    normalizer: Normalizer = Field(
        "basic",
        description="`basic` ignores case and punctuation, as `report` does. `english` is "
        "Whisper's, which also unifies numbers, contractions and spelling.",
    )

    @property
    def packages(self) -> tuple[str, ...]:
        return "jiwer", "whisper-normalizer"

    def check_job(self, task_columns: Sequence[str], kept_fields: Sequence[str]) -> None:
        if self.field not in kept_fields:
            raise ValueError(f"reference: {self.field} must be a kept field. Add it to input.keep")
        if task_columns and "text" not in task_columns:
            raise ValueError("wer compares the column `text`, which this task lacks")

    def check(self, context: StepContext) -> Sequence[pa.Field]:
        import pyarrow as pa

        return [pa.field(WER, pa.float64())]

    def load(self, context: StepContext, threads: int, gpu: bool) -> StepCall:
        import jiwer

        split = jiwer.ReduceToListOfListOfWords()

        def score(item: Any, row: Answer) -> Answer:
            if "text" not in row:
                raise StepError("wer compares the column `text`, which the answer lacks.")
            reference = row.get(kept_column(self.field, row))
            if reference is None:
                return {**row, WER: None}
            expected = normalize(str(reference), self.normalizer)
            counts = jiwer.process_words(
                expected, normalize(row["text"], self.normalizer), split, split
            )
            errors = counts.substitutions + counts.deletions + counts.insertions
            return {**row, WER: errors / max(len(expected.split()), 1)}

        return row_by_row(score)
