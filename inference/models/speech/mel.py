"""The mel filter bank."""

import math

import torch
from torch import Tensor

from shardwork.inference.media.audio.recording import RATE


def mel_filters(bands: int, fft_size: int) -> Tensor:
    """Return equal-area triangular filters on Slaney's mel scale (linear to 1 kHz, then log)."""
    log_step = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(RATE / 2000) / log_step, bands + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * torch.exp((mels - 15) * log_step))
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = torch.linspace(0, RATE / 2, fft_size // 2 + 1, dtype=torch.float64)
    slopes = torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return (slopes.clamp(min=0) * 2 / (high - low)).float()
