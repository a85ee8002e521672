"""Transcript assembly: joins the hypotheses of a recording's windows into its output columns."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from shardwork.inference.media.audio.excerpt import Excerpt
from shardwork.inference.media.audio.recording import RATE, Track
from shardwork.inference.models.speech.recognizer import (
    WRITTEN_WITHOUT_SPACES,
    DecodeOptions,
    Hypothesis,
    Word,
)
from shardwork.inference.models.speech.segments import group_into_segments, to_track_times


class Passage(NamedTuple):
    """One window's hypothesis, with the window's offset in the excerpt and length in samples."""

    offset: int
    length: int
    hypothesis: Hypothesis


@dataclass
class Transcript:
    """The passages that have been decoded from one track."""

    track: Track
    excerpt: Excerpt
    passages: list[Passage] = field(default_factory=list)

    def segments(self, *, with_words: bool) -> Iterator[dict[str, Any]]:
        """Yield the track's entries for the `segments` column."""
        for offset, length, hypothesis in self.passages:
            if hypothesis.words:
                words = list(
                    to_track_times(hypothesis.words, offset, self.excerpt, self.track.speech)
                )
            else:
                # Without word times, the whole window becomes one segment.
                whole_window = Word(0, length / RATE, hypothesis.text)
                words = list(to_track_times([whole_window], offset, self.excerpt, None))
            for group in group_into_segments(words):
                word_records = [{**word._asdict(), "text": word.text.strip()} for word in group]
                yield {
                    "start": group[0].start,
                    "end": group[-1].end,
                    "text": "".join(word.text for word in group).strip(),
                    "channel": self.track.channel,
                    "words": word_records if with_words and hypothesis.words else None,
                }


def transcript_columns(
    transcripts: Sequence[Transcript], requested: str | None, options: DecodeOptions
) -> dict[str, Any]:
    """Return a row's columns from its tracks. `requested` is the job's or the row's language."""
    passages = [passage for transcript in transcripts for passage in transcript.passages]
    texts = None
    segments = None
    if options.timestamps:
        segments = [
            segment
            for transcript in transcripts
            for segment in transcript.segments(with_words=options.words)
        ]
        segments.sort(key=lambda segment: segment["start"])
        if len(transcripts) > 1:
            texts = [segment["text"] for segment in segments]
    return {**merge_passages(passages, requested, texts), "segments": segments}


def merge_passages(
    passages: Sequence[Passage], requested: str | None, texts: Sequence[str] | None = None
) -> dict[str, Any]:
    """Merge passages into the `text`, `language` and `confidence` columns.

    `texts` replaces the passages' own texts, to interleave the segments of several channels.
    """
    language = _dominant_language(passages) or requested
    if texts is None:
        texts = [passage.hypothesis.text for passage in passages]
    return {
        "text": _join_texts(texts, unspaced=language in WRITTEN_WITHOUT_SPACES),
        "language": language,
        "confidence": _mean_confidence([passage.hypothesis for passage in passages]),
    }


def _join_texts(texts: Sequence[str], *, unspaced: bool) -> str:
    """Join texts with spaces. In an unspaced language, only words in Latin letters get them."""
    joined = list(texts[:1])
    for before, text in pairwise(texts):
        touching = unspaced and not (before[-1:].isascii() or text[:1].isascii())
        joined.append(text if touching else f" {text}")
    return "".join(joined)


def _dominant_language(passages: Sequence[Passage]) -> str | None:
    """Return the language with the most audio, among the confident windows if there are any."""
    lengths = Counter[str | None]()
    confident = [passage for passage in passages if passage.hypothesis.language_confident]
    for passage in confident or passages:
        lengths[passage.hypothesis.language] += passage.length
    return lengths.most_common(1)[0][0] if lengths else None


def _mean_confidence(hypotheses: Sequence[Hypothesis]) -> float | None:
    """Return the windows' mean confidence, weighted by the length of their text."""
    weighted = [
        (hypothesis.confidence, len(hypothesis.text))
        for hypothesis in hypotheses
        if hypothesis.confidence is not None
    ]
    total = sum(length for _, length in weighted)
    return sum(confidence * length for confidence, length in weighted) / total if total else None
