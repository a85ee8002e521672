"""Segmentation: converts word times to the track's timeline, and groups words into segments."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from shardwork.inference.media.audio.excerpt import Excerpt
from shardwork.inference.media.audio.recording import RATE, Spans
from shardwork.inference.models.speech.recognizer import Word

_PAUSE_SECONDS = 0.7
_MAX_SEGMENT_SECONDS = 12
# Speech is detected a moment after it starts.
_ONSET = RATE // 16
# A shorter overlap with a stretch of speech does not place a word in it.
_MIN_WORD = RATE // 10
_NEAR = RATE // 8
_SENTENCE_END = re.compile(r"""[.?!\u3002\uff1f\uff01\u061f\u0964]["'\u201d\u00bb)]*$""")
_ABBREVIATION = re.compile(r"\s*(Mrs?|Ms|Dr|St|Sra?|Prof|[A-Z](\.[A-Z])*)\.")


def to_track_times(
    words: Sequence[Word], offset: int, excerpt: Excerpt, speech: Spans | None
) -> Iterator[Word]:
    """Convert words' times from their window's timeline to the track's.

    `offset` is the window's first sample in the excerpt. Alignment assigns a pause to an adjacent
    word, so each is trimmed to one stretch of speech.
    """
    follows_a_sentence = True
    for word in words:
        start, end = (
            excerpt.to_track_position(offset + round(time * RATE))
            for time in (word.start, word.end)
        )
        ends_a_sentence = _ends_sentence(word)
        if speech is not None:
            # A pause lies between sentences, if anywhere.
            side = None if follows_a_sentence == ends_a_sentence else -follows_a_sentence
            if side == -1 and word.text[-1:].isalnum():
                # A sentence does not stop for seconds after its first word.
                before = int(excerpt.kept[:, 0].searchsorted(end))
                start = max(start, int(excerpt.kept[max(before - 1, 0), 0]))
            start, end = _in_one_stretch(start, end, speech, excerpt.kept, side)
        follows_a_sentence = ends_a_sentence
        yield Word(round(start / RATE, 3), round(end / RATE, 3), word.text)


def _in_one_stretch(
    start: int, end: int, speech: Spans, kept: Spans, side: int | None
) -> tuple[int, int]:
    """Its part in one stretch of speech or, failing that, near one, or in one kept span."""
    for spans, before, after, least in (
        (speech, _ONSET, 0, min(_MIN_WORD, (end - start) // 2)),
        (speech, _NEAR, _NEAR, 1),
        (kept, 0, 0, 1),
    ):
        near = spans[
            spans[:, 1].searchsorted(start - after) : spans[:, 0].searchsorted(end + before)
        ]
        parts = (near + np.array([-before, after])).clip(start, end)
        if len(parts := parts[parts[:, 1] - parts[:, 0] >= least]):
            first, last = parts[np.diff(parts).argmax() if side is None else side].tolist()
            return first, last
    return start, start


def _ends_sentence(word: Word) -> bool:
    return bool(_SENTENCE_END.search(word.text)) and not _ABBREVIATION.fullmatch(word.text)


def group_into_segments(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Group words into segments, which end with a sentence or at a pause."""
    first = 0
    for index, (word, following) in enumerate(pairwise(words), 1):
        if _ends_sentence(word) or following.start - word.end >= _PAUSE_SECONDS:
            yield from _split_long_segment(words[first:index])
            first = index
    if words:
        yield from _split_long_segment(words[first:])


def _split_long_segment(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Split an overlong segment recursively, preferring pauses, commas and the middle."""
    if len(words) < 2 or words[-1].end - words[0].start <= _MAX_SEGMENT_SECONDS:
        yield words
        return

    def split_score(index: int) -> float:
        pause = words[index].start - words[index - 1].end
        comma_bonus = 0.3 if words[index - 1].text.endswith(",") else 0.0
        return pause + comma_bonus - abs(index / len(words) - 0.5)

    best = max(range(1, len(words)), key=split_score)
    yield from _split_long_segment(words[:best])
    yield from _split_long_segment(words[best:])
