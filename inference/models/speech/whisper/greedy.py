"""Greedy decoding. Tokens stay on the device, and the host reads them only every few steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwork.inference.models.devices import NOT_FINITE
from shardwork.inference.models.speech.repeats import RepetitionDetector
from shardwork.inference.models.speech.whisper.network import DecoderState, WhisperDecoder

# Reading a token makes the host wait for the GPU. Between reads, finished rows waste compute.
_GPU_STEPS_PER_READ = 8


class SuppressedTokens(NamedTuple):
    """The token ids that decoding may not choose."""

    always: Tensor
    at_start: Tensor


class TokenSequence:
    """The tokens decoded so far for one row, and the rules that stop it."""

    def __init__(self, end_token: int, max_tokens: int, max_repeat: float = math.inf) -> None:
        self.tokens: list[int] = []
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

    def add(self, token: int, log_prob: float) -> None:
        """Append a token. A loop is truncated to its first repetition, and ends the sequence."""
        if math.isnan(log_prob):
            raise FloatingPointError(NOT_FINITE)
        self._log_probs.append(log_prob)
        if token == self._end_token:
            self.finished = True
            self.reached_end = True
            return
        self.tokens.append(token)
        self._repetition.add(token)
        loop_start = self._repetition.loop_start
        if loop_start is not None:
            del self.tokens[loop_start:]
            del self._log_probs[loop_start:]
            self.finished = True
        elif (
            len(self.tokens) >= self._max_tokens
            or self._repetition.longest_repeat > self._max_repeat
        ):
            self.finished = True


def greedy_decode(
    decoder: WhisperDecoder,
    state: DecoderState,
    prefix: Tensor,
    suppressed: SuppressedTokens,
    sequences: Sequence[TokenSequence],
    steps_per_read: int | None = None,
) -> None:
    """Feed each row its `prefix` tokens, then extend `sequences` until all are finished."""
    if not steps_per_read:
        steps_per_read = 1 if prefix.device.type == "cpu" else _GPU_STEPS_PER_READ
    active = list(sequences)
    tokens = prefix
    masked = torch.cat([suppressed.always, suppressed.at_start])
    while active:
        steps: list[Tensor] = []
        while len(steps) < steps_per_read and state.position < decoder.max_positions:
            logits = decoder.logits(decoder.feed(state, tokens)).index_fill_(1, masked, -torch.inf)
            log_probs, tokens = logits.log_softmax(-1).max(-1, keepdim=True)
            steps.append(torch.cat([tokens.float(), log_probs], dim=1))
            masked = suppressed.always
        for sequence, new_tokens in zip(active, torch.stack(steps, dim=1).tolist(), strict=True):
            for token, log_prob in new_tokens:
                if not sequence.finished:
                    sequence.add(int(token), log_prob)
        finished = [row for row, sequence in enumerate(active) if sequence.finished]
        if finished:
            order = state.drop(finished)
            active = [active[row] for row in order]
            tokens = tokens[order]
