"""Silence removal, with the mapping from the remaining samples back to the original track."""

from collections.abc import Iterable, Iterator

import numpy as np

from shardwork.inference.media.audio.recording import RATE, Samples, Spans

_MARGIN = RATE // 2
_MIN_REMOVED_SAMPLES = RATE


class Excerpt:
    """The spans of a track that are sent to the model, treated as one continuous signal."""

    def __init__(self, kept: Spans) -> None:
        self.kept = kept
        self._starts = np.concatenate([[0], np.diff(kept).ravel().cumsum()])

    @classmethod
    def whole(cls, length: int) -> "Excerpt":
        """Keep all of a track of `length` samples."""
        return cls(np.array([[0, length]]))

    @classmethod
    def around_speech(cls, speech: Spans, length: int) -> "Excerpt":
        """Keep the speech with a margin, and any pause that is too short to be worth removing."""
        if not len(speech):
            return cls(speech)
        widened = speech + np.array([-_MARGIN, _MARGIN])
        removed = np.concatenate([[0], widened.ravel(), [length]]).reshape(-1, 2)
        removed = removed[removed[:, 1] - removed[:, 0] >= _MIN_REMOVED_SAMPLES]
        kept = np.concatenate([[0], removed.ravel(), [length]]).reshape(-1, 2)
        return cls(kept[kept[:, 0] < kept[:, 1]])

    def extract(self, blocks: Iterable[Samples]) -> Iterator[Samples]:
        """Yield the kept samples from a track's blocks, reading no further than the last span."""
        remaining = iter(blocks)
        block = np.empty(0, np.float32)
        block_start = 0
        for start, end in self.kept.tolist():
            while True:
                block_end = block_start + len(block)
                if start < block_end:
                    yield block[max(start - block_start, 0) : end - block_start]
                if end <= block_end:
                    break
                next_block = next(remaining, None)
                if next_block is None:
                    return
                block = next_block
                block_start = block_end

    def from_track(self, spans: Spans) -> Spans:
        """Convert spans of the track, which it keeps, to its own samples."""
        if not len(self.kept):
            return self.kept
        own = np.stack([self._starts[:-1], self._starts[1:]], axis=1)
        return np.asarray(np.interp(spans, self.kept.ravel(), own.ravel()), np.int64)

    def to_track_position(self, sample: int) -> int:
        """Convert a sample index in the excerpt to its index in the track."""
        span = min(int(self._starts.searchsorted(sample, "right")), len(self.kept)) - 1
        start, end = self.kept[span]
        return int(min(start + sample - self._starts[span], end))
