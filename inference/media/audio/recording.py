"""The audio types that backends receive: a recording and its 16 kHz tracks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RATE = 16_000

Samples = NDArray[np.float32]
Spans = NDArray[np.int64]
"""Half-open sample ranges of a track, in order, as one (start, end) row each."""


def within(spans: Spans, start: int, length: int) -> Spans:
    """The parts of the spans inside a range, counted from its start."""
    first, last = spans[:, 1].searchsorted(start, "right"), spans[:, 0].searchsorted(start + length)
    return (spans[first:last] - start).clip(0, length)


def subtract(spans: Spans, removed: Spans) -> Spans:
    kept = np.concatenate([[0], removed.ravel(), [1 << 62]]).reshape(-1, 2)
    parts = [within(kept, start, end - start) + start for start, end in spans.tolist()]
    left: Spans = np.concatenate([spans[:0], *parts])
    return left[left[:, 0] < left[:, 1]]


@dataclass(slots=True)
class Track:
    """One channel of a recording, or the mix of all its channels."""

    source: Samples | Callable[[], Iterable[Samples]]
    """The samples or, if they are too large for a shard, a function that yields them."""
    channel: int | None = None
    speech: Spans | None = None
    """The speech that voice activity detection found, or None if it did not run."""
    muted: Spans | None = None
    """Where it only has another channel's sound, which `blocks` leaves out."""
    speaker: str | None = None

    def blocks(self) -> Iterator[Samples]:
        start = 0
        for block in self.source() if callable(self.source) else [self.source]:
            if self.muted is not None and len(spans := within(self.muted, start, len(block))):
                block = block.copy()
                for first, last in spans.tolist():
                    block[first:last] = 0
            yield block
            start += len(block)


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
