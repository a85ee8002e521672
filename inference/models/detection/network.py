"""Runs a detection model on views of one size. It needs only torch and transformers."""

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


class Scaling(NamedTuple):
    """From bytes to the values that a model takes."""

    factor: float = 1 / 255
    mean: Sequence[float] | float = 0.0
    spread: Sequence[float] | float = 1.0
    padded: tuple[int, int] | None = None
    """The height and width of a model that takes only one."""


class DetectionNetwork:
    def __init__(self, model: Any, scaling: Scaling) -> None:
        for module in list(model.modules()):
            _fold_norm(module)
            if type(module).__name__.startswith("ResNet"):
                _rectify_in_place(module)
        use_onednn(model)
        self._model = model.to(memory_format=torch.channels_last)
        self._scaling = scaling
        self._mean = torch.tensor(scaling.mean, device=model.device)
        self._spread = torch.tensor(scaling.spread, device=model.device)

    @torch.inference_mode()
    def __call__(self, views: Sequence[Pixels]) -> Any:
        """The model's output, with logits and boxes in float32 on the host."""
        beat()
        model = self._model
        values = torch.from_numpy(np.stack(views)).to(model.device) * self._scaling.factor
        x = ((values - self._mean) / self._spread).to(model.dtype).permute(0, 3, 1, 2)
        if padded := self._scaling.padded:
            lacking = (0, padded[1] - x.shape[3], 0, padded[0] - x.shape[2])
            mask = F.pad(torch.ones_like(x[:, 0], dtype=torch.long), lacking)
            output = model(pixel_values=F.pad(x, lacking), pixel_mask=mask)
        else:
            output = model(pixel_values=x)
        output.logits = output.logits.float().cpu()
        output.pred_boxes = require_finite(output.pred_boxes.float().cpu())
        return output


@torch.no_grad()
def _fold_norm(module: nn.Module) -> None:
    """Fold a ResNet layer's frozen batch norm into its convolution."""
    convolution, norm = getattr(module, "convolution", None), getattr(module, "normalization", None)
    if not (isinstance(convolution, nn.Conv2d) and hasattr(norm, "running_var")):
        return
    frozen: Any = norm
    scale = (
        frozen.weight.float() * (frozen.running_var.float() + getattr(norm, "eps", 1e-5)).rsqrt()
    )
    before = 0 if convolution.bias is None else convolution.bias
    bias = frozen.bias + (before - frozen.running_mean) * scale
    convolution.weight.copy_(convolution.weight * scale[:, None, None, None])
    convolution.bias = nn.Parameter(bias.to(convolution.weight.dtype))
    module.normalization = nn.Identity()


def _rectify_in_place(module: nn.Module) -> None:
    if isinstance(getattr(module, "activation", None), nn.ReLU):
        module.activation = nn.ReLU(inplace=True)
