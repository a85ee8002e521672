"""Whisper's encoder, and a decoder whose rows can leave the batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardwork.connectors.heartbeat import beat
from shardwork.inference.models.whisper.padding_subsample import Layout
from shardwork.inference.models.whisper.weights import Weights


class Audio(NamedTuple):
    """The encoder's output."""

    states: Tensor
    """(rows, positions, width)"""
    bias: Tensor | None = None
    """What attention adds to each position's score: the log of how many it stands for."""

    @classmethod
    def joined(cls, parts: Sequence["Audio"]) -> "Audio":
        if len(parts) == 1:
            return parts[0]
        states = pad_sequence([row for part in parts for row in part.states], batch_first=True)
        if all(part.bias is None for part in parts):
            return cls(states)
        biases = [
            states.new_zeros(part.states.shape[:2]) if part.bias is None else part.bias
            for part in parts
        ]
        return cls(states, pad_sequence([row for bias in biases for row in bias], True, -torch.inf))

    @property
    def mask(self) -> Tensor | None:
        return None if self.bias is None else self.bias[:, None, None]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Audio":
        return Audio(change(self.states), None if self.bias is None else change(self.bias))

    def copy(self) -> "Audio":
        return self.map(torch.clone)

    def row(self, index: int) -> "Audio":
        return self.map(lambda tensor: tensor[index : index + 1])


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

    def merge(self, x: Tensor, mixed: Tensor) -> Tensor:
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

    def __call__(self, features: Tensor, layouts: Sequence[Layout] = ()) -> Audio:
        """Encodes the positions of each row's layout or, without layouts, all of them."""
        x = F.gelu(F.conv1d(features.to(self._positions.dtype), *self._first, padding=1))
        x = F.gelu(F.conv1d(x, *self._second, stride=2, padding=1)).transpose(1, 2)
        last, bias = len(self._positions) - 1, None
        if layouts:
            at = pad_sequence([layout.positions for layout in layouts], True).to(x.device)
            bias = pad_sequence([layout.counts for layout in layouts], True).log().to(x)
        else:
            at = torch.arange(last + 1, device=x.device)[None]
        # Over the padding the convolutions give one constant, except at the very last position.
        source = torch.where(at == last, -1, at.clamp(max=x.shape[1] - 2))
        x = x[torch.arange(len(x), device=x.device)[:, None], source] + self._positions[at]
        mask = Audio(x, bias).mask
        for block in self._blocks:
            beat()
            queries, keys, values = block.project(x).contiguous()
            mixed = F.scaled_dot_product_attention(queries, keys, values, mask)
            x = block.feed_forward(block.merge(x, mixed))
        return Audio(self._norm(x), bias)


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

    def __call__(self, x: Tensor, audio: Audio) -> Tensor:
        heads, head_width, width = self._keys.shape
        states = audio.states[:, None]
        mean = F.scaled_dot_product_attention(
            self._folded(x).view(len(x), 1, -1, width),
            states,
            states,
            audio.mask,
            scale=head_width**-0.5,
        )
        values = mean.reshape(-1, heads, width).transpose(0, 1) @ self._values
        return self._merge(values.transpose(0, 1).reshape(x.shape) + self._value_bias).add_(x)

    def scores(self, x: Tensor, audio: Audio, heads: list[int]) -> Tensor:
        """For a single row, as (heads, tokens, positions)."""
        queries = self._folded(x)[:, heads].transpose(0, 1) * self._keys.shape[1] ** -0.5
        scores: Tensor = queries @ audio.states[0].T
        return scores

    def _folded(self, x: Tensor) -> Tensor:
        """The queries, as (rows x tokens, heads, width)."""
        queries = self._query(self._norm(x)).view(-1, *self._keys.shape[:2]).transpose(0, 1)
        return torch.bmm(queries, self._keys).transpose(0, 1).contiguous()


@dataclass
class Rows:
    """The state of the rows that are still being decoded."""

    audio: Audio
    cache: Tensor
    """Keys and values, allocated once: (layers, 2, rows, heads, positions, head width)."""
    position: int = 0

    def drop(self, finished: list[int]) -> list[int]:
        """Fill the finished rows' places with the last rows. Returns where each row now was."""
        order = list(range(len(self.audio.states)))
        for row in sorted(finished, reverse=True):
            last = len(order) - 1
            if row != last:
                for tensor in self.audio:
                    if tensor is not None:
                        tensor[row] = tensor[last]
                used = self.cache[..., : self.position, :]
                used[:, :, row] = used[:, :, last]
                order[row] = order[last]
            order.pop()
        self.audio = self.audio.map(lambda tensor: tensor[: len(order)])
        self.cache = self.cache[:, :, : len(order)]
        return order


class Decoder:
    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        self.longest: int = config["max_target_positions"]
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

    def start(self, audio: Audio) -> Rows:
        rows, _, width = audio.states.shape
        shape = (len(self._blocks), 2, rows, self._heads, self.longest, width // self._heads)
        return Rows(audio, audio.states.new_empty(shape))

    def feed(
        self, rows: Rows, tokens: Tensor, watch: Callable[[int, Tensor], None] | None = None
    ) -> Tensor:
        """Give each row its first tokens, or one more, and return its last hidden state."""
        beat()
        at, to = rows.position, rows.position + tokens.shape[1]
        x = self._embeddings[tokens] + self._positions[at:to]
        for layer, (block, cache) in enumerate(zip(self._blocks, rows.cache, strict=True)):
            qkv = block.project(x)
            cache[:, :, :, at:to] = qkv[1:]
            keys, values = cache[:, :, :, :to]
            mixed = F.scaled_dot_product_attention(qkv[0], keys, values, is_causal=not at)
            x = block.merge(x, mixed)
            if watch:
                watch(layer, x)
            x = block.feed_forward(self._cross[layer](x, rows.audio))
        rows.position = to
        return x[:, -1]

    def attention(self, audio: Audio, tokens: Tensor, heads: Sequence[tuple[int, int]]) -> Tensor:
        """The scores of some (layer, head) pairs over one row's audio, as it reads the tokens."""
        scores = []

        def watch(layer: int, x: Tensor) -> None:
            if wanted := [head for at, head in heads if at == layer]:
                scores.append(self._cross[layer].scores(x, audio, wanted))

        self.feed(self.start(audio), tokens, watch)
        return torch.cat(scores)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary(self._norm(hidden)).float()
