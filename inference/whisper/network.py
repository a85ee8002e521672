"""Whisper's encoder, and a decoder that takes one token per row at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwork.connectors.heartbeat import beat
from shardwork.inference.whisper.weights import Weights


class _Block:
    """The self-attention and feed-forward weights that both kinds of layer have."""

    def __init__(self, weights: Weights, name: str, heads: int) -> None:
        self._heads = heads
        self._attention_norm = weights.norm(f"{name}.self_attn_layer_norm")
        self._qkv = weights.linear(*(f"{name}.self_attn.{x}_proj" for x in "qkv"))
        self._merge = weights.linear(f"{name}.self_attn.out_proj")
        self._norm = weights.norm(f"{name}.final_layer_norm")
        self._widen = weights.linear(f"{name}.fc1")
        self._narrow = weights.linear(f"{name}.fc2")

    def project(self, x: Tensor) -> Tensor:
        """Queries, keys and values, as (3, rows, heads, positions, head width)."""
        qkv = self._qkv(self._attention_norm(x))
        return qkv.view(*x.shape[:2], 3, self._heads, -1).permute(2, 0, 3, 1, 4)

    def attend(self, x: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        mixed = F.scaled_dot_product_attention(queries, keys, values)
        return self._merge(mixed.transpose(1, 2).flatten(2)).add_(x)

    def feed_forward(self, x: Tensor) -> Tensor:
        wide: Tensor = torch.ops.aten.gelu_(self._widen(self._norm(x)))
        return self._narrow(wide).add_(x)


class Encoder:
    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        self._first = weights["encoder.conv1.weight"], weights["encoder.conv1.bias"]
        self._second = weights["encoder.conv2.weight"], weights["encoder.conv2.bias"]
        self._positions = weights["encoder.embed_positions.weight"]
        self._blocks = [
            _Block(weights, f"encoder.layers.{index}", config["encoder_attention_heads"])
            for index in range(config["encoder_layers"])
        ]
        self._norm = weights.norm("encoder.layer_norm")

    def __call__(self, features: Tensor) -> Tensor:
        x = F.gelu(F.conv1d(features.to(self._positions.dtype), *self._first, padding=1))
        x = F.gelu(F.conv1d(x, *self._second, stride=2, padding=1)).transpose(1, 2)
        # Over the padding the convolutions give one constant, except at the very last position.
        padding = x[:, -2:-1].expand(-1, len(self._positions) - x.shape[1], -1)
        x = torch.cat([x[:, :-1], padding, x[:, -1:]], dim=1) + self._positions
        for block in self._blocks:
            beat()
            x = block.feed_forward(block.attend(x, *block.project(x).contiguous()))
        return self._norm(x)


class _CrossAttention:
    """Attends over the encoder's raw output, with the key and value weights folded around it.

    For each head, q.(K e) is (q K).e, and the mean of V e is V times the mean of e. So no keys
    or values are computed or stored, and a row's memory does not grow with the layers.
    """

    def __init__(self, weights: Weights, name: str, heads: int) -> None:
        self._norm = weights.norm(f"{name}_layer_norm")
        self._query = weights.linear(f"{name}.q_proj")
        self._keys = weights[f"{name}.k_proj.weight"].unflatten(0, (heads, -1))
        self._values = weights[f"{name}.v_proj.weight"].unflatten(0, (heads, -1)).mT.contiguous()
        self._value_bias = weights[f"{name}.v_proj.bias"]
        self._merge = weights.linear(f"{name}.out_proj")

    def __call__(self, x: Tensor, audio: Tensor) -> Tensor:
        heads, head_width, _ = self._keys.shape
        queries = self._query(self._norm(x)).view(len(x), heads, head_width).transpose(0, 1)
        folded = (queries @ self._keys).transpose(0, 1).contiguous()
        mean = F.scaled_dot_product_attention(
            folded[:, None], audio[:, None], audio[:, None], scale=head_width**-0.5
        )
        values = (mean[:, 0].transpose(0, 1) @ self._values).transpose(0, 1).reshape(x.shape)
        return self._merge(values + self._value_bias).add_(x)


@dataclass
class Rows:
    """The state of the rows that are still being decoded."""

    audio: Tensor
    cache: Tensor
    """Keys and values, allocated once: (layers, 2, rows, heads, positions, head width)."""
    position: int = 0

    def drop(self, finished: list[int]) -> list[int]:
        """Fill the finished rows' places with the last rows. Returns where each row now was."""
        order = list(range(len(self.audio)))
        for row in sorted(finished, reverse=True):
            last = len(order) - 1
            if row != last:
                self.audio[row] = self.audio[last]
                used = self.cache[..., : self.position, :]
                used[:, :, row] = used[:, :, last]
                order[row] = order[last]
            order.pop()
        self.audio, self.cache = self.audio[: len(order)], self.cache[:, :, : len(order)]
        return order


class Decoder:
    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        self._heads = config["decoder_attention_heads"]
        self._embeddings = weights["decoder.embed_tokens.weight"]
        self._positions = weights["decoder.embed_positions.weight"]
        names = [f"decoder.layers.{index}" for index in range(config["decoder_layers"])]
        self._blocks = [_Block(weights, name, self._heads) for name in names]
        self._cross = [
            _CrossAttention(weights, f"{name}.encoder_attn", self._heads) for name in names
        ]
        self._norm = weights.norm("decoder.layer_norm")
        untied = "proj_out.weight" in weights
        self._vocabulary = weights.linear("proj_out" if untied else "decoder.embed_tokens")

    def start(self, audio: Tensor) -> Rows:
        positions, width = self._positions.shape
        shape = (len(self._blocks), 2, len(audio), self._heads, positions, width // self._heads)
        return Rows(audio, audio.new_empty(shape))

    def step(self, rows: Rows, tokens: Tensor) -> Tensor:
        """Feed each row its next token, and return the hidden states."""
        beat()
        at = rows.position
        x = (self._embeddings[tokens] + self._positions[at])[:, None]
        for block, cross, cache in zip(self._blocks, self._cross, rows.cache, strict=True):
            qkv = block.project(x)
            cache[:, :, :, at : at + 1] = qkv[1:]
            x = block.attend(x, qkv[0], cache[0, :, :, : at + 1], cache[1, :, :, : at + 1])
            x = block.feed_forward(cross(x, rows.audio))
        rows.position += 1
        return x[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary(self._norm(hidden)).float()
