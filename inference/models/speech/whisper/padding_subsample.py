"""Padding subsampling for fast mode: a few positions represent a short window's padding.

Whisper cannot simply be given less padding. Without the window's last positions it does not know
when to stop, and repeats its sentence.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from shardwork.inference.models.speech.whisper.features import POSITION

# In positions of 20 ms. The padding matters most just after the audio and at the window's end.
_MARGIN = 10
_AFTER_AUDIO = 40
_BEFORE_END = 120
_END = 4
_NEAR_SPACING = 4
_FAR_SPACING = 32


class PositionLayout(NamedTuple):
    """The encoder positions that are computed for one window."""

    positions: Tensor
    """Their indices, in order."""
    counts: Tensor
    """How many positions each one represents in attention."""


def subsampled_layout(samples: int, total: int) -> PositionLayout:
    """Keep every position with audio, and a sample of the padding that is denser at its ends."""
    dense = math.ceil(samples / POSITION) + _MARGIN
    edges = [0, dense, dense + _AFTER_AUDIO, total - _BEFORE_END, total - _END, total]
    if edges[2] >= edges[3]:
        return PositionLayout(torch.arange(total), torch.ones(total))
    positions = []
    counts = []
    spacings = [1, _NEAR_SPACING, _FAR_SPACING, _NEAR_SPACING, 1]
    for (start, end), spacing in zip(pairwise(edges), spacings, strict=True):
        kept = max((end - start) // spacing, 1)
        stride = (end - start) / kept
        positions.append((start + stride * (torch.arange(kept) + 0.5)).long())
        counts.append(torch.full((kept,), stride))
    return PositionLayout(torch.cat(positions), torch.cat(counts))
