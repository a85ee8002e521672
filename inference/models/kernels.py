"""Sends a model's float32 layers on an x86 CPU to oneDNN, which computes the same values faster.

Left alone, torch gives linear layers, and on one thread 1 x 1 convolutions too, to its BLAS.
"""

from functools import partial

import torch
from torch import Tensor, nn


def on_x86(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and torch.backends.quantized.engine in ("x86", "fbgemm")
    )


def use_onednn(model: nn.Module) -> None:
    for layer in model.modules() if torch.backends.mkldnn.is_available() else ():
        if type(layer) is nn.Linear and on_x86(layer.weight):
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
        elif type(layer) is nn.Conv2d and on_x86(layer.weight) and _is_pointwise(layer):
            layer.forward = partial(_pointwise, layer)  # type: ignore[method-assign]


def _is_pointwise(layer: nn.Conv2d) -> bool:
    return layer.kernel_size == (1, 1) and layer.padding == (0, 0)


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")
    return y


def _pointwise(layer: nn.Conv2d, x: Tensor) -> Tensor:
    return torch.mkldnn_convolution(
        x, layer.weight, layer.bias, (0, 0), layer.stride, layer.dilation, layer.groups
    )
