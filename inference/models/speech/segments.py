"""Puts a window's words at their times in the track, and groups them into segments."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from shardwork.inference.media.audio.excerpt import Excerpt
from shardwork.inference.media.audio.recording import RATE, Spans
from shardwork.inference.models.speech.recognizer import Word

_PAUSE_SECONDS = 0.7
_LONGEST_SECONDS = 12
# Speech is detected a moment after it starts.
_ONSET = RATE // 16
_SENTENCE_END = re.compile(r"""[.?!\u3002\uff1f\uff01\u061f\u0964]["'\u201d\u00bb)]*$""")
_ABBREVIATION = re.compile(r"\s*(Mrs?|Ms|Dr|St|Sra?|Prof|[A-Z](\.[A-Z])*)\.")


def placed(word: Word, offset: int, excerpt: Excerpt, speech: Spans | None) -> Word:
    """`offset` is the window's first sample in the excerpt.

    Alignment gives a pause to the word beside it, so a word is cut back to the speech it lies in.
    """
    start, end = (excerpt.place(offset + round(time * RATE)) for time in (word.start, word.end))
    if speech is not None:
        near = speech[speech[:, 1].searchsorted(start) : speech[:, 0].searchsorted(end + _ONSET)]
        if len(near):
            inside = np.clip(near - np.array([_ONSET, 0]), start, end)
            start, end = inside[np.diff(inside).argmax()].tolist()
        else:
            # It lies in the margins, perhaps on both sides of a silence that was taken out.
            end = min(end, start + round((word.end - word.start) * RATE))
    return Word(round(start / RATE, 3), round(end / RATE, 3), word.text)


def grouped(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """A segment ends with a sentence or at a pause, and a long one at its best break."""
    first = 0
    for index, (word, following) in enumerate(pairwise(words), 1):
        ends = _SENTENCE_END.search(word.text) and not _ABBREVIATION.fullmatch(word.text)
        if ends or following.start - word.end >= _PAUSE_SECONDS:
            yield from _shortened(words[first:index])
            first = index
    if words:
        yield from _shortened(words[first:])


def _shortened(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    if len(words) < 2 or words[-1].end - words[0].start <= _LONGEST_SECONDS:
        yield words
        return

    def fitness(cut: int) -> float:
        pause = words[cut].start - words[cut - 1].end
        return pause + 0.3 * words[cut - 1].text.endswith(",") - abs(cut / len(words) - 0.5)

    best = max(range(1, len(words)), key=fitness)
    yield from _shortened(words[:best])
    yield from _shortened(words[best:])
