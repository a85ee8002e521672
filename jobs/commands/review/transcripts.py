"""The reviewer for transcripts."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.inference.steps.wer import WER
from shardwork.jobs.commands.review.cards import Card, clipped
from shardwork.jobs.commands.review.distances import floats
from shardwork.jobs.commands.review.reviewer import Measure, Reviewer
from shardwork.jobs.commands.scoring.top_rows import Row
from shardwork.jobs.commands.scoring.wer import WordAligner, wer_step
from shardwork.jobs.output.reader import OutputReader

_OWN_COLUMNS = ("text", "raw_text", "language", "duration", "confidence", "segments")
_NOTE_FORMATS = {
    "duration": "{:.1f} s",
    "language": "{:.20}",
    "confidence": "confidence {:.2f}",
    WER: "WER {:.0%}",
}
_MAX_TURNS = 8


class TranscriptReviewer(Reviewer):
    """Compares transcripts word by word, and allows exporting them as subtitles."""

    main_columns = ("text",)
    required_columns = ("segments",)
    card_columns = ("duration",)
    export_formats = (*Reviewer.export_formats, "srt", "vtt", "rttm", "nemo")
    compares_words = True

    differences_caption = "Struck words are A's, and underlined ones B's."

    def audio_seconds(self, rows: pa.Table) -> float:
        if "duration" not in rows.column_names:
            return 0
        seconds = floats(rows["duration"])
        return float(seconds[np.isfinite(seconds)].sum())

    def report_columns(self, reader: OutputReader) -> list[str]:
        return [
            name
            for name in reader.answer_columns
            if name != "segments" or _has_speakers(reader.schema)
        ]

    def measures(self, rows: pa.Table, answer_columns: Sequence[str]) -> list[Measure]:
        measures = []
        if "duration" in answer_columns:
            measures.append(Measure("Length, in seconds", rows["duration"]))
        if "confidence" in answer_columns:
            measures.append(Measure("Confidence", rows["confidence"], bounds=(0, 1)))
        if "language" in answer_columns:
            measures.append(Measure("Language", rows["language"], is_label=True))
        measures.append(Measure("Length, in characters", pc.utf8_length(rows["text"])))
        if _has_speakers(rows.schema):
            measures += _speaker_measures(rows["segments"])
        others = [name for name in answer_columns if name not in _OWN_COLUMNS]
        return measures + super().measures(rows, others)

    def card(self, reader: OutputReader, row: Row) -> Card:
        facts = [
            template.format(row[name])
            for name, template in _NOTE_FORMATS.items()
            if row.get(name) is not None and (name != WER or wer_step(reader))
        ]
        note = " · ".join(facts)
        if turns := _turns(row.get("segments") or ()):
            return Card(row, note=note, fields=turns)
        return Card(row, note=note, text=clipped(row["text"] or ""))

    def difference_card(
        self, b: OutputReader, old: Row, new: Row, columns: Sequence[str], *, raw: bool
    ) -> Card:
        card = self.card(b, new)
        card.set_word_diff(WordAligner.of(raw=raw).diff(old["text"], new["text"]))
        return card


def _has_speakers(schema: pa.Schema) -> bool:
    return (
        "segments" in schema.names and "speaker" in schema.field("segments").type.value_type.names
    )


def _speaker_measures(segments: pa.ChunkedArray) -> list[Measure]:
    speakers = pc.struct_field(pc.list_flatten(segments), "speaker")
    pairs = pa.table({"row": pc.list_parent_indices(segments), "speaker": speakers})
    counts = pairs.group_by("row").aggregate([("speaker", "count_distinct")])
    return [
        Measure("Speakers in a recording", counts["speaker_count_distinct"]),
        Measure("Segments by speaker", speakers, is_label=True),
    ]


def _turns(segments: Sequence[Row]) -> list[tuple[str, str]]:
    """A row's first turns, each with its speaker. Empty if it has no speakers."""
    if not any(segment.get("speaker") for segment in segments):
        return []
    turns = [
        (clipped(speaker or "?", 40), clipped(" ".join(one["text"] or "" for one in run), 200))
        for speaker, run in groupby(segments, lambda segment: segment["speaker"])
    ]
    more = [("…", f"{len(turns) - _MAX_TURNS:,} more")] if len(turns) > _MAX_TURNS else []
    return turns[:_MAX_TURNS] + more
