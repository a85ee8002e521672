"""Joins what was heard in a recording's windows into the columns of its row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from shardwork.inference.media.audio.excerpt import Excerpt
from shardwork.inference.media.audio.recording import RATE, Track
from shardwork.inference.models.speech.recognizer import (
    WRITTEN_WITHOUT_SPACES,
    Asked,
    Hypothesis,
    Word,
)
from shardwork.inference.models.speech.segments import grouped, placed


class Passage(NamedTuple):
    """One window's words, with its first sample in the excerpt and its length."""

    offset: int
    length: int
    heard: Hypothesis


@dataclass
class Transcript:
    track: Track
    excerpt: Excerpt
    passages: list[Passage] = field(default_factory=list)

    def segments(self, with_words: bool) -> Iterator[dict[str, Any]]:
        for offset, length, heard in self.passages:
            if heard.words:
                words = [placed(w, offset, self.excerpt, self.track.speech) for w in heard.words]
            else:
                # A model that gives no times has one segment to a window.
                words = [placed(Word(0, length / RATE, heard.text), offset, self.excerpt, None)]
            for group in grouped(words):
                listed = [{**word._asdict(), "text": word.text.strip()} for word in group]
                yield {
                    "start": group[0].start,
                    "end": group[-1].end,
                    "text": "".join(word.text for word in group).strip(),
                    "channel": self.track.channel,
                    "words": listed if with_words and heard.words else None,
                }


def columns(transcripts: Sequence[Transcript], given: str | None, asked: Asked) -> dict[str, Any]:
    """`given` is the language that the job or the row named."""
    passages = [passage for transcript in transcripts for passage in transcript.passages]
    texts, segments = None, None
    if asked.timed:
        segments = [segment for one in transcripts for segment in one.segments(asked.words)]
        segments.sort(key=lambda segment: segment["start"])
        if len(transcripts) > 1:
            texts = [segment["text"] for segment in segments]
    return {**together(passages, given, texts), "segments": segments}


def together(
    passages: Sequence[Passage], given: str | None, texts: Sequence[str] | None = None
) -> dict[str, Any]:
    """`texts` are the passages' words in another order."""
    language = _language(passages) or given
    texts = [passage.heard.text for passage in passages] if texts is None else texts
    return {
        "text": _joined(texts, language in WRITTEN_WITHOUT_SPACES),
        "language": language,
        "confidence": _confidence([passage.heard for passage in passages]),
    }


def _joined(texts: Sequence[str], unspaced: bool) -> str:
    """Even in a language without spaces, words in Latin letters need them."""
    pieces = list(texts[:1])
    for before, text in pairwise(texts):
        touching = unspaced and not (before[-1:].isascii() or text[:1].isascii())
        pieces.append(text if touching else f" {text}")
    return "".join(pieces)


def _language(passages: Sequence[Passage]) -> str | None:
    """The one heard longest, among the windows that were sure if any were."""
    lengths = Counter[str | None]()
    for passage in [passage for passage in passages if passage.heard.sure] or passages:
        lengths[passage.heard.language] += passage.length
    return lengths.most_common(1)[0][0] if lengths else None


def _confidence(said: Sequence[Hypothesis]) -> float | None:
    """The windows' mean, by the length of their text."""
    rated = [(heard.confidence, len(heard.text)) for heard in said if heard.confidence is not None]
    total = sum(length for _, length in rated)
    return sum(confidence * length for confidence, length in rated) / total if total else None
