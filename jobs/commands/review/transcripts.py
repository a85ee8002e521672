"""The reviewer for transcripts."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.jobs.commands.review.cards import Card, clipped
from shardwork.jobs.commands.review.distances import floats
from shardwork.jobs.commands.review.reviewer import Measure, Reviewer
from shardwork.jobs.commands.scoring.top_rows import Row
from shardwork.jobs.commands.scoring.wer import WordAligner
from shardwork.jobs.output.reader import OutputReader

_OWN_COLUMNS = ("text", "raw_text", "language", "duration", "confidence", "segments")
_NOTE_FORMATS = {"duration": "{:.1f} s", "language": "{:.20}", "confidence": "confidence {:.2f}"}


class TranscriptReviewer(Reviewer):
    """Compares transcripts word by word, and allows exporting them as subtitles."""

    main_columns = ("text",)
    required_columns = ("segments",)
    card_columns = ("duration",)
    export_formats = (*Reviewer.export_formats, "srt", "vtt")
    compares_words = True

    differences_caption = "Struck words are A's, and underlined ones B's."

    def audio_seconds(self, rows: pa.Table) -> float:
        if "duration" not in rows.column_names:
            return 0
        seconds = floats(rows["duration"])
        return float(seconds[np.isfinite(seconds)].sum())

    def report_columns(self, reader: OutputReader) -> list[str]:
        return [name for name in reader.answer_columns if name != "segments"]

    def measures(self, rows: pa.Table, answer_columns: Sequence[str]) -> list[Measure]:
        measures = []
        if "duration" in answer_columns:
            measures.append(Measure("Length, in seconds", rows["duration"]))
        if "confidence" in answer_columns:
            measures.append(Measure("Confidence", rows["confidence"], bounds=(0, 1)))
        if "language" in answer_columns:
            measures.append(Measure("Language", rows["language"], is_label=True))
        measures.append(Measure("Length, in characters", pc.utf8_length(rows["text"])))
        others = [name for name in answer_columns if name not in _OWN_COLUMNS]
        return measures + super().measures(rows, others)

    def card(self, reader: OutputReader, row: Row) -> Card:
        facts = [
            template.format(row[name])
            for name, template in _NOTE_FORMATS.items()
            if row.get(name) is not None
        ]
        return Card(row, note=" · ".join(facts), text=clipped(row["text"] or ""))

    def difference_card(
        self, b: OutputReader, old: Row, new: Row, columns: Sequence[str], *, raw: bool
    ) -> Card:
        card = self.card(b, new)
        card.set_word_diff(WordAligner(raw).diff(old["text"], new["text"]))
        return card
