"""Greedy decoding of Whisper: the rules that end a window's tokens, and the decoder's slots."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwork.inference.models.devices import NOT_FINITE
from shardwork.inference.models.speech.repeats import RepetitionDetector
from shardwork.inference.models.speech.slots import Slots
from shardwork.inference.models.speech.whisper.network import (
    AttentionProbe,
    EncodedAudio,
    WhisperDecoder,
)

_MIN_GPU_CACHE_POSITIONS = 64
_MIN_GPU_AUDIO_POSITIONS = 256


class SuppressedTokens(NamedTuple):
    """The token ids that decoding may not choose."""

    always: Tensor
    at_start: Tensor


class TokenSequence:
    """The tokens decoded so far for one window, and the rules that stop it."""

    def __init__(
        self,
        audio: EncodedAudio,
        audible: int,
        prefix: list[int],
        end_token: int,
        max_tokens: int,
        max_repeat: float = math.inf,
    ) -> None:
        self.audio = audio
        self.audible = audible
        """How many of the audio's positions are not padding."""
        self.prefix = prefix
        self.tokens: list[int] = []
        self.places: list[int] = []
        """For each token, the position that the model attended to most."""
        self.finished = False
        self.reached_end = False
        """Whether the model emitted the end token, as opposed to being stopped."""
        self._end_token = end_token
        self._max_tokens = max_tokens
        self._max_repeat = max_repeat
        self._log_probs: list[float] = []
        self._repetition = RepetitionDetector()

    @property
    def confidence(self) -> float:
        """The geometric mean of the chosen tokens' probabilities."""
        return math.exp(sum(self._log_probs) / len(self._log_probs))

    def add(self, *step: float) -> None:
        """Append a token. A loop is truncated to its first repetition, and ends the sequence."""
        token, log_prob = int(step[0]), step[1]
        if math.isnan(log_prob):
            raise FloatingPointError(NOT_FINITE)
        self._log_probs.append(log_prob)
        if token == self._end_token:
            self.finished = True
            self.reached_end = True
            return
        self.tokens.append(token)
        self.places.append(int(step[2]))
        self._repetition.add(token)
        loop_start = self._repetition.loop_start
        if loop_start is not None:
            del self.tokens[loop_start:]
            del self.places[loop_start:]
            del self._log_probs[loop_start:]
            self.finished = True
        elif (
            len(self.tokens) >= self._max_tokens
            or self._repetition.longest_repeat > self._max_repeat
        ):
            self.finished = True


class WhisperSlots(Slots[TokenSequence]):
    """The slots of Whisper's decoder. The prefixes of all sequences must be equally long."""

    def __init__(
        self,
        decoder: WhisperDecoder,
        suppressed: SuppressedTokens,
        alignment_heads: Sequence[tuple[int, int]],
        count: int,
        positions: int,
    ) -> None:
        """`positions` is the most that the encoder gives for a window."""
        self._states = decoder.new_audio(count, positions).zero_()
        device = self._states.device
        super().__init__(count, 3, device)
        ((best, _),) = Counter(layer for layer, _ in alignment_heads).most_common(1)
        self._probe = AttentionProbe(best)
        heads = [head for layer, head in alignment_heads if layer == best]
        self._probed_heads = torch.tensor(heads, device=device)
        self._is_audible = self._states.new_zeros(count, positions)
        self._decoder = decoder
        self._suppressed = suppressed
        self._bias = self._states.new_zeros(count, positions)
        self._cache = decoder.new_cache(count)
        self._cached = 0
        """How many positions of the cache hold numbers. The rest cost a CPU no memory yet."""
        self._length = 0
        """How many of them the active slots use at most."""
        self._tokens = torch.zeros(count, dtype=torch.long, device=device)
        self._positions = torch.zeros_like(self._tokens)

    def _tensors(self) -> Sequence[Tensor]:
        cache = self._cache[..., : self._length, :]
        return self._states, self._bias, self._is_audible, cache, self._tokens, self._positions

    def _fill(self, slots: slice, windows: Sequence[TokenSequence]) -> None:
        audio = EncodedAudio.concatenate([window.audio for window in windows])
        span = audio.states.shape[1]
        self._states[slots, :span] = audio.states
        self._bias[slots, :span] = 0 if audio.bias is None else audio.bias
        self._bias[slots, span:] = -torch.inf
        audible = torch.tensor([[window.audible] for window in windows], device=self._bias.device)
        self._is_audible[slots] = torch.arange(self._bias.shape[1], device=audible.device) < audible
        prefixes = torch.tensor([window.prefix for window in windows], device=self._tokens.device)
        self._use_cache(prefixes.shape[1])
        self._positions[slots] = prefixes.shape[1]
        if not self._is_cpu:
            # An idle slot steps on, and nobody checks that its values stay finite.
            self._cache[slots, ..., : self._cached, :] = 0
        hidden = self._decoder.prefill(audio, prefixes, self._cache[slots], self._probe)
        self._choose(slots, hidden, torch.cat(self._suppressed))
        for window, first in zip(windows, self._output[slots].tolist(), strict=True):
            window.add(*first)

    def _prepare_steps(self, active: Sequence[TokenSequence]) -> tuple[int, ...]:
        length = max(len(one.prefix) + len(one.tokens) for one in active) + self._steps_per_read - 1
        self._use_cache(self._padded(length, _MIN_GPU_CACHE_POSITIONS, self._cache.shape[4]))
        span = max(one.audio.states.shape[1] for one in active)
        return self._length, self._padded(span, _MIN_GPU_AUDIO_POSITIONS, self._bias.shape[1])

    def _step(self, rows: int, *sizes: int) -> None:
        length, span = sizes
        audio = EncodedAudio(self._states[:rows, :span], self._bias[:rows, :span])
        # A finished or idle slot may be anywhere.
        positions = self._positions[:rows].clamp_(max=length - 1)
        cache = self._cache[:rows, ..., :length, :]
        hidden = self._decoder.step(audio, self._tokens[:rows], positions, cache, self._probe)
        self._choose(slice(rows), hidden, self._suppressed.always)
        positions += 1

    def _choose(self, slots: slice, hidden: Tensor, suppressed: Tensor) -> None:
        logits = self._decoder.logits(hidden).index_fill_(1, suppressed, -torch.inf)
        log_probs, tokens = logits.log_softmax(-1).max(-1)
        self._tokens[slots] = tokens
        attention = self._probe.weights.index_select(1, self._probed_heads).sum(1)
        places = (attention * self._is_audible[slots, : attention.shape[1]]).argmax(-1)
        self._output[slots] = torch.stack([tokens.float(), log_probs, places.float()], dim=1)

    def _use_cache(self, length: int) -> None:
        """Attention masks what is unwritten, but a NaN would get through the mask."""
        if length > self._cached:
            self._cache[..., self._cached : length, :] = 0
            self._cached = length
        self._length = length
