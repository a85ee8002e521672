"""Linear layers in int8, with the same integers on every kernel.

Weights have a scale for each output, and 7 bits, since AVX2 would saturate at 8. Each row of the
input has a scale of its own, so no row depends on the others in its batch.
"""

import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwork.inference.models.cpu import Cpu
from shardwork.inference.models.kernels import Layer, works

_MAX_WEIGHT = 63
_MAX_INPUT = 127
_ZERO_POINT = 128

Kernel = Callable[[Tensor, Tensor], Layer]
"""Takes integer weights and their scales. Its layer rounds its input, which it may overwrite."""


def best_kernel(cpu: Cpu) -> tuple[str, Kernel]:
    """The fastest kernel that works here, and its name."""
    kernels = [("oneDNN", _onednn), ("FBGEMM", _fbgemm)] if cpu.int8 else []
    for name, kernel in reversed(kernels) if cpu.int8 == "AVX2" else kernels:
        if works(_TRIALS[kernel]):
            return f"{name} with {cpu.int8}", kernel
    return "plain torch", _plain


def linear(
    weight: Tensor, bias: Tensor | None, kernel: Kernel, *, overwrites: bool = False
) -> Layer:
    """A layer that `overwrites` its input saves a pass through memory."""
    weight_scales = _scales(weight, _MAX_WEIGHT)
    product = kernel((weight / weight_scales).round_().to(torch.int8), weight_scales[:, 0])

    def layer(x: Tensor) -> Tensor:
        scales = _scales(x, _MAX_INPUT)
        scaled = x.mul_(scales.reciprocal()) if overwrites else x * scales.reciprocal()
        y = product(scaled).mul_(scales)
        return y if bias is None else y.add_(bias)

    return layer


def _scales(rows: Tensor, largest_integer: int) -> Tensor:
    peaks = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    return peaks.clamp_(min=1e-20) / largest_integer


def _onednn(integers: Tensor, scales: Tensor) -> Layer:
    packed = torch.ops.onednn.qlinear_prepack(integers, None)
    zeros = torch.zeros(len(scales), dtype=torch.long)
    to_unsigned = _unsigned_in_one_pass if works(_try_one_pass) else _unsigned

    def product(x: Tensor) -> Tensor:
        unsigned = to_unsigned(x).contiguous()
        y: Tensor = torch.ops.onednn.qlinear_pointwise(
            *(unsigned, 1.0, _ZERO_POINT, packed, scales, zeros, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        return y

    return product


def _unsigned(x: Tensor) -> Tensor:
    # Torch has vector instructions for these two conversions, but not for the direct one.
    return x.round_().add_(_ZERO_POINT).to(torch.int16).to(torch.uint8)


def _unsigned_in_one_pass(x: Tensor) -> Tensor:
    return torch.quantize_per_tensor(x, 1.0, _ZERO_POINT, torch.quint8).int_repr()


def _try_one_pass() -> tuple[Tensor, Tensor]:
    x = torch.arange(-_MAX_INPUT, _MAX_INPUT, 0.25)
    # Torch warns once that quantised tensors will go.
    with warnings.catch_warnings(action="ignore"):
        return _unsigned_in_one_pass(x), _unsigned(x)


def _fbgemm(integers: Tensor, scales: Tensor) -> Layer:
    zeros = torch.zeros(len(scales), dtype=torch.long)
    # Torch warns that quantised tensors will go. Then this fails its trial, and oneDNN is used.
    with warnings.catch_warnings(action="ignore"):
        weight = torch._make_per_channel_quantized_tensor(integers, scales.double(), zeros, 0)
        packed = torch.ops.quantized.linear_prepack(weight, None)
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
    return lambda x: multiply(x, 1.0, _ZERO_POINT, packed)


def _plain(integers: Tensor, scales: Tensor) -> Layer:
    return lambda x: F.linear(x.round_(), integers.float()).mul_(scales)


def _trial(kernel: Kernel) -> tuple[Tensor, Tensor]:
    """The extremes are among the values, since they are what would saturate."""
    integers = torch.randint(-_MAX_WEIGHT, _MAX_WEIGHT + 1, (48, 64), dtype=torch.int8)
    x = torch.randint(-_MAX_INPUT, _MAX_INPUT + 1, (5, 64)).float()
    integers[0], x[0] = _MAX_WEIGHT, _MAX_INPUT
    scales = torch.full((48,), 2.0**-10)
    return kernel(integers, scales)(x.clone()), _plain(integers, scales)(x)


_TRIALS = {kernel: partial(_trial, kernel) for kernel in (_onednn, _fbgemm)}
