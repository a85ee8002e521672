"""Turns a media file, or a slice of it, into 16 kHz blocks of one track in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import soxr

from shardwork.connectors.errors import RowError
from shardwork.connectors.heartbeat import beat
from shardwork.connectors.media import Media
from shardwork.inference.media.audio.containers import Block, Track, open_track
from shardwork.inference.media.audio.recording import RATE, Samples

_RATES = range(1_000, 768_001)


class Slice(NamedTuple):
    offset: float = 0.0
    duration: float | None = None


def decode(
    media: Media, part: Slice, max_seconds: float, channel: int | None = None
) -> Iterator[Samples]:
    """One channel, or the mix of them all."""
    with media.open() as file, open_track(file, part.offset) as track:
        yield from _resampled(_checked(track, part, max_seconds), channel)


def count_channels(media: Media, part: Slice, max_seconds: float) -> int:
    """The most that the slice has at any moment, since a stream may change its layout."""
    with media.open() as file, open_track(file, part.offset) as track:
        return max((b.frames.shape[1] for b in _checked(track, part, max_seconds)), default=1)


def container_of(media: Media) -> str:
    with media.open() as file, open_track(file, 0) as track:
        return track.container


def _checked(track: Track, part: Slice, max_seconds: float) -> Iterator[Block]:
    """The slice's blocks, or the reason why the row has none."""
    wanted = float("inf") if part.duration is None else part.duration
    promised = None if track.promised is None else track.promised - part.offset
    too_large = RowError(
        "too_large", f"The audio is longer than limits.max_audio_seconds ({max_seconds:g})."
    )
    if promised and min(promised, wanted) > max_seconds:
        raise too_large
    seconds = 0.0
    for frames, rate in track.blocks:
        beat()
        if rate not in _RATES:
            raise RowError("corrupt", f"The header gives a sample rate of {rate} Hz.")
        last = seconds + len(frames) / rate >= wanted
        if last:
            frames = frames[: round((wanted - seconds) * rate)]
        seconds += len(frames) / rate
        if seconds > max_seconds + 1 / RATE:
            raise too_large
        yield Block(frames, rate)
        if last:
            return
    # Codec padding makes small differences normal.
    if promised and min(promised, wanted) - seconds > max(0.35, 0.02 * seconds):
        raise RowError(
            "corrupt",
            f"The audio ends after {part.offset + seconds:.1f} s, but its header promises "
            f"{track.promised:.1f} s. Was the copy interrupted?",
        )
    if part.offset and not seconds:
        raise RowError("invalid_record", f"The offset, {part.offset:g} s, is past the audio's end.")


def _resampled(blocks: Iterable[Block], channel: int | None) -> Iterator[Samples]:
    for rate, run in groupby(blocks, lambda block: block.rate):
        chosen = slice(None) if channel is None else slice(channel, channel + 1)
        mono = (_mixed(block.frames[:, chosen]) for block in run)
        if rate == RATE:
            yield from mono
            continue
        resampler = soxr.ResampleStream(rate, RATE, 1)
        yield from map(resampler.resample_chunk, mono)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _mixed(frames: Samples) -> Samples:
    """The mean of the channels, after turning over any that are wired in opposite phase."""
    if not np.isfinite(frames).all():
        frames = np.nan_to_num(frames, posinf=1.0, neginf=-1.0)
    if frames.shape[1] <= 1:
        # With no column, the stream lacks the chosen channel for now.
        return np.asarray(frames.sum(axis=1))
    products = frames.T @ frames
    level = np.sqrt(products.diagonal())
    loudest = level.argmax()
    signs = np.where(products[loudest] < -0.5 * level[loudest] * level, -1.0, 1.0)
    mono: Samples = frames @ (signs * signs[0] / len(signs)).astype(np.float32)
    return mono
