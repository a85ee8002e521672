"""A recording as backends see it: 16 kHz mono samples, block by block."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RATE = 16_000

Samples = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Recording:
    length: int
    """In samples."""
    language: str | None
    source: Samples | Callable[[], Iterable[Samples]]
    """The samples or, where they are too many to carry, a way to decode them again."""

    @property
    def seconds(self) -> float:
        return self.length / RATE

    def blocks(self) -> Iterable[Samples]:
        return self.source() if callable(self.source) else [self.source]

    def samples(self) -> Samples:
        if not callable(self.source):
            return self.source
        samples, filled = np.zeros(self.length, np.float32), 0
        for block in self.source():
            samples[filled : filled + len(block)] = block
            filled += len(block)
        return samples
