"""Finds the stretches of a track that hold speech."""

from itertools import compress

import numpy as np

from shardwork.inference.media.audio.chunking import is_silent
from shardwork.inference.media.audio.recording import Samples, Spans
from shardwork.inference.media.audio.silero import FRAME, Silero

_CHUNK = 256 * FRAME
# Silero misses words in quiet recordings, so each chunk is brought up to this peak.
_PEAK = 0.5
_MOST_GAIN = 100

# Lost speech costs more than a window of noise does, so these lean towards keeping. A stretch
# starts and ends at the lower probability, and counts if it reaches the higher.
_MAYBE, _SURELY = 0.3, 0.5
_FEWEST_FRAMES = 5
_SHORTEST_PAUSE_FRAMES = 6


class SpeechDetector:
    """The result does not depend on how the track is cut into blocks."""

    def __init__(self) -> None:
        self._silero = Silero()
        self._held = np.empty(0, np.float32)
        self._odds = [self._held]

    def add(self, block: Samples) -> None:
        self._held = np.concatenate([self._held, block])
        while len(self._held) >= _CHUNK:
            self._listen()

    def finish(self) -> Spans:
        if len(self._held):
            self._listen()
        return speech_frames(np.concatenate(self._odds)) * FRAME

    def _listen(self) -> None:
        chunk, self._held = self._held[:_CHUNK], self._held[_CHUNK:]
        if is_silent(chunk):
            self._odds.append(np.zeros(-(-len(chunk) // FRAME), np.float32))
            return
        chunk = chunk - chunk.mean()
        gain = _PEAK / max(float(np.abs(chunk).max()), _PEAK / _MOST_GAIN)
        self._odds.append(self._silero(chunk * gain))


def speech_frames(odds: Samples) -> Spans:
    edges = np.flatnonzero(np.diff(odds > _MAYBE, prepend=False, append=False))
    found: list[list[int]] = []
    anchored: list[bool] = []
    for start, end in edges.reshape(-1, 2).tolist():
        if not found or start - found[-1][1] >= _SHORTEST_PAUSE_FRAMES:
            found.append([start, end])
            anchored.append(False)
        found[-1][1] = end
        anchored[-1] |= end - start >= _FEWEST_FRAMES and bool(odds[start:end].max() > _SURELY)
    return np.array(list(compress(found, anchored)), np.int64).reshape(-1, 2)
