"""Streaming audio decoding: a media file, or a slice of it, to 16 kHz mono blocks."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import soxr

from shardwork.connectors.errors import RowError
from shardwork.connectors.heartbeat import beat
from shardwork.connectors.media import Media
from shardwork.inference.media.audio.containers import open_audio
from shardwork.inference.media.audio.recording import RATE, Samples
from shardwork.inference.media.audio.source import AudioBlock, SourceAudio
from shardwork.inference.rows import RowInput

_VALID_RATES = range(1_000, 768_001)
# Codec padding makes a smaller difference from the declared duration normal.
_MAX_SHORTFALL_SECONDS = 0.35
# Samples that all lie outside these levels were written at another scale, such as 16-bit values
# in a float or a 32-bit file. Below the lowest there is only rounding noise.
_LOWEST_LEVEL, _LOW_LEVEL, _HIGH_LEVEL = 2**-25, 2**-15, 8


class Slice(NamedTuple):
    """A time range of a recording, in seconds. Without a duration, it runs to the end."""

    offset: float = 0.0
    duration: float | None = None
    track: int | None = None
    """Which of the file's audio tracks, if not its default."""

    @classmethod
    def of(cls, row: RowInput) -> "Slice":
        return cls(row.offset, row.duration, row.audio_track)


def decode(
    media: Media, time_slice: Slice, max_seconds: float, channel: int | None = None
) -> Iterator[Samples]:
    """Yield 16 kHz blocks of one channel, or of the mix of all channels, in bounded memory."""
    with media.open() as file, open_audio(file, time_slice.offset, time_slice.track) as source:
        blocks = _validated_blocks(source, time_slice, max_seconds)
        if source.is_wide and (gain := _gain(media, time_slice.track)) != 1:
            blocks = (AudioBlock(frames * np.float32(gain), rate) for frames, rate in blocks)
        yield from _resample(blocks, channel)


def count_channels(media: Media, time_slice: Slice, max_seconds: float) -> int:
    """Return the slice's highest channel count, since a stream may change its layout."""
    with media.open() as file, open_audio(file, time_slice.offset, time_slice.track) as source:
        blocks = _validated_blocks(source, time_slice, max_seconds)
        return max((block.frames.shape[1] for block in blocks), default=1)


def container_of(media: Media) -> str:
    """Return the name of the file's format, or nothing if only we would read the file right."""
    with media.open() as file, open_audio(file, 0, None) as source:
        return "" if source.is_wide and _gain(media, None) != 1 else source.container


def _gain(media: Media, track: int | None) -> float:
    """The power of two that brings samples of another scale to full scale, for every slice alike.

    An ordinary file is read only up to its first sound.
    """
    level = 0.0
    with media.open() as file, open_audio(file, 0, track) as source:
        for frames, _ in source.blocks:
            beat()
            sizes = np.abs(frames[np.isfinite(frames)])
            peak = float(sizes.max(initial=0))
            # A few wild samples are damage, and say nothing of the scale.
            if peak > _HIGH_LEVEL and np.quantile(sizes, 0.99) <= 1 and level <= _HIGH_LEVEL:
                return 1
            is_silence_in_integers = peak <= _HIGH_LEVEL and (sizes == sizes.round()).all()
            level = max(level, peak)
            if _LOW_LEVEL < level <= 1 and not is_silence_in_integers:
                return 1
    is_unscaled = _LOWEST_LEVEL < level <= _LOW_LEVEL or level > _HIGH_LEVEL
    return 2.0 ** -math.ceil(math.log2(level)) if is_unscaled else 1


def _validated_blocks(
    source: SourceAudio, time_slice: Slice, max_seconds: float
) -> Iterator[AudioBlock]:
    """Yield the slice's blocks. Raise RowError if the audio is too long, invalid or truncated."""
    requested = float("inf") if time_slice.duration is None else time_slice.duration
    declared = source.declared_seconds
    remaining = None if declared is None else declared - time_slice.offset
    too_large = RowError(
        "too_large", f"The audio is longer than limits.max_audio_seconds ({max_seconds:g})."
    )
    if remaining and min(remaining, requested) > max_seconds:
        raise too_large
    seconds = 0.0
    for frames, rate in source.blocks:
        beat()
        if rate not in _VALID_RATES:
            raise RowError("corrupt", f"The header gives a sample rate of {rate} Hz.")
        is_last = seconds + len(frames) / rate >= requested
        if is_last:
            frames = frames[: round((requested - seconds) * rate)]
        seconds += len(frames) / rate
        if seconds > max_seconds + 1 / RATE:
            raise too_large
        yield AudioBlock(frames, rate)
        if is_last:
            return
    shortfall = min(remaining, requested) - seconds if remaining else 0
    if shortfall > _MAX_SHORTFALL_SECONDS and source.lacks_bytes():
        raise RowError(
            "corrupt",
            f"The audio ends after {time_slice.offset + seconds:.1f} s, but its header declares "
            f"{declared:.1f} s. Was the copy interrupted?",
        )
    if time_slice.offset and not seconds:
        message = f"The offset, {time_slice.offset:g} s, is past the audio's end."
        raise RowError("invalid_record", message)


def _resample(blocks: Iterable[AudioBlock], channel: int | None) -> Iterator[Samples]:
    for rate, same_rate in groupby(blocks, lambda block: block.rate):
        columns = slice(None) if channel is None else slice(channel, channel + 1)
        mono = (_downmix(block.frames[:, columns]) for block in same_rate)
        if rate == RATE:
            yield from mono
            continue
        resampler = soxr.ResampleStream(rate, RATE, 1)
        yield from map(resampler.resample_chunk, mono)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _downmix(frames: Samples) -> Samples:
    """Average the channels, after inverting any that are in opposite phase."""
    if not np.isfinite(frames).all():
        frames = np.nan_to_num(frames, posinf=1.0, neginf=-1.0)
    if not frames.shape[1]:
        # This block lacks the chosen channel.
        return np.zeros(len(frames), np.float32)
    if frames.shape[1] == 1:
        return np.ascontiguousarray(frames[:, 0])
    products = frames.T @ frames
    level = np.sqrt(products.diagonal())
    loudest = level.argmax()
    signs = np.where(products[loudest] < -0.5 * level[loudest] * level, -1.0, 1.0)
    mono: Samples = frames @ (signs * signs[0] / len(signs)).astype(np.float32)
    return mono
