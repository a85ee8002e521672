"""Whisper's encoder and decoder. Finished rows can leave the decoder's batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardwork.connectors.heartbeat import beat
from shardwork.inference.models.kernels import gelu_in_place
from shardwork.inference.models.speech.whisper.padding_subsample import PositionLayout
from shardwork.inference.models.speech.whisper.weights import WhisperWeights


class EncodedAudio(NamedTuple):
    """The encoder's output."""

    states: Tensor
    """(rows, positions, width)"""
    bias: Tensor | None = None
    """Each position's attention bias: the log of how many positions it represents."""

    @classmethod
    def concatenate(cls, batches: Sequence["EncodedAudio"]) -> "EncodedAudio":
        """Join batches, padding shorter rows with positions that attention ignores."""
        if len(batches) == 1:
            return batches[0]
        states = pad_sequence([row for batch in batches for row in batch.states], batch_first=True)
        if all(batch.bias is None for batch in batches):
            return cls(states)
        biases = [
            states.new_zeros(batch.states.shape[:2]) if batch.bias is None else batch.bias
            for batch in batches
        ]
        bias_rows = [row for bias in biases for row in bias]
        return cls(states, pad_sequence(bias_rows, batch_first=True, padding_value=-torch.inf))

    @property
    def mask(self) -> Tensor | None:
        return None if self.bias is None else self.bias[:, None, None]

    def map(self, function: Callable[[Tensor], Tensor]) -> "EncodedAudio":
        return EncodedAudio(
            function(self.states), None if self.bias is None else function(self.bias)
        )

    def copy(self) -> "EncodedAudio":
        return self.map(torch.clone)

    def row(self, index: int) -> "EncodedAudio":
        return self.map(lambda tensor: tensor[index : index + 1])


class _TransformerBlock:
    """The self-attention and feed-forward sublayers of an encoder or decoder layer."""

    def __init__(self, weights: WhisperWeights, name: str, heads: int) -> None:
        self._heads = heads
        self._attention_norm = weights.norm(f"{name}.self_attn_layer_norm")
        self._qkv = weights.linear(*(f"{name}.self_attn.{x}_proj" for x in "qkv"))
        self._out_proj = weights.linear(f"{name}.self_attn.out_proj")
        self._norm = weights.norm(f"{name}.final_layer_norm")
        self._fc1 = weights.linear(f"{name}.fc1")
        self._fc2 = weights.linear(f"{name}.fc2")

    def project(self, x: Tensor) -> Tensor:
        """Return queries, keys and values, as (3, rows, heads, positions, head width)."""
        qkv = self._qkv(self._attention_norm(x))
        return qkv.view(*x.shape[:2], 3, self._heads, -1).permute(2, 0, 3, 1, 4)

    def add_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        """Project the heads' outputs, and add the residual `x`."""
        return self._out_proj(attended.transpose(1, 2).flatten(2)).add_(x)

    def feed_forward(self, x: Tensor) -> Tensor:
        hidden = gelu_in_place(self._fc1(self._norm(x)))
        return self._fc2(hidden).add_(x)


class WhisperEncoder:
    """Whisper's audio encoder, which can run on a subset of a window's positions."""

    def __init__(self, weights: WhisperWeights, config: dict[str, Any]) -> None:
        self.device = weights.device
        self._conv1 = weights["encoder.conv1.weight"], weights["encoder.conv1.bias"]
        self._conv2 = weights["encoder.conv2.weight"], weights["encoder.conv2.bias"]
        self._positions = weights["encoder.embed_positions.weight"]
        self._blocks = [
            _TransformerBlock(weights, f"encoder.layers.{index}", config["encoder_attention_heads"])
            for index in range(config["encoder_layers"])
        ]
        self._norm = weights.norm("encoder.layer_norm")

    def __call__(self, features: Tensor, layouts: Sequence[PositionLayout] = ()) -> EncodedAudio:
        """Encode the positions in each row's layout or, without layouts, all positions."""
        x = F.gelu(F.conv1d(features.to(self._positions.dtype), *self._conv1, padding=1))
        x = F.gelu(F.conv1d(x, *self._conv2, stride=2, padding=1)).transpose(1, 2)
        last = len(self._positions) - 1
        bias = None
        if layouts:
            positions = pad_sequence([layout.positions for layout in layouts], batch_first=True)
            positions = positions.to(x.device)
            counts = pad_sequence([layout.counts for layout in layouts], batch_first=True)
            bias = counts.log().to(x)
        else:
            positions = torch.arange(last + 1, device=x.device)[None]
        # Over the padding the convolutions give one constant, except at the very last position.
        source = torch.where(positions == last, -1, positions.clamp(max=x.shape[1] - 2))
        x = x[torch.arange(len(x), device=x.device)[:, None], source] + self._positions[positions]
        mask = EncodedAudio(x, bias).mask
        for block in self._blocks:
            beat()
            queries, keys, values = block.project(x).contiguous()
            attended = F.scaled_dot_product_attention(queries, keys, values, mask)
            x = block.feed_forward(block.add_attention(x, attended))
        return EncodedAudio(self._norm(x), bias)


