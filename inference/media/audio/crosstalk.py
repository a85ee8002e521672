"""Finds where one channel only carries another's sound: crosstalk, echo or dual mono."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwork.inference.media.audio.recording import Samples, Spans

Power = NDArray[np.float64]
"""The mean square of each frame of a track."""

_FRAME = 256
_SILENCE = 1e-10
# In frames of 16 ms. A line's echo may come half a second late.
_MAX_DELAY = 32
_REVERBERATION = 6
_MIN_OWN_FRAMES = 4
_MARGIN = 14
_MIN_LOUD_FRAMES = 30
_MAX_COMPARED_FRAMES = 50_000
# The changes of two independent voices have a correlation near 0, and those of a copy near 1.
_MIN_CORRELATION = 0.3
# These are ratios of power: 25 dB, 6 dB and 0.5 dB.
_LOUD_RANGE = 316
_OWN_ABOVE_LEAK = 4
_SAME_LEVEL = 1.12


class PowerMeter:
    """Measures a track as it is decoded, in blocks of any size."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.float32)
        self._frames = [self._rest]

    def add(self, block: Samples) -> None:
        samples = np.concatenate([self._rest, block])
        whole = len(samples) // _FRAME * _FRAME
        self._frames.append(samples[:whole].reshape(-1, _FRAME).var(axis=1))
        self._rest = samples[whole:]

    @property
    def power(self) -> Power:
        return np.concatenate(self._frames).astype(np.float64) + _SILENCE


class Crosstalk(NamedTuple):
    """What one channel has of the others."""

    spans: Spans
    """Where it has nothing else."""
    is_copy: bool
    """Whether it has nothing of its own, and is about as loud as the original."""


def find_crosstalk(channels: Sequence[Power]) -> list[Crosstalk]:
    """Of two channels with the same sound, the quieter one has the crosstalk, or else the later."""
    leaked = [np.zeros_like(power) for power in channels]
    gains = [0.0] * len(channels)
    for source, target in permutations(range(len(channels)), 2):
        if not (leak := _leak(channels[source], channels[target])):
            continue
        gain, delay = leak
        if gain < (_SAME_LEVEL if source < target else 1 / _SAME_LEVEL):
            spread = _spread(channels[source], 1 - delay, delay + _REVERBERATION)
            leaked[target] = np.maximum(leaked[target], gain * spread)
            gains[target] = max(gains[target], gain)
    return list(map(_crosstalk, channels, leaked, gains))


def _leak(source: Power, target: Power) -> tuple[float, int] | None:
    """The gain and the delay with which one channel is heard in another, if it is."""
    if len(source) and np.allclose(source, target, rtol=0.01, atol=0):
        return 1.0, 0
    if len(source) <= _MIN_LOUD_FRAMES + _MAX_DELAY:
        return None
    is_loud = source > max(np.quantile(source, 0.99) / _LOUD_RANGE, 4 * np.quantile(source, 0.02))
    frames = np.flatnonzero((is_loud[:-1] & is_loud[1:])[:-_MAX_DELAY])
    frames = frames[:: len(frames) // _MAX_COMPARED_FRAMES + 1]
    if len(frames) < _MIN_LOUD_FRAMES:
        return None
    changes, heard = (np.diff(np.log(power)).clip(-1, 1) for power in (source, target))
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.nan_to_num(
            [np.corrcoef(changes[frames], heard[frames + at])[0, 1] for at in range(_MAX_DELAY)]
        )
    delay = int(correlations.argmax())
    if correlations[delay] < max(_MIN_CORRELATION, 4.5 / np.sqrt(len(frames))):
        return None
    # Where both talk the ratio is higher, so a low one is the leak's.
    return float(np.quantile(target[frames + delay] / source[frames], 0.35)), delay


def _crosstalk(power: Power, leaked: Power, gain: float) -> Crosstalk:
    if not gain:
        return Crosstalk(np.empty((0, 2), np.int64), False)
    noise = np.quantile(power, 0.05)
    is_above = power > _OWN_ABOVE_LEAK * (leaked + noise)
    starts_a_run = ~_spread(~is_above, _MIN_OWN_FRAMES - 1, 0)
    is_own = _spread(starts_a_run, _MARGIN, _MARGIN + _MIN_OWN_FRAMES)
    is_foreign = _spread(leaked > noise, 2 * _MARGIN, 2 * _MARGIN) & ~is_own
    edges = np.flatnonzero(np.diff(is_foreign, prepend=False, append=False))
    return Crosstalk(edges.reshape(-1, 2) * _FRAME, gain > 1 / _OWN_ABOVE_LEAK and not is_own.any())


def _spread(values: NDArray[Any], earlier: int, later: int) -> NDArray[Any]:
    """Each value also counts from so many frames before its own to so many after it."""
    margin = max(abs(earlier), abs(later))
    padded, spread = np.pad(values, margin), np.zeros_like(values)
    for shift in range(-earlier, later + 1):
        np.maximum(spread, padded[margin - shift :][: len(values)], out=spread)
    return spread
