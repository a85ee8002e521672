"""Parakeet's FastConformer encoder, on the frames of several clips packed into one matrix.

One short clip has too few frames to keep a wide matrix product busy, and padding is pure waste. So
linear layers take the packed frames, and only attention and the convolution see the clips.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwork.connectors.heartbeat import beat
from shardwork.inference.models.weights import Weights

_BATCH_NORM_EPSILON = 1e-5


class Packing:
    """Where each clip's frames are in the packed matrix.

    On a CPU the clips are taken one by one. A GPU takes them as a padded batch, for fewer launches.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self._is_padding = None
        if device.type != "cpu":
            steps = torch.arange(max(lengths))
            is_padding = steps >= torch.tensor(lengths)[:, None]
            starts = torch.tensor([0, *accumulate(lengths)][:-1])
            self._to_padded = (starts[:, None] + steps).masked_fill(is_padding, 0).to(device)
            self._to_packed = (~is_padding).flatten().nonzero()[:, 0].to(device)
            self._is_padding = is_padding.to(device)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)[self._to_packed]

    def by_clip(self, function: Callable[[Tensor, Tensor | None], Tensor], x: Tensor) -> Tensor:
        """Apply a function of (clips, frames, width), and of which frames are padding, if any."""
        if self._is_padding is None:
            return torch.cat([function(clip[None], None)[0] for clip in x.split(self.lengths)])
        return self.pack(function(x[self._to_padded], self._is_padding))


class _Attention:
    """Self-attention with relative positions, as in Transformer-XL."""

    def __init__(self, weights: Weights, name: str, heads: int, positions: Tensor) -> None:
        arithmetic = weights.arithmetic
        self._heads = heads
        self._matmul = arithmetic.product(torch.matmul)
        self._attention = arithmetic.product(F.scaled_dot_product_attention)
        (query, bias), *others = (weights.affine(f"{name}.{x}_proj") for x in "qkv")
        scale = (len(query) // heads) ** -0.5
        content, position = (weights.tensor(f"{name}.bias_{x}") for x in "uv")
        parts = [(query * scale, (bias + content.flatten()) * scale), *others]
        self._qkv = arithmetic.linear(*map(torch.cat, zip(*parts, strict=True)), overwrites=True)
        self._position_bias = ((position - content) * scale)[:, None].to(arithmetic.dtype)
        keys = F.linear(positions, weights.tensor(f"{name}.relative_k_proj.weight"))
        keys = keys.T.unflatten(0, (heads, -1))
        self._position_keys = keys.to(arithmetic.dtype).contiguous()
        self._out_proj = weights.linear(f"{name}.o_proj", overwrites=True)

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        return self._out_proj(packing.by_clip(self._attend, self._qkv(x)))

    def _attend(self, qkv: Tensor, is_padding: Tensor | None) -> Tensor:
        length, middle = qkv.shape[1], self._position_keys.shape[2] // 2
        queries, keys, values = qkv.unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        position_keys = self._position_keys[..., middle - length + 1 : middle + length]
        by_distance = self._matmul(queries + self._position_bias, position_keys).contiguous()
        # Row i needs the distances from i down to i - length + 1, so each starts one place earlier.
        strides = (*by_distance.stride()[:2], 2 * length - 2, 1)
        by_position = by_distance.as_strided((*queries.shape[:3], length), strides, length - 1)
        if is_padding is not None:
            by_position = by_position.masked_fill(is_padding[:, None, None], -torch.inf)
        attended = self._attention(queries, keys, values, by_position, scale=1)
        return attended.transpose(1, 2).flatten(2)


class _Convolution:
    """The conformer's convolution module, with its batch norm folded in."""

    def __init__(self, weights: Weights, name: str) -> None:
        self._convolve = weights.arithmetic.product(F.conv2d)
        self._expand = weights.linear(f"{name}.pointwise_conv1", overwrites=True)
        self._project = weights.linear(f"{name}.pointwise_conv2", overwrites=True)
        kernel, bias = weights.affine(f"{name}.depthwise_conv")
        gain, shift = weights.affine(f"{name}.norm")
        gain *= (weights.tensor(f"{name}.norm.running_var") + _BATCH_NORM_EPSILON).rsqrt()
        bias = (bias - weights.tensor(f"{name}.norm.running_mean")) * gain + shift
        self._kernel = (kernel * gain[:, None, None])[:, :, None].to(weights.arithmetic.dtype)
        self._bias = bias.to(weights.arithmetic.dtype)

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        return self._project(packing.by_clip(self._depthwise, self._expand(x)))

    def _depthwise(self, x: Tensor, is_padding: Tensor | None) -> Tensor:
        x = F.glu(x)
        if is_padding is not None:
            x.masked_fill_(is_padding[..., None], 0)
        # As a channels-last image of one row, the frames need no transposing.
        image, padding = x[:, None].permute(0, 3, 1, 2), (0, self._kernel.shape[3] // 2)
        y = self._convolve(image, self._kernel, self._bias, padding=padding, groups=x.shape[2])
        return F.silu(y, inplace=True)[:, :, 0].mT


class _FeedForward:
    """Half a step of a feed-forward network."""

    def __init__(self, weights: Weights, name: str) -> None:
        self._expand = weights.linear(f"{name}.linear1", overwrites=True)
        self._project = weights.linear(f"{name}.linear2", scale=0.5, overwrites=True)

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        return self._project(F.silu(self._expand(x), inplace=True))


class _Block:
    """A conformer block. Its residual stream stays in float32, where it cannot overflow."""

    def __init__(self, weights: Weights, name: str, heads: int, positions: Tensor) -> None:
        self._dtype = weights.arithmetic.dtype
        modules: dict[str, Callable[[Tensor, Packing], Tensor]] = {
            "feed_forward1": _FeedForward(weights, f"{name}.feed_forward1"),
            "self_att": _Attention(weights, f"{name}.self_attn", heads, positions),
            "conv": _Convolution(weights, f"{name}.conv"),
            "feed_forward2": _FeedForward(weights, f"{name}.feed_forward2"),
        }
        self._modules = [
            (weights.norm(f"{name}.norm_{key}", torch.float32), module)
            for key, module in modules.items()
        ]
        self._norm = weights.norm(f"{name}.norm_out", torch.float32)

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        for norm, module in self._modules:
            x += module(norm(x).to(self._dtype), packing)
        return self._norm(x)


class ConformerEncoder:
    """The encoder's blocks, for clips of up to `max_frames`."""

    def __init__(self, weights: Weights, config: dict[str, Any], max_frames: int) -> None:
        self._dtype = weights.arithmetic.dtype
        width, heads = config["hidden_size"], config["num_attention_heads"]
        rates = 1 / 10_000 ** (torch.arange(0, width, 2) / width)
        angles = torch.arange(max_frames - 1, -max_frames, -1)[:, None] * rates
        positions = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
        positions = positions.to(weights.arithmetic.device)
        self._blocks = [
            _Block(weights, f"encoder.layers.{index}", heads, positions)
            for index in range(config["num_hidden_layers"])
        ]

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        """Encode packed frames, which it overwrites."""
        for block in self._blocks:
            beat()
            x = block(x, packing)
        return x.to(self._dtype)
