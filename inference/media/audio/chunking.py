"""Chunking: splits audio of any length at pauses, into windows that fit a model's input."""

from collections.abc import Iterable, Iterator

import numpy as np

from shardwork.inference.media.audio.recording import RATE, Samples

_FRAME = RATE // 100
_PAUSE_FRAMES = 30
_ENERGY_FLOOR = 0.003
# A window costs Whisper the same however short it is, so a later pause is preferred even
# if it is this much louder.
_DECIBELS_PER_SECOND = 1.0
# No split leaves a shorter remainder, since models hallucinate on very short audio.
_MIN_REMAINDER = 2 * RATE
# About -72 dBFS: a few steps of 16-bit audio, or the idle pattern of a telephone line.
_SILENCE_PEAK_TO_PEAK = 5e-4


def split_into_windows(blocks: Iterable[Samples], max_samples: int) -> Iterator[Samples]:
    """Split the audio into consecutive windows of at most `max_samples`.

    The result does not depend on the sizes of the incoming blocks.
    """
    buffer = np.empty(0, np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, block]) if len(buffer) else block
        while len(buffer) >= max_samples + _MIN_REMAINDER:
            split_at = _split_point(buffer[:max_samples])
            yield buffer[:split_at]
            buffer = buffer[split_at:]
    if len(buffer) > max_samples:
        split_at = _split_point(buffer[:-_MIN_REMAINDER])
        yield buffer[:split_at]
        buffer = buffer[split_at:]
    if len(buffer):
        yield buffer


def split_in_half(window: Samples) -> tuple[Samples, Samples]:
    """Split the window in two, at a pause near its middle."""
    split_at = _split_point(window[: 2 * len(window) // 3])
    return window[:split_at], window[split_at:]


def quietest_point(window: Samples, start: int, end: int) -> int:
    """Return the middle of the quietest 50 ms in a range."""
    start = max(start, 0)
    part = window[start:end]
    energy = part[: len(part) // _FRAME * _FRAME].reshape(-1, _FRAME).var(axis=1)
    if len(energy) < 5:
        return start + len(part) // 2
    return start + (int(np.convolve(energy, np.ones(5), "valid").argmin()) + 2) * _FRAME


def is_silent(window: Samples) -> bool:
    """Return whether the window is digital silence, with or without a DC offset."""
    return bool(np.ptp(window) < _SILENCE_PEAK_TO_PEAK)


def _split_point(window: Samples) -> int:
    """Return the middle of the quietest 0.3 s in the second half, preferring later pauses."""
    first_frame = len(window) // 2 // _FRAME
    frames = window[first_frame * _FRAME : len(window) // _FRAME * _FRAME].reshape(-1, _FRAME)
    energy = np.convolve(frames.var(axis=1), np.ones(_PAUSE_FRAMES), "valid")
    # The floor makes all pauses that are quiet enough score the same.
    decibels = 10 * np.log10(energy + _ENERGY_FLOOR * energy.mean() + 1e-20)
    seconds = np.arange(len(energy)) * _FRAME / RATE
    best = int((decibels - _DECIBELS_PER_SECOND * seconds).argmin())
    return (first_frame + best + _PAUSE_FRAMES // 2) * _FRAME
