"""How a network multiplies: at one precision, with the best kernels that its device has for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwork.inference.models import int8, kernels
from shardwork.inference.models.cpu import Cpu, Precision, this_cpu
from shardwork.inference.models.kernels import Layer


@dataclass(frozen=True)
class Arithmetic:
    """A precision on a device. Any precision works on any device, if only at float32's speed."""

    device: torch.device
    precision: Precision = "float32"
    cpu: Cpu = field(default_factory=this_cpu)

    @property
    def dtype(self) -> torch.dtype:
        """That of the activations."""
        dtype: torch.dtype = getattr(torch, self.precision.replace("int8", "float32"))
        return dtype

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def dtype_for_transformers(self, setting: str) -> torch.dtype:
        """Its layers cannot be emulated, so a CPU runs them in float32 unless `dtype` is set."""
        return torch.float32 if self.is_cpu and setting == "auto" else self.dtype

    def describe(self) -> str:
        """Such as `int8 on oneDNN with AMX`."""
        if not self.is_cpu:
            return f"{self.precision} on the GPU"
        if self.precision == "int8":
            return f"int8 on {int8.best_kernel(self.cpu)[0]}"
        if self.is_emulated:
            return f"{self.precision} on plain torch, which multiplies it as float32"
        if self.precision == "bfloat16":
            return f"bfloat16 on oneDNN with {self.cpu.bfloat16}"
        return "float32 on the CPU"

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None,
        *,
        quantise: bool = True,
        overwrites: bool = False,
    ) -> Layer:
        """A linear layer. One that may not be quantised stays in float32 under `int8`.

        With `overwrites`, its input is of no use afterwards.
        """
        weight = weight.to(self.dtype)
        bias = None if bias is None else bias.to(self.dtype)
        if self.precision == "int8" and quantise:
            _, kernel = int8.best_kernel(self.cpu if self.is_cpu else Cpu())
            return int8.linear(weight, bias, kernel, overwrites=overwrites)
        if not self.is_cpu:
            return partial(F.linear, weight=weight, bias=bias)
        if self.is_emulated:
            bias = None if bias is None else bias.float()
            return self.product(kernels.linear(weight.float(), bias))
        return kernels.linear(weight, bias)

    def attention(self) -> Callable[..., Tensor]:
        """Attention over many positions, with a mask that is the same for all of a row's queries.

        Torch's own multiplies with MKL, which leaves AVX-512 unused on AMD's CPUs. Those are
        nearly all that have bfloat16 and no AMX.
        """
        if self.is_cpu and self.cpu.bfloat16 == "AVX-512" and kernels.has_attention(self.dtype):
            return kernels.attention
        return self.product(F.scaled_dot_product_attention)

    def product(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A function that multiplies matrices, such as attention or a convolution.

        A CPU that lacks the instructions is many times slower at half precision. The instructions
        add in float32 and round the result, so doing that by hand keeps the precision.
        """
        if not self.is_emulated:
            return function

        def in_float32(*arguments: Any, **options: Any) -> Tensor:
            wide = (one.float() if isinstance(one, Tensor) else one for one in arguments)
            return function(*wide, **options).to(self.dtype)

        return in_float32

    @property
    def is_emulated(self) -> bool:
        is_native = self.dtype == torch.float32 or (
            self.precision == "bfloat16" and self.cpu.bfloat16
        )
        return self.is_cpu and not is_native
