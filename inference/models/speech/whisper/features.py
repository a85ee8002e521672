"""Whisper's log-mel features, computed on the model's device and without most of the padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwork.inference.media.audio.recording import Samples
from shardwork.inference.models.speech.mel import mel_filters

HOP = 160
POSITION = 2 * HOP
"""The number of samples per encoder position."""
FFT = 400
# Enough frames of pure padding for the two convolutions to reach their constant output.
_MARGIN_FRAMES = 12


class LogMel:
    """A log-mel spectrogram extractor that matches the one in transformers."""

    def __init__(self, bands: int, frames: int, device: torch.device) -> None:
        self._frames = frames
        self._filters = mel_filters(bands, FFT).to(device)
        self._hann = torch.hann_window(FFT, device=device)

    def __call__(self, windows: Sequence[Samples]) -> Tensor:
        """Return the leading frames of each window. All omitted frames equal the last one."""
        needed = max(map(len, windows)) // HOP + _MARGIN_FRAMES
        padded = torch.zeros(len(windows), min(needed + needed % 2, self._frames) * HOP)
        for row, samples in zip(padded.numpy(), windows, strict=True):
            row[: len(samples)] = samples
        spectrum = torch.stft(
            padded.to(self._hann.device), FFT, HOP, window=self._hann, return_complex=True
        )
        level = (self._filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        floor = level.amax(dim=(1, 2), keepdim=True) - 8
        return (torch.maximum(level, floor) + 4) / 4
