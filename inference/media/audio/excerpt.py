"""A track with its long silences taken out, and the way back to the track's own times."""

from collections.abc import Iterable, Iterator

import numpy as np

from shardwork.inference.media.audio.recording import RATE, Samples, Spans

_MARGIN = RATE // 2
_SHORTEST_CUT = RATE


class Excerpt:
    def __init__(self, kept: Spans) -> None:
        self._kept = kept
        self._starts = np.concatenate([[0], np.diff(kept).ravel().cumsum()])

    @classmethod
    def whole(cls, length: int) -> "Excerpt":
        return cls(np.array([[0, length]]))

    @classmethod
    def around(cls, speech: Spans, length: int) -> "Excerpt":
        """The speech with a margin, and any pause that is too short to be worth a seam."""
        if not len(speech):
            return cls(speech)
        widened = speech + np.array([-_MARGIN, _MARGIN])
        cuts = np.concatenate([[0], widened.ravel(), [length]]).reshape(-1, 2)
        cuts = cuts[cuts[:, 1] - cuts[:, 0] >= _SHORTEST_CUT]
        kept = np.concatenate([[0], cuts.ravel(), [length]]).reshape(-1, 2)
        return cls(kept[kept[:, 0] < kept[:, 1]])

    def of(self, blocks: Iterable[Samples]) -> Iterator[Samples]:
        """Reads no further than the last speech."""
        rest, block, at = iter(blocks), np.empty(0, np.float32), 0
        for start, end in self._kept.tolist():
            while True:
                if start < at + len(block):
                    yield block[max(start - at, 0) : end - at]
                if end <= at + len(block):
                    break
                at += len(block)
                if (following := next(rest, None)) is None:
                    return
                block = following

    def place(self, sample: int) -> int:
        """Where in the track one of the excerpt's samples is."""
        span = min(int(self._starts.searchsorted(sample, "right")), len(self._kept)) - 1
        start, end = self._kept[span]
        return int(min(start + sample - self._starts[span], end))
