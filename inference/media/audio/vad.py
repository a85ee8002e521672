"""Voice activity detection (VAD): finds the spans of a track that contain speech."""

import math
from itertools import compress

import numpy as np

from shardwork.inference.media.audio.chunking import is_silent
from shardwork.inference.media.audio.recording import Samples, Spans
from shardwork.inference.media.audio.silero import FRAME, SileroVad

_CHUNK = 256 * FRAME
# Silero misses words in quiet recordings, so each chunk is normalised to this peak.
_TARGET_PEAK = 0.5
_MAX_GAIN = 100

# Lost speech costs more than a window of noise does, so these thresholds favour recall. A span
# starts and ends at the lower probability, and is kept if it reaches the higher.
_BOUNDARY_THRESHOLD = 0.3
_SPEECH_THRESHOLD = 0.5
_MIN_SPEECH_FRAMES = 5
_MIN_PAUSE_FRAMES = 6


class SpeechDetector:
    """A streaming VAD for one track. Its result does not depend on the sizes of the blocks."""

    def __init__(self) -> None:
        self._silero = SileroVad()
        self._buffer = np.empty(0, np.float32)
        self._probabilities = [self._buffer]

    def add(self, block: Samples) -> None:
        self._buffer = np.concatenate([self._buffer, block])
        while len(self._buffer) >= _CHUNK:
            self._process_chunk()

    def finish(self) -> Spans:
        """Process the remaining audio, and return the speech spans in samples."""
        if len(self._buffer):
            self._process_chunk()
        return speech_frames(np.concatenate(self._probabilities)) * FRAME

    def _process_chunk(self) -> None:
        chunk = self._buffer[:_CHUNK]
        self._buffer = self._buffer[_CHUNK:]
        if is_silent(chunk):
            self._probabilities.append(np.zeros(math.ceil(len(chunk) / FRAME), np.float32))
            return
        chunk = chunk - chunk.mean()
        gain = _TARGET_PEAK / max(float(np.abs(chunk).max()), _TARGET_PEAK / _MAX_GAIN)
        self._probabilities.append(self._silero(chunk * gain))


def speech_frames(probabilities: Samples) -> Spans:
    """Turn per-frame speech probabilities into spans of frames, bridging short pauses."""
    active = probabilities > _BOUNDARY_THRESHOLD
    edges = np.flatnonzero(np.diff(active, prepend=False, append=False))
    spans: list[list[int]] = []
    confirmed: list[bool] = []
    for start, end in edges.reshape(-1, 2).tolist():
        if spans and start - spans[-1][1] < _MIN_PAUSE_FRAMES:
            spans[-1][1] = end
        else:
            spans.append([start, end])
            confirmed.append(False)
        if end - start >= _MIN_SPEECH_FRAMES and probabilities[start:end].max() > _SPEECH_THRESHOLD:
            confirmed[-1] = True
    return np.array(list(compress(spans, confirmed)), np.int64).reshape(-1, 2)
