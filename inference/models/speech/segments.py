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
_SENTENCE_END = re.compile(r"""[.?!\u3002\uff1f\uff01\u061f\u0964]["'\u201d\u00bb)]*$""")
_ABBREVIATION = re.compile(r"\s*(Mrs?|Ms|Dr|St|Sra?|Prof|[A-Z](\.[A-Z])*)\.")


def to_track_time(word: Word, offset: int, excerpt: Excerpt, speech: Spans | None) -> Word:
    """Convert a word's times from its window's timeline to the track's.

    `offset` is the window's first sample in the excerpt. Alignment assigns a pause to the adjacent
    word, so the word is trimmed to the speech span that it overlaps most.
    """
    start, end = (
        excerpt.to_track_position(offset + round(time * RATE)) for time in (word.start, word.end)
    )
    if speech is not None:
        nearby = speech[speech[:, 1].searchsorted(start) : speech[:, 0].searchsorted(end + _ONSET)]
        if len(nearby):
            overlaps = np.clip(nearby - np.array([_ONSET, 0]), start, end)
            start, end = overlaps[np.diff(overlaps).argmax()].tolist()
        else:
            # The word lies in the margins, perhaps on both sides of a removed silence.
            end = min(end, start + round((word.end - word.start) * RATE))
    return Word(round(start / RATE, 3), round(end / RATE, 3), word.text)


def group_into_segments(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Group words into segments, which end with a sentence or at a pause."""
    first = 0
    for index, (word, following) in enumerate(pairwise(words), 1):
        ends_sentence = _SENTENCE_END.search(word.text) and not _ABBREVIATION.fullmatch(word.text)
        if ends_sentence or following.start - word.end >= _PAUSE_SECONDS:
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
