"""Whisper's encoder and decoder."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardwork.connectors.heartbeat import beat
from shardwork.inference.models.kernels import gelu_in_place
from shardwork.inference.models.speech.whisper.padding_subsample import PositionLayout
from shardwork.inference.models.weights import Weights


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

    def row(self, index: int, positions: int) -> "EncodedAudio":
        """One row, without what follows its first so many positions."""
        part = slice(index, index + 1), slice(positions)
        return EncodedAudio(self.states[part], None if self.bias is None else self.bias[part])


class AttentionProbe:
    """Catches one decoder layer's attention to the audio, for the last token of each row."""

    weights: Tensor
    """(rows, heads, positions)"""

    def __init__(self, layer: int) -> None:
        self.layer = layer


class _TransformerBlock:
    """The self-attention and feed-forward sublayers of an encoder or decoder layer."""

    def __init__(self, weights: Weights, name: str, heads: int, *, quantise: bool) -> None:
        linear = partial(weights.linear, quantise=quantise)
        self._heads = heads
        self._attention_norm = weights.norm(f"{name}.self_attn_layer_norm")
        self._qkv = linear(*(f"{name}.self_attn.{x}_proj" for x in "qkv"))
        self._out_proj = linear(f"{name}.self_attn.out_proj")
        self._norm = weights.norm(f"{name}.final_layer_norm")
        self._fc1 = linear(f"{name}.fc1")
        # A few of its inputs are far larger than the rest, which int8 would round away.
        self._fc2 = linear(f"{name}.fc2", quantise=False)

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

    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        self.device = weights.arithmetic.device
        self._convolve = weights.arithmetic.product(F.conv1d)
        self._attend = weights.arithmetic.attention()
        heads = config["encoder_attention_heads"]
        self._conv1 = weights["encoder.conv1.weight"], weights["encoder.conv1.bias"]
        self._conv2 = weights["encoder.conv2.weight"], weights["encoder.conv2.bias"]
        self._positions = weights["encoder.embed_positions.weight"]
        self._blocks = [
            _TransformerBlock(weights, f"encoder.layers.{index}", heads, quantise=True)
            for index in range(config["encoder_layers"])
        ]
        self._norm = weights.norm("encoder.layer_norm")

    def __call__(self, features: Tensor, layouts: Sequence[PositionLayout] = ()) -> EncodedAudio:
        """Encode the positions in each row's layout or, without layouts, all positions."""
        x = F.gelu(self._convolve(features.to(self._positions.dtype), *self._conv1, padding=1))
        x = F.gelu(self._convolve(x, *self._conv2, stride=2, padding=1)).transpose(1, 2)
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
            attended = self._attend(queries, keys, values, mask)
            x = block.feed_forward(block.add_attention(x, attended))
        return EncodedAudio(self._norm(x), bias)


class _CrossAttention:
    """Cross-attention over the encoder's raw output, with the key and value weights folded in.

    For each head, q.(K e) is (q K).e, and the mean of V e is V times the mean of e. So no keys
    or values are computed or stored, and a row's memory does not grow with the layers.
    """

    def __init__(self, weights: Weights, name: str, layer: int, heads: int) -> None:
        self._layer = layer
        self._is_cpu = weights.arithmetic.is_cpu
        self._bmm = weights.arithmetic.product(torch.bmm)
        self._mm = weights.arithmetic.product(torch.mm)
        self._attend = weights.arithmetic.attention()
        self._norm = weights.norm(f"{name}_layer_norm")
        self._query = weights.linear(f"{name}.q_proj", quantise=False)
        keys = weights[f"{name}.k_proj.weight"].unflatten(0, (heads, -1))
        self._keys = keys * keys.shape[1] ** -0.5
        self._values = weights[f"{name}.v_proj.weight"].unflatten(0, (heads, -1)).mT.contiguous()
        self._value_bias = weights[f"{name}.v_proj.bias"]
        self._out_proj = weights.linear(f"{name}.out_proj", quantise=False)

    def __call__(self, x: Tensor, audio: EncodedAudio, probe: AttentionProbe | None) -> Tensor:
        is_probed = probe and probe.layer == self._layer
        heads, _, width = self._keys.shape
        queries = self._folded_queries(x).view(len(x), -1, width)
        if self._is_cpu:
            states = audio.states[:, None]
            mean = self._attend(queries[:, None], states, states, audio.mask, scale=1)
            if probe and is_probed:
                # oneDNN would build a batched kernel for each new shape, which takes far longer.
                pairs = zip(audio.states, queries[:, -heads:], strict=True)
                scores = torch.stack([self._mm(own, query.T) for own, query in pairs]).mT
                scores = scores if audio.bias is None else scores + audio.bias[:, None]
                probe.weights = scores.softmax(-1)
        else:
            # A GPU's fused attention has no fast kernel for a head as wide as the model.
            scores = self._bmm(queries, audio.states.mT)
            if audio.bias is not None:
                scores += audio.bias[:, None]
            weights = scores.softmax(-1)
            mean = self._bmm(weights, audio.states)
            if probe and is_probed:
                probe.weights = weights[:, -heads:]
        values = self._bmm(mean.reshape(-1, heads, width).transpose(0, 1), self._values)
        return self._out_proj(values.transpose(0, 1).reshape(x.shape) + self._value_bias).add_(x)

    def scores(self, x: Tensor, audio: EncodedAudio, heads: list[int]) -> Tensor:
        """Return some heads' attention scores, as (rows, heads, tokens, positions)."""
        queries = self._folded_queries(x).unflatten(0, x.shape[:2])
        chosen = torch.cat([queries[:, :, head] for head in heads], dim=1)
        return self._bmm(chosen, audio.states.mT).view(len(x), len(heads), x.shape[1], -1)

    def _folded_queries(self, x: Tensor) -> Tensor:
        """Return the queries times the key weights, as (rows x tokens, heads, width)."""
        queries = self._query(self._norm(x)).view(-1, *self._keys.shape[:2]).transpose(0, 1)
        return self._bmm(queries, self._keys).transpose(0, 1).contiguous()


