"""A checkpoint's tensors, turned into layers. They are read without importing transformers."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from shardwork.connectors.errors import SetupError
from shardwork.inference.models.arithmetic import Arithmetic
from shardwork.inference.models.kernels import Layer


class Weights:
    """A checkpoint's tensors by name, converted to the target device and dtype on access."""

    def __init__(self, tensors: Mapping[str, Tensor], arithmetic: Arithmetic) -> None:
        self._tensors = {name.removeprefix("model."): value for name, value in tensors.items()}
        self.arithmetic = arithmetic

    @classmethod
    def read(cls, paths: Iterable[Path], arithmetic: Arithmetic) -> "Weights":
        tensors: dict[str, Tensor] = {}
        for path in paths:
            if path.suffix == ".safetensors":
                tensors |= load_file(path)
            else:
                tensors |= torch.load(path, "cpu", weights_only=True)
        return cls(tensors, arithmetic)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        return self.tensor(name, self.arithmetic.dtype)

    def tensor(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        if name not in self._tensors or not self._tensors[name].is_floating_point():
            raise SetupError(f"backend.model: the weights have no floating-point {name}.")
        # A copy, so that the memory-mapped file is released once all layers are built.
        return self._tensors[name].to(self.arithmetic.device, dtype, copy=True)

    def norm(self, name: str, dtype: torch.dtype | None = None) -> Layer:
        """Build the named layer norm."""
        weight, bias = (
            self.tensor(f"{name}.{part}", dtype or self.arithmetic.dtype)
            for part in ("weight", "bias")
        )
        return partial(F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias)

    def affine(self, name: str) -> tuple[Tensor, Tensor]:
        """A layer's weight and bias in float32. The bias is zero if it has none."""
        weight = self.tensor(f"{name}.weight")
        has_bias = f"{name}.bias" in self
        return weight, self.tensor(f"{name}.bias") if has_bias else weight.new_zeros(len(weight))

    def linear(self, *names: str, scale: float = 1, **options: bool) -> Layer:
        """Build one linear layer, whose output concatenates those of the named layers.

        They may also be convolutions of width 1.
        """
        weights, biases = zip(*map(self.affine, names), strict=True)
        weight = (torch.cat(weights) if len(names) > 1 else weights[0]).flatten(1)
        has_bias = any(f"{name}.bias" in self for name in names)
        bias = torch.cat(biases) * scale if has_bias else None
        return self.arithmetic.linear(weight.mul_(scale), bias, **options)
