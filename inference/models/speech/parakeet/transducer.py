"""Batched greedy decoding of a transducer, in which each window has its own frame index.

A TDT model also predicts how many frames to skip. An RNN-T model moves on by one at each blank.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardwork.inference.models.devices import NOT_FINITE
from shardwork.inference.models.kernels import Layer
from shardwork.inference.models.speech.parakeet.checkpoint import ParakeetCheckpoint
from shardwork.inference.models.speech.slots import Slots
from shardwork.inference.models.speech.words import TimedToken
from shardwork.inference.models.weights import Weights


class Transducer:
    """The prediction network and the joint network."""

    def __init__(self, weights: Weights, checkpoint: ParakeetCheckpoint) -> None:
        config, generation = checkpoint.config, checkpoint.generation
        self.blank = checkpoint.blank
        self.vocabulary: int = config["vocab_size"]
        self.max_symbols: int = config["max_symbols_per_step"]
        self.has_durations = "durations" in config
        ends = generation.get("eos_token_id")
        self.end_tokens = set(ends if isinstance(ends, list) else [ends])
        device = weights.arithmetic.device
        suppressed = [id for id in generation.get("suppress_tokens") or [] if id < self.vocabulary]
        self.suppressed = torch.tensor(suppressed, dtype=torch.long, device=device)
        self.head = weights.linear("joint.head")
        self._embeddings = weights["decoder.embedding.weight"]
        self._layers = [_lstm_gates(weights, n) for n in range(config["num_decoder_layers"])]
        self._projector = weights.linear("decoder.decoder_projector")
        start = generation.get("decoder_start_token_id")
        tokens = torch.tensor([self.blank if start is None else start], device=device)
        zeros = self._embeddings.new_zeros(1, 2 * len(self._layers) + 1, self._embeddings.shape[1])
        self.first_state = self.predict(tokens, zeros)

    def predict(self, tokens: Tensor, state: Tensor) -> Tensor:
        """The state after one more token: each LSTM layer's output and cell, and the prediction."""
        x, values = self._embeddings[tokens], []
        for layer, gates in enumerate(self._layers):
            write, keep, new, show = gates(torch.cat([x, state[:, 2 * layer]], dim=1)).chunk(4, 1)
            cell = keep.sigmoid() * state[:, 2 * layer + 1] + write.sigmoid() * new.tanh()
            x = show.sigmoid() * cell.tanh()
            values += [x, cell]
        return torch.stack([*values, self._projector(x)], dim=1)


def _lstm_gates(weights: Weights, layer: int) -> Layer:
    weight, bias = (
        [weights.tensor(f"decoder.lstm.{part}_{side}_l{layer}") for side in ("ih", "hh")]
        for part in ("weight", "bias")
    )
    return weights.arithmetic.linear(torch.cat(weight, dim=1), bias[0] + bias[1])


class Emissions:
    """The tokens that one window has emitted so far."""

    def __init__(self, frames: Tensor, transducer: Transducer) -> None:
        self.frames = frames
        self.tokens: list[TimedToken] = []
        self.log_probs: list[float] = []
        self.finished = False
        self.is_stuck = False
        """Whether it has run out of steps before its last frame."""
        self._transducer = transducer
        self._length = len(frames)
        self._frame = 0
        self._steps_left = transducer.max_symbols * len(frames) - 1

    def add(self, *step: float) -> None:
        token, duration, log_prob = int(step[0]), int(step[1]), step[2]
        if math.isnan(log_prob):
            raise FloatingPointError(NOT_FINITE)
        is_end = token in self._transducer.end_tokens
        if token != self._transducer.blank and not is_end:
            self.tokens.append(TimedToken(token, self._frame, self._frame + max(duration, 1)))
            self.log_probs.append(log_prob)
        self._frame += duration
        self._steps_left -= 1
        self.finished = is_end or self._frame >= self._length
        if self._steps_left <= 0 and not self.finished:
            self.finished = self.is_stuck = True


class TransducerSlots(Slots[Emissions]):
    """The slots of a transducer."""

    def __init__(self, transducer: Transducer, count: int, max_frames: int) -> None:
        first = transducer.first_state
        super().__init__(count, 3, first.device)
        self._transducer = transducer
        self._frames = first.new_zeros(count, max_frames, first.shape[2])
        self._state = first.repeat(count, 1, 1)
        self._slots = torch.arange(count, device=first.device)
        self._frame = torch.zeros_like(self._slots)
        self._symbols = torch.zeros_like(self._slots)
        """How many tokens each has emitted at its current frame."""

    def _tensors(self) -> Sequence[Tensor]:
        return self._frames, self._state, self._frame, self._symbols

    def _fill(self, slots: slice, windows: Sequence[Emissions]) -> None:
        frames = pad_sequence([window.frames for window in windows], batch_first=True)
        self._frames[slots, : frames.shape[1]] = frames
        self._state[slots] = self._transducer.first_state
        self._frame[slots].zero_()
        self._symbols[slots].zero_()

    def _step(self, rows: int, *sizes: int) -> None:
        model = self._transducer
        state, frame, symbols = self._state[:rows], self._frame[:rows], self._symbols[:rows]
        joined = self._frames[self._slots[:rows], frame] + state[:, -1]
        logits = model.head(joined.relu_()).float()
        of_tokens = logits[:, : model.vocabulary].index_fill_(1, model.suppressed, -torch.inf)
        log_probs, tokens = of_tokens.log_softmax(-1).max(-1)
        is_blank = tokens == model.blank
        if model.has_durations:
            durations = torch.maximum(logits[:, model.vocabulary :].argmax(-1), is_blank)
        else:
            durations = (is_blank | (symbols.add_(1) >= model.max_symbols)).long()
            symbols.mul_(1 - durations)
        state.copy_(torch.where(is_blank[:, None, None], state, model.predict(tokens, state)))
        frame.add_(durations).clamp_(max=self._frames.shape[1] - 1)
        self._output[:rows] = torch.stack([tokens.float(), durations.float(), log_probs], dim=1)
