"""Finds the speech in a window for which the model wrote nothing, and cuts the window around it."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from shardwork.inference.media.audio.chunking import quietest_point
from shardwork.inference.media.audio.recording import RATE, Samples, Spans

# A token's time is this near to its sound.
_REACH = RATE // 5
# Between two pauses, less than this may be a breath or a cough.
_MIN_MISSED_STRETCH = RATE * 2 // 5
# Inside a stretch, a slow word takes this long.
_MIN_MISSED_RUN = RATE * 6 // 5
_MIN_PAUSE_BETWEEN_TURNS = RATE * 2 // 5


def missed_speech(speech: Spans, token_times: Sequence[float]) -> Spans:
    """The parts of `speech` with no token near, joined where no token lies between them."""
    times = np.sort(np.array(token_times) * RATE).astype(np.int64)
    missed: list[list[int]] = []
    for start, end in speech.tolist():
        inside = times[times.searchsorted(start - _REACH) : times.searchsorted(end + _REACH // 2)]
        least = _MIN_MISSED_RUN if len(inside) else _MIN_MISSED_STRETCH
        edges = [start - _REACH, *inside.tolist(), end + _REACH]
        for before, after in pairwise(edges):
            first, last = before + _REACH, after - _REACH
            if last - first < least:
                continue
            if missed and times.searchsorted(missed[-1][1]) == times.searchsorted(first):
                missed[-1][1] = last
            else:
                missed.append([first, last])
    return np.array(missed, np.int64).reshape(-1, 2)


def turns(speech: Spans) -> Spans:
    """The speech, joined across the pauses that are too short to lie between two speakers."""
    if len(speech) < 2:
        return speech
    is_pause = speech[1:, 0] - speech[:-1, 1] >= _MIN_PAUSE_BETWEEN_TURNS
    return np.stack([speech[np.r_[True, is_pause], 0], speech[np.r_[is_pause, True], 1]], axis=1)


def cuts_around(samples: Samples, speech: Spans, spans: Spans) -> list[int]:
    """Where to cut a window so that each span is a piece of its own. Every piece has speech."""
    pauses = speech.ravel()[1:-1].reshape(-1, 2)
    cuts: list[int] = []
    for edge in spans.ravel().tolist():
        distances = np.maximum(pauses[:, 0] - edge, edge - pauses[:, 1])
        if len(pauses) and distances.min() <= 3 * _REACH:
            start, end = pauses[distances.argmin()].tolist()
            cut = quietest_point(samples, (3 * start + end) // 4, (start + 3 * end) // 4)
        else:
            cut = quietest_point(samples, edge - _REACH, edge + _REACH)
        sides = [(cuts[-1] if cuts else 0, cut), (cut, len(samples))]
        if all(
            start < end and speech_samples(speech, start, end) >= _REACH for start, end in sides
        ):
            cuts.append(cut)
    return cuts


def speech_samples(speech: Spans, start: int, end: int) -> int:
    return int(np.diff(speech.clip(start, end)).sum())
