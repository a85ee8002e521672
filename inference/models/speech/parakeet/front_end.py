"""Parakeet's log-mel features, and the convolutions that subsample them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwork.inference.media.audio.recording import RATE, Samples
from shardwork.inference.models.speech.mel import mel_filters
from shardwork.inference.models.weights import Weights

_LOG_GUARD = 2**-24
_MIN_DEVIATION = 1e-5


class FrontEnd:
    """Turns clips into the encoder's frames. Padding changes none of a clip's own."""

    def __init__(
        self, weights: Weights, encoder: dict[str, Any], extractor: dict[str, Any]
    ) -> None:
        arithmetic = weights.arithmetic
        self._device, self._dtype = arithmetic.device, arithmetic.dtype
        self._hop: int = extractor.get("hop_length", 160)
        self._fft_size: int = extractor.get("n_fft", 512)
        self._preemphasis: float = extractor.get("preemphasis", 0.97) or 0
        self._hann = torch.hann_window(extractor.get("win_length", 400), False, device=self._device)
        self._filters = mel_filters(encoder["num_mel_bins"], self._fft_size).to(self._device)
        self._factor: int = encoder["subsampling_factor"]
        self._scale = math.sqrt(encoder["hidden_size"]) if encoder.get("scale_input", True) else 1
        self.frame_seconds = self._hop * self._factor / RATE

        def convolution(index: int) -> tuple[Tensor, Tensor]:
            weight, bias = (weights[f"{name}.layers.{index}.{part}"] for part in ("weight", "bias"))
            return weight.contiguous(memory_format=torch.channels_last), bias

        name = "encoder.subsampling"
        self._convolve = arithmetic.product(F.conv2d)
        self._first = convolution(0)
        self._separable = [
            (convolution(index), weights.linear(f"{name}.layers.{index + 1}", quantise=False))
            for index in range(2, 3 * int(math.log2(self._factor)) - 1, 3)
        ]
        # Its columns are reordered, so that it reads channels-last values as they lie.
        weight, bias = weights.affine(f"{name}.linear")
        weight = weight.unflatten(1, (len(self._first[1]), -1)).mT.flatten(1)
        self._linear = arithmetic.linear(weight, bias, quantise=False)

    def frames(self, samples: int) -> int:
        """How many frames a clip has."""
        return math.ceil(samples // self._hop / self._factor)

    def __call__(self, clips: Sequence[Samples]) -> Tensor:
        """Return (clips, frames, width) in float32."""
        samples = torch.tensor([len(clip) for clip in clips], device=self._device)
        lengths = samples // self._hop if len(clips) > 1 else None
        x = self.features(clips, lengths).to(self._dtype)[:, None]
        x = self._convolve(x, *self._first, stride=2, padding=1).permute(0, 2, 3, 1).relu_()
        for depthwise, pointwise in self._separable:
            if lengths is not None:
                lengths = (lengths + 1) // 2
            x = _zero_padding(x, lengths).permute(0, 3, 1, 2)
            x = self._convolve(x, *depthwise, stride=2, padding=1, groups=x.shape[1])
            x = pointwise(x.permute(0, 2, 3, 1).contiguous()).relu_()
        return self._linear(x.flatten(2)).float() * self._scale

    def features(self, clips: Sequence[Samples], lengths: Tensor | None) -> Tensor:
        """Return (clips, steps, bands), with each band normalised over the clip's own steps."""
        padded = torch.zeros(len(clips), max(map(len, clips)))
        for row, clip in zip(padded.numpy(), clips, strict=True):
            row[: len(clip)] = clip
            row[1 : len(clip)] -= self._preemphasis * clip[:-1]
        spectrum = torch.stft(
            *(padded.to(self._device), self._fft_size, self._hop, len(self._hann), self._hann),
            pad_mode="constant",
            return_complex=True,
        )
        power = spectrum.real.square() + spectrum.imag.square()
        level = _zero_padding((self._filters @ power[..., :-1] + _LOG_GUARD).log_().mT, lengths)
        steps = level.shape[1] if lengths is None else lengths[:, None, None]
        centred = _zero_padding(level - level.sum(1, keepdim=True) / steps, lengths)
        deviation = (centred.square().sum(1, keepdim=True) / (steps - 1)).sqrt_()
        return (centred / (deviation + _MIN_DEVIATION)).contiguous()


def _zero_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return x
    is_padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
    return x.masked_fill_(is_padding.view(*is_padding.shape, *[1] * (x.dim() - 2)), 0)
