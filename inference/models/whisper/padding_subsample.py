"""Fast mode: a few positions stand for all of a short window's padding.

Whisper cannot simply be given less padding. Without the window's last positions it does not know
when to stop, and says its sentence again and again.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from shardwork.inference.models.whisper.features import POSITION

# In positions of 20 ms. The padding matters most just after the sound and at the window's end.
_MARGIN, _AFTER, _BEFORE_END, _END = 10, 40, 120, 4
_NEAR_SPACING, _FAR_SPACING = 4, 32


class Layout(NamedTuple):
    positions: Tensor
    """Which of the window's positions are encoded, in order."""
    counts: Tensor
    """How many positions each stands for, when it is attended to."""


def thinned(samples: int, total: int) -> Layout:
    """All of the sound, then a sample of the padding that is denser at both its ends."""
    dense = -(-samples // POSITION) + _MARGIN
    edges = [0, dense, dense + _AFTER, total - _BEFORE_END, total - _END, total]
    if edges[2] >= edges[3]:
        return Layout(torch.arange(total), torch.ones(total))
    positions, counts = [], []
    spacings = [1, _NEAR_SPACING, _FAR_SPACING, _NEAR_SPACING, 1]
    for (start, end), spacing in zip(pairwise(edges), spacings, strict=True):
        kept = max((end - start) // spacing, 1)
        stride = (end - start) / kept
        positions.append((start + stride * (torch.arange(kept) + 0.5)).long())
        counts.append(torch.full((kept,), stride))
    return Layout(torch.cat(positions), torch.cat(counts))
