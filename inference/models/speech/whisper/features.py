"""Whisper's log-mel features, computed on the model's device and without most of the padding."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwork.inference.media.audio.recording import RATE, Samples

HOP = 160
POSITION = 2 * HOP
"""The number of samples per encoder position."""
_FFT = 400
# Enough frames of pure padding for the two convolutions to reach their constant output.
_MARGIN_FRAMES = 12


class LogMel:
    """A log-mel spectrogram extractor that matches the one in transformers."""

    def __init__(self, bands: int, frames: int, device: torch.device) -> None:
        self._frames = frames
        self._filters = _mel_filters(bands).to(device)
        self._hann = torch.hann_window(_FFT, device=device)

    def __call__(self, windows: Sequence[Samples]) -> Tensor:
        """Return the leading frames of each window. All omitted frames equal the last one."""
        needed = max(map(len, windows)) // HOP + _MARGIN_FRAMES
        padded = torch.zeros(len(windows), min(needed + needed % 2, self._frames) * HOP)
        for row, samples in zip(padded.numpy(), windows, strict=True):
            row[: len(samples)] = samples
        spectrum = torch.stft(
            padded.to(self._hann.device), _FFT, HOP, window=self._hann, return_complex=True
        )
        level = (self._filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        floor = level.amax(dim=(1, 2), keepdim=True) - 8
        return (torch.maximum(level, floor) + 4) / 4


def _mel_filters(bands: int) -> Tensor:
    """Return equal-area triangular filters on Slaney's mel scale (linear to 1 kHz, then log)."""
    log_step = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(RATE / 2000) / log_step, bands + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * torch.exp((mels - 15) * log_step))
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = torch.linspace(0, RATE / 2, _FFT // 2 + 1, dtype=torch.float64)
    slopes = torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return (slopes.clamp(min=0) * 2 / (high - low)).float()
