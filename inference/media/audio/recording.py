"""A recording as backends see it: 16 kHz tracks, block by block."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RATE = 16_000

Samples = NDArray[np.float32]
Spans = NDArray[np.int64]
"""One row for each stretch of a track, in order: its first sample, and the one after its last."""


@dataclass(frozen=True, slots=True)
class Track:
    """One channel, or the mix of them all."""

    source: Samples | Callable[[], Iterable[Samples]]
    """The samples or, where they are too many to carry, a way to decode them again."""
    channel: int | None = None
    speech: Spans | None = None
    """Where speech was detected, if it was looked for."""

    def blocks(self) -> Iterable[Samples]:
        return self.source() if callable(self.source) else [self.source]


@dataclass(frozen=True, slots=True)
class Recording:
    length: int
    """In samples."""
    language: str | None
    tracks: Sequence[Track]

    @property
    def seconds(self) -> float:
        return self.length / RATE

    def samples(self) -> Samples:
        """All of a recording that has a single track."""
        (track,) = self.tracks
        if not callable(track.source):
            return track.source
        samples, filled = np.zeros(self.length, np.float32), 0
        for block in track.source():
            samples[filled : filled + len(block)] = block
            filled += len(block)
        return samples
