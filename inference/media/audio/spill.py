"""Decoded audio that is too long for a shard, on its way to a worker that must not decode."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import call

import numpy as np

from shardwork.connectors.errors import StoreError
from shardwork.connectors.heartbeat import beat
from shardwork.connectors.threads import thread_map
from shardwork.inference.media.audio.recording import Samples

PIECE_SAMPLES = 4 << 20
_PIECES_AHEAD = 4


@dataclass(frozen=True)
class SpilledSamples:
    """A track's source: pieces in a store, which are fetched ahead of the model."""

    pieces: Sequence[Callable[[], bytes]]
    decode_again: Callable[[], Iterable[Samples]]

    def __call__(self) -> Iterator[Samples]:
        done = 0
        try:
            for data in thread_map(call, self.pieces, _PIECES_AHEAD):
                beat()
                yield (block := np.frombuffer(data, np.float32))
                done += len(block)
        except StoreError:
            # They are deleted with their unit's commit, and a row may serve as a control after it.
            for block in self.decode_again():
                if done < len(block):
                    yield block[done:]
                done = max(done - len(block), 0)
