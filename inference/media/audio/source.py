"""What a container reader gives: a file's audio, before mixing and resampling."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardwork.inference.media.audio.recording import Samples

_BLOCK_SECONDS = 10
_BLOCK_VALUES = 4 << 20


class AudioBlock(NamedTuple):
    """A run of decoded frames, at the file's own sample rate."""

    frames: Samples
    """One row per frame, one column per channel."""
    rate: int


class SourceAudio(NamedTuple):
    """One audio track of an open file."""

    declared_seconds: float | None
    """The duration in the header, or None if it has none."""
    blocks: Iterator[AudioBlock]
    container: str
    """The format's name. Empty if another program might read other audio from the file."""
    lacks_bytes: Callable[[], bool] = lambda: True
    """After the last block: whether audio that is shorter than declared has been cut off.

    If not, the header is wrong.
    """
    is_wide: bool = False
    """Whether it has 32-bit or float samples, which some programs write at another scale."""


def block_frames(rate: int, channels: int) -> int:
    return min(_BLOCK_SECONDS * rate, _BLOCK_VALUES // channels)
