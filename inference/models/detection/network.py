"""The forward pass of a detection model. This module needs only torch and transformers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from shardwork.connectors.heartbeat import beat
from shardwork.inference.media.images.picture import Pixels
from shardwork.inference.models.devices import require_finite
from shardwork.inference.models.kernels import use_onednn


class PixelScaling(NamedTuple):
    """The normalisation and padding that turn 8-bit pixels into a model's input."""

    factor: float = 1 / 255
    mean: Sequence[float] | float = 0.0
    std: Sequence[float] | float = 1.0
    padded_size: tuple[int, int] | None = None
    """The (height, width) to pad to, for a model with a fixed input size."""


class DetectionNetwork:
    """A transformers detection model, optimised in place for inference."""

    def __init__(self, model: Any, scaling: PixelScaling) -> None:
        for module in list(model.modules()):
            _fold_batch_norm(module)
            if type(module).__name__.startswith("ResNet"):
                _use_inplace_relu(module)
        use_onednn(model)
        self._model = model.to(memory_format=torch.channels_last)
        self._scaling = scaling
        self._mean = torch.tensor(scaling.mean, device=model.device)
        self._std = torch.tensor(scaling.std, device=model.device)

    @torch.inference_mode()
    def __call__(self, views: Sequence[Pixels]) -> Any:
        """Run the model on views of one size. Its logits and boxes are float32, on the host."""
        beat()
        model = self._model
        values = torch.from_numpy(np.stack(views)).to(model.device) * self._scaling.factor
        x = ((values - self._mean) / self._std).to(model.dtype).permute(0, 3, 1, 2)
        if padded_size := self._scaling.padded_size:
            padding = (0, padded_size[1] - x.shape[3], 0, padded_size[0] - x.shape[2])
            mask = F.pad(torch.ones_like(x[:, 0], dtype=torch.long), padding)
            output = model(pixel_values=F.pad(x, padding), pixel_mask=mask)
        else:
            output = model(pixel_values=x)
        output.logits = output.logits.float().cpu()
        output.pred_boxes = require_finite(output.pred_boxes.float().cpu())
        return output


@torch.no_grad()
def _fold_batch_norm(module: nn.Module) -> None:
    """Fold a ResNet layer's frozen batch norm into its convolution."""
    convolution = getattr(module, "convolution", None)
    norm = getattr(module, "normalization", None)
    if not (isinstance(convolution, nn.Conv2d) and hasattr(norm, "running_var")):
        return
    frozen: Any = norm
    epsilon = getattr(norm, "eps", 1e-5)
    scale = frozen.weight.float() * (frozen.running_var.float() + epsilon).rsqrt()
    old_bias = 0 if convolution.bias is None else convolution.bias
    bias = frozen.bias + (old_bias - frozen.running_mean) * scale
    convolution.weight.copy_(convolution.weight * scale[:, None, None, None])
    convolution.bias = nn.Parameter(bias.to(convolution.weight.dtype))
    module.normalization = nn.Identity()


def _use_inplace_relu(module: nn.Module) -> None:
    if isinstance(getattr(module, "activation", None), nn.ReLU):
        module.activation = nn.ReLU(inplace=True)
