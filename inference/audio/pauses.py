"""Cuts audio of any length into windows that a model can take, at its quietest moments."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardwork.inference.audio.recording import RATE, Samples

_FRAME = RATE // 100
_PAUSE_FRAMES = 30
# No cut leaves less than this behind, since a model makes up words for a sliver.
_SHORTEST_REST = 2 * RATE
# About -72 dBFS: a few steps of 16-bit audio, or the idle pattern of a telephone line.
_SILENT_SWING = 5e-4
_SPECTRUM = 2048
_SHORTEST_TO_BE_STEADY = RATE
# Steady noise stays under 4. Speech is above it even beneath noise 5 dB louder.
_STEADY = 4.0


def windows(blocks: Iterable[Samples], longest: int) -> Iterator[Samples]:
    """Windows of at most `longest` samples that together are the audio, however it is blocked."""
    held = np.empty(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block]) if len(held) else block
        while len(held) >= longest + _SHORTEST_REST:
            cut = _quietest(held[:longest])
            yield held[:cut]
            held = held[cut:]
    if len(held) > longest:
        cut = _quietest(held[:-_SHORTEST_REST])
        yield held[:cut]
        held = held[cut:]
    if len(held):
        yield held


def halves(window: Samples) -> tuple[Samples, Samples]:
    """The window cut in two, at a pause near its middle."""
    cut = _quietest(window[: 2 * len(window) // 3])
    return window[:cut], window[cut:]


def is_silent(window: Samples) -> bool:
    """Whether the window is next to nothing, or only a steady hiss or hum."""
    if np.ptp(window) < _SILENT_SWING:
        return True
    return len(window) >= _SHORTEST_TO_BE_STEADY and unsteadiness(window) < _STEADY


def unsteadiness(window: Samples) -> float:
    """How many times louder than its quiet moments the liveliest band of the voice gets."""
    frames = sliding_window_view(window, _SPECTRUM)[:: _SPECTRUM // 2]
    power = np.abs(np.fft.rfft(frames * np.hanning(_SPECTRUM).astype(np.float32))) ** 2
    # Eight bands of 440 Hz from 150 Hz up, so that a loud hum cannot hide quiet speech.
    bands = power[:, 20:468].reshape(len(frames), 8, -1).sum(axis=2)
    floor = np.quantile(bands, 0.1, axis=0) + 1e-7 * bands.max() + 1e-12
    return float((bands.max(axis=0) / floor).max())


def _quietest(window: Samples) -> int:
    """The middle of the quietest 0.3 s in the second half; the latest, among equals."""
    first = len(window) // 2 // _FRAME
    frames = window[first * _FRAME : len(window) // _FRAME * _FRAME].reshape(-1, _FRAME)
    energy = np.convolve(frames.var(axis=1), np.ones(_PAUSE_FRAMES), "valid")
    latest = len(energy) - 1 - int(energy[::-1].argmin())
    return (first + latest + _PAUSE_FRAMES // 2) * _FRAME