class _CrossAttention:
    """Cross-attention over the encoder's raw output, with the key and value weights folded in.

    For each head, q.(K e) is (q K).e, and the mean of V e is V times the mean of e. So no keys
    or values are computed or stored, and a row's memory does not grow with the layers.
    """

    def __init__(self, weights: WhisperWeights, name: str, heads: int) -> None:
        self._norm = weights.norm(f"{name}_layer_norm")
        self._query = weights.linear(f"{name}.q_proj")
        self._keys = weights[f"{name}.k_proj.weight"].unflatten(0, (heads, -1))
        self._values = weights[f"{name}.v_proj.weight"].unflatten(0, (heads, -1)).mT.contiguous()
        self._value_bias = weights[f"{name}.v_proj.bias"]
        self._out_proj = weights.linear(f"{name}.out_proj")

    def __call__(self, x: Tensor, audio: EncodedAudio) -> Tensor:
        heads, head_width, width = self._keys.shape
        states = audio.states[:, None]
        mean = F.scaled_dot_product_attention(
            self._folded_queries(x).view(len(x), 1, -1, width),
            states,
            states,
            audio.mask,
            scale=head_width**-0.5,
        )
        values = mean.reshape(-1, heads, width).transpose(0, 1) @ self._values
        return self._out_proj(values.transpose(0, 1).reshape(x.shape) + self._value_bias).add_(x)

    def scores(self, x: Tensor, audio: EncodedAudio, heads: list[int]) -> Tensor:
        """Return a single row's attention scores, as (heads, tokens, positions)."""
        queries = self._folded_queries(x)[:, heads].transpose(0, 1) * self._keys.shape[1] ** -0.5
        scores: Tensor = queries @ audio.states[0].T
        return scores

    def _folded_queries(self, x: Tensor) -> Tensor:
        """Return the queries times the key weights, as (rows x tokens, heads, width)."""
        queries = self._query(self._norm(x)).view(-1, *self._keys.shape[:2]).transpose(0, 1)
        return torch.bmm(queries, self._keys).transpose(0, 1).contiguous()


@dataclass
class DecoderState:
    """The encoder output and key-value cache of the rows that are still being decoded."""

    audio: EncodedAudio
    cache: Tensor
    """Keys and values, allocated once: (layers, 2, rows, heads, positions, head width)."""
    position: int = 0

    def drop(self, finished: list[int]) -> list[int]:
        """Remove rows by moving the last rows into their places.

        Return the previous index of each remaining row.
        """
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


class WhisperDecoder:
    """Whisper's text decoder, with a preallocated key-value cache."""

    def __init__(self, weights: WhisperWeights, config: dict[str, Any]) -> None:
        self.max_positions: int = config["max_target_positions"]
        self._heads = config["decoder_attention_heads"]
        self._embeddings = weights["decoder.embed_tokens.weight"]
        self._positions = weights["decoder.embed_positions.weight"]
        names = [f"decoder.layers.{index}" for index in range(config["decoder_layers"])]
        self._blocks = [_TransformerBlock(weights, name, self._heads) for name in names]
        self._cross_attention = [
            _CrossAttention(weights, f"{name}.encoder_attn", self._heads) for name in names
        ]
        self._norm = weights.norm("decoder.layer_norm")
        untied = "proj_out.weight" in weights
        self._lm_head = weights.linear("proj_out" if untied else "decoder.embed_tokens")

    def start(self, audio: EncodedAudio) -> DecoderState:
        """Allocate the state for decoding a batch."""
        rows, _, width = audio.states.shape
        shape = (len(self._blocks), 2, rows, self._heads, self.max_positions, width // self._heads)
        return DecoderState(audio, audio.states.new_empty(shape))

    def feed(
        self,
        state: DecoderState,
        tokens: Tensor,
        layer_hook: Callable[[int, Tensor], None] | None = None,
    ) -> Tensor:
        """Feed each row its prefix, or one more token, and return its last hidden state.

        `layer_hook` is called with each layer's index and the input to its cross-attention.
        """
        beat()
        start = state.position
        end = start + tokens.shape[1]
        x = self._embeddings[tokens] + self._positions[start:end]
        for layer, (block, cache) in enumerate(zip(self._blocks, state.cache, strict=True)):
            qkv = block.project(x)
            cache[:, :, :, start:end] = qkv[1:]
            keys, values = cache[:, :, :, :end]
            attended = F.scaled_dot_product_attention(qkv[0], keys, values, is_causal=start == 0)
            x = block.add_attention(x, attended)
            if layer_hook:
                layer_hook(layer, x)
            x = block.feed_forward(self._cross_attention[layer](x, state.audio))
        state.position = end
        return x[:, -1]

    def attention(
        self, audio: EncodedAudio, tokens: Tensor, heads: Sequence[tuple[int, int]]
    ) -> Tensor:
        """Return the cross-attention scores of the (layer, head) pairs for one row's tokens."""
        scores = []

        def collect_scores(layer: int, x: Tensor) -> None:
            layer_heads = [head for head_layer, head in heads if head_layer == layer]
            if layer_heads:
                scores.append(self._cross_attention[layer].scores(x, audio, layer_heads))

        self.feed(self.start(audio), tokens, collect_scores)
        return torch.cat(scores)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._lm_head(self._norm(hidden)).float()
