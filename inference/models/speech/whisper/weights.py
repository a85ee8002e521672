"""Whisper's weights, turned into layers on the fastest kernel that keeps their values."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from shardwork.connectors.errors import SetupError
from shardwork.inference.models import kernels

Layer = Callable[[Tensor], Tensor]


class WhisperWeights:
    """A checkpoint's tensors by name, converted to the target device and dtype on access."""

    def __init__(
        self, tensors: dict[str, Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._tensors = {name.removeprefix("model."): value for name, value in tensors.items()}
        self.device = device
        self.dtype = dtype

    @classmethod
    def read(
        cls, paths: Iterable[Path], device: torch.device, dtype: torch.dtype
    ) -> "WhisperWeights":
        tensors: dict[str, Tensor] = {}
        for path in paths:
            if path.suffix == ".safetensors":
                tensors |= load_file(path)
            else:
                tensors |= torch.load(path, "cpu", weights_only=True)
        return cls(tensors, device, dtype)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors or not self._tensors[name].is_floating_point():
            raise SetupError(f"backend.model: the weights have no floating-point {name}.")
        # A copy, so that the memory-mapped file is released once all layers are built.
        return self._tensors[name].to(self.device, self.dtype, copy=True)

    def norm(self, name: str) -> Layer:
        """Build the named layer norm."""
        weight, bias = self[f"{name}.weight"], self[f"{name}.bias"]
        return partial(F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias)

    def linear(self, *names: str) -> Layer:
        """Build one fused linear layer, whose output concatenates those of the named layers."""
        weights = [self[f"{name}.weight"] for name in names]
        biases = [
            self[f"{name}.bias"] if f"{name}.bias" in self else weight.new_zeros(len(weight))
            for name, weight in zip(names, weights, strict=True)
        ]
        return kernels.linear(torch.cat(weights), torch.cat(biases))
