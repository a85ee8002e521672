"""Voice activity detection (VAD): finds the spans of a track that contain speech."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import compress

import numpy as np

from shardwork.inference.media.audio.chunking import is_silent
from shardwork.inference.media.audio.recording import Samples, Spans
from shardwork.inference.media.audio.silero import FRAME, SileroVad, speech_probabilities

_CHUNK = 256 * FRAME
# Silero misses words in quiet recordings, so each chunk is normalised to this peak.
_TARGET_PEAK = 0.5
_MAX_GAIN = 100
# A track's features wait for other tracks' up to this many chunks, about an hour and 60 MB.
_MAX_WAITING_CHUNKS = 450
_MAX_TRACKS_AT_ONCE = 32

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
        self._waiting = deque[tuple[int, Samples]]()
        """The features that the LSTM has yet to see, each with its place in `_probabilities`."""

    @property
    def waiting_bytes(self) -> int:
        return sum(features.nbytes for _, features in self._waiting)

    def add(self, block: Samples) -> None:
        self._buffer = np.concatenate([self._buffer, block]) if len(self._buffer) else block
        while len(self._buffer) >= _CHUNK:
            self._take_chunk()
        if len(self._waiting) >= _MAX_WAITING_CHUNKS:
            self._catch_up([self])

    def end(self) -> None:
        """Take the remaining audio."""
        if len(self._buffer):
            self._take_chunk()
        self._buffer = np.empty(0, np.float32)

    def finish(self) -> Spans:
        """Return the speech spans in samples."""
        return self.finish_all([self])[0]

    @classmethod
    def finish_all(cls, detectors: Sequence["SpeechDetector"]) -> list[Spans]:
        """What `finish` gives for each, in less time."""
        for detector in detectors:
            detector.end()
        cls._catch_up(detectors)
        return [speech_frames(np.concatenate(one._probabilities)) * FRAME for one in detectors]

    @staticmethod
    def _catch_up(detectors: Sequence["SpeechDetector"]) -> None:
        while behind := [detector for detector in detectors if detector._waiting]:
            for start in range(0, len(behind), _MAX_TRACKS_AT_ONCE):
                chunks = {d: d._waiting.popleft() for d in behind[start:][:_MAX_TRACKS_AT_ONCE]}
                found = speech_probabilities(
                    [(d._silero, chunk) for d, (_, chunk) in chunks.items()]
                )
                for (detector, (place, _)), probabilities in zip(
                    chunks.items(), found, strict=True
                ):
                    detector._probabilities[place] = probabilities

    def _take_chunk(self) -> None:
        chunk = self._buffer[:_CHUNK]
        self._buffer = self._buffer[_CHUNK:]
        if not is_silent(chunk):
            chunk = chunk - chunk.mean()
            chunk *= _TARGET_PEAK / max(float(np.abs(chunk).max()), _TARGET_PEAK / _MAX_GAIN)
            self._waiting.append((len(self._probabilities), self._silero.features(chunk)))
        self._probabilities.append(np.zeros(math.ceil(len(chunk) / FRAME), np.float32))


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
