"""oneDNN kernels for float32 layers on an x86 CPU, which compute the same values faster.

By default, torch sends linear layers, and on one thread 1 x 1 convolutions too, to its BLAS.
"""

from functools import partial

import torch
from torch import Tensor, nn


def is_x86_float32(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and torch.backends.quantized.engine in ("x86", "fbgemm")
    )


def use_onednn(model: nn.Module) -> None:
    """Switch the model's eligible linear layers and 1 x 1 convolutions to oneDNN, in place."""
    if not torch.backends.mkldnn.is_available():
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and is_x86_float32(layer.weight):
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
        elif type(layer) is nn.Conv2d and is_x86_float32(layer.weight) and _is_pointwise(layer):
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
