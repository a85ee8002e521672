"""Cuts audio of any length into windows that a model can take, at its quietest moments."""

from collections.abc import Iterable, Iterator

import numpy as np

from shardwork.inference.media.audio.recording import RATE, Samples

_FRAME = RATE // 100
_PAUSE_FRAMES = 30
_DEEP_ENOUGH = 0.003
# A window costs Whisper the same however short it is, so a later pause may be this much louder.
_DECIBELS_A_SECOND = 1.0
# No cut leaves less than this behind, since a model makes up words for a sliver.
_SHORTEST_REST = 2 * RATE
# About -72 dBFS: a few steps of 16-bit audio, or the idle pattern of a telephone line.
_SILENT_SWING = 5e-4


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
    return bool(np.ptp(window) < _SILENT_SWING)


def _quietest(window: Samples) -> int:
    """The middle of the quietest 0.3 s in the second half, leaning towards the later ones."""
    first = len(window) // 2 // _FRAME
    frames = window[first * _FRAME : len(window) // _FRAME * _FRAME].reshape(-1, _FRAME)
    energy = np.convolve(frames.var(axis=1), np.ones(_PAUSE_FRAMES), "valid")
    # Once a pause is deep enough, a deeper one is no better.
    decibels = 10 * np.log10(energy + _DEEP_ENOUGH * energy.mean() + 1e-20)
    lateness = np.arange(len(energy)) * _FRAME / RATE
    best = int((decibels - _DECIBELS_A_SECOND * lateness).argmin())
    return (first + best + _PAUSE_FRAMES // 2) * _FRAME