class WhisperDecoder:
    """Whisper's text decoder. Its caller holds the cache of keys and values."""

    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        self.max_positions: int = config["max_target_positions"]
        self._heads = config["decoder_attention_heads"]
        self._attend = weights.arithmetic.product(F.scaled_dot_product_attention)
        self._embeddings = weights["decoder.embed_tokens.weight"]
        self._positions = weights["decoder.embed_positions.weight"]
        names = [f"decoder.layers.{index}" for index in range(config["decoder_layers"])]
        self._blocks = [
            _TransformerBlock(weights, name, self._heads, quantise=False) for name in names
        ]
        self._cross_attention = [
            _CrossAttention(weights, f"{name}.encoder_attn", layer, self._heads)
            for layer, name in enumerate(names)
        ]
        self._norm = weights.norm("decoder.layer_norm")
        head = "proj_out" if "proj_out.weight" in weights else "decoder.embed_tokens"
        self._lm_head = weights.linear(head, quantise=False)

    def new_audio(self, rows: int, positions: int) -> Tensor:
        """Room for the encoder's output, with no values."""
        return self._positions.new_empty(rows, positions, self._positions.shape[1])

    def new_cache(self, rows: int) -> Tensor:
        """Room for (rows, layers, keys and values, heads, positions, head width)."""
        positions, width = self.max_positions, self._positions.shape[1] // self._heads
        return self._positions.new_empty(rows, len(self._blocks), 2, self._heads, positions, width)

    def prefill(
        self,
        audio: EncodedAudio,
        tokens: Tensor,
        cache: Tensor | None = None,
        probe: AttentionProbe | None = None,
        layer_hook: Callable[[int, Tensor], None] | None = None,
    ) -> Tensor:
        """Feed each row its first tokens, and return its last hidden state.

        `layer_hook` is called with each layer's index and the input to its cross-attention.
        """
        beat()
        length = tokens.shape[1]
        x = self._embeddings[tokens] + self._positions[:length]
        for layer, block in enumerate(self._blocks):
            qkv = block.project(x)
            if cache is not None:
                cache[:, layer, :, :, :length] = qkv[1:].transpose(0, 1)
            x = block.add_attention(x, self._attend(*qkv, is_causal=True))
            if layer_hook:
                layer_hook(layer, x)
            x = block.feed_forward(self._cross_attention[layer](x, audio, probe))
        return x[:, -1]

    def step(
        self,
        audio: EncodedAudio,
        tokens: Tensor,
        positions: Tensor,
        cache: Tensor,
        probe: AttentionProbe | None = None,
    ) -> Tensor:
        """Feed each row one token, at its own position. No shape depends on the values."""
        x = (self._embeddings[tokens] + self._positions[positions])[:, None]
        is_unwritten = torch.arange(cache.shape[4], device=x.device) > positions[:, None]
        mask = x.new_zeros(is_unwritten.shape).masked_fill_(is_unwritten, -torch.inf)[:, None, None]
        rows = torch.arange(len(x), device=x.device)
        for layer, block in enumerate(self._blocks):
            qkv = block.project(x)
            cache[rows, layer, :, :, positions] = qkv[1:, :, :, 0].transpose(0, 1)
            attended = self._attend(qkv[0], cache[:, layer, 0], cache[:, layer, 1], mask)
            x = block.add_attention(x, attended)
            x = block.feed_forward(self._cross_attention[layer](x, audio, probe))
        return x[:, 0]

    def attention(
        self, audio: EncodedAudio, tokens: Tensor, heads: Sequence[tuple[int, int]]
    ) -> Tensor:
        """Return the (layer, head) pairs' scores on the audio: (rows, pairs, tokens, positions)."""
        scores = []

        def collect_scores(layer: int, x: Tensor) -> None:
            layer_heads = [head for head_layer, head in heads if head_layer == layer]
            if layer_heads:
                scores.append(self._cross_attention[layer].scores(x, audio, layer_heads))

        self.prefill(audio, tokens, layer_hook=collect_scores)
        return torch.cat(scores, dim=1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._lm_head(self._norm(hidden)).float()
