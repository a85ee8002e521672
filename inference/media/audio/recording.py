"""The audio types that backends receive: a recording and its 16 kHz tracks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RATE = 16_000

Samples = NDArray[np.float32]
Spans = NDArray[np.int64]
"""Half-open sample ranges of a track, in order, as one (start, end) row each."""


@dataclass(slots=True)
class Track:
    """One channel of a recording, or the mix of all its channels."""

    source: Samples | Callable[[], Iterable[Samples]]
    """The samples or, if they are too large for a shard, a function that yields them."""
    channel: int | None = None
    speech: Spans | None = None
    """The speech that voice activity detection found, or None if it did not run."""

    def blocks(self) -> Iterable[Samples]:
        return self.source() if callable(self.source) else [self.source]


@dataclass(frozen=True, slots=True)
class Recording:
    """One row's decoded audio."""

    length: int
    """In samples."""
    language: str | None
    tracks: Sequence[Track]

    @property
    def seconds(self) -> float:
        return self.length / RATE

    @property
    def nbytes(self) -> int:
        return sum(track.source.nbytes for track in self.tracks if not callable(track.source))

    def samples(self) -> Samples:
        """Return all samples of a single-track recording."""
        (track,) = self.tracks
        if not callable(track.source):
            return track.source
        samples = np.zeros(self.length, np.float32)
        filled = 0
        for block in track.source():
            samples[filled : filled + len(block)] = block
            filled += len(block)
        return samples
