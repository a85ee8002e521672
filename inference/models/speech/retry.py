"""Decodes a window again in pieces, where the model has looped, skipped speech or translated it.

The pieces add up to the window and replace it whole, so no word is written twice. Unless they hold
something that it lacked, the first answer stands.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import chain, pairwise

import numpy as np

from shardwork.inference.media.audio.chunking import split_in_half
from shardwork.inference.media.audio.recording import RATE, Spans, within
from shardwork.inference.models.speech.missed_speech import (
    cuts_around,
    missed_speech,
    speech_samples,
)
from shardwork.inference.models.speech.recognizer import Hypothesis, LanguageTracker, Window

# A window on which the model loops is split in half and decoded again, if it is this long.
_MIN_SAMPLES_TO_SPLIT = 8 * RATE
# A shorter one may hold speech that really repeats itself.
_MIN_SAMPLES_TO_TRY_SPLIT = 3 * RATE
# What a model makes up for a noise that is taken for speech has less.
_MIN_CONFIDENCE_OF_MISSED_SPEECH = 0.35
_MIN_NEW_CHARACTERS = 20
_MIN_SPEECH_FOR_OWN_LANGUAGE = 3 * RATE // 2

Decoded = list[tuple[Window, Hypothesis]]
"""A window with its hypothesis, or its pieces with theirs."""


class WindowRetry:
    """The pieces in which a window is decoded again, if any, and the choice between the two."""

    def __init__(self, window: Window, hypothesis: Hypothesis, *, may_miss: bool) -> None:
        self._window, self._hypothesis = window, hypothesis
        self._missed: Spans = np.empty((0, 2), np.int64)
        samples, speech = window.samples, window.speech
        self._is_loop = hypothesis.looped and len(samples) >= _MIN_SAMPLES_TO_TRY_SPLIT
        cuts = []
        if may_miss and speech is not None:
            if (times := _token_times(hypothesis)) is not None and not self._is_loop:
                self._missed = missed_speech(speech, times)
            foreign = [(one.start, one.end) for one in hypothesis.foreign]
            cuts = cuts_around(samples, speech, np.array(foreign) if foreign else self._missed)
        if self._is_loop and not cuts:
            cuts = [len(split_in_half(samples)[0])]
        edges = [0, *cuts, len(samples)] if cuts else []
        self.pieces = [self._piece(start, end) for start, end in pairwise(edges)]

    def choose(self, results: Sequence[Decoded]) -> Decoded:
        """The pieces, if they hold what the whole window lacked."""
        whole = self._hypothesis
        decoded = list(chain.from_iterable(results))
        if not decoded:
            return [(self._window, whole)]
        if self._is_loop:
            is_long = len(self._window.samples) >= _MIN_SAMPLES_TO_SPLIT
            is_better = is_long or all(map(_is_credible, (one for _, one in decoded)))
        else:
            decoded = [
                pair for pair in decoded if _is_credible(pair[1]) or not self._was_missed(pair[0])
            ]
            found = [one.text for piece, one in decoded if self._was_missed(piece) and one.text]
            gained = sum(len(one.text) for _, one in decoded) - len(whole.text)
            is_better = (
                0 < sum(map(len, found)) <= 2 * gained
                or any(_is_new(text, whole.text) for text in found)
                or any(one.text and one.language != whole.language for _, one in decoded)
            )
        return decoded if is_better else [(self._window, whole)]

    def _piece(self, start: int, end: int) -> Window:
        samples, tracker, offset, speech = self._window
        middles = {(one.start + one.end) // 2: one.language for one in self._hypothesis.foreign}
        foreign = (code for middle, code in middles.items() if start <= middle < end)
        language = next(foreign, self._hypothesis.language)
        is_short = (
            speech is None or speech_samples(speech, start, end) < _MIN_SPEECH_FOR_OWN_LANGUAGE
        )
        fixed = language if is_short else tracker.requested
        own = None if speech is None else within(speech, start, end - start)
        return Window(
            samples[start:end], LanguageTracker(fixed, so_far=language), offset + start, own
        )

    def _was_missed(self, piece: Window) -> bool:
        """Whether most of a piece's speech had no words."""
        assert piece.speech is not None
        start, length = piece.offset - self._window.offset, len(piece.samples)
        missed = speech_samples(self._missed, start, start + length)
        return 2 * missed > speech_samples(piece.speech, 0, length)


def _token_times(hypothesis: Hypothesis) -> Sequence[float] | None:
    if hypothesis.token_times is not None or not hypothesis.words:
        return hypothesis.token_times
    return [time for word in hypothesis.words for time in (word.start, word.end)]


def _is_new(text: str, whole: str) -> bool:
    """Whether a phrase is in another text in no form, as it would be if only its time was wrong."""
    matcher = SequenceMatcher(None, text.lower(), whole.lower(), autojunk=False)
    return len(text) >= _MIN_NEW_CHARACTERS and matcher.find_longest_match().size < len(text) / 3


def _is_credible(hypothesis: Hypothesis) -> bool:
    confidence = 1 if hypothesis.confidence is None else hypothesis.confidence
    return not hypothesis.looped and confidence >= _MIN_CONFIDENCE_OF_MISSED_SPEECH
