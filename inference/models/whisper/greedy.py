"""The decoding loop. Tokens stay on the device, and the host reads them only now and then."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwork.inference.models.devices import NOT_FINITE
from shardwork.inference.models.speech.repeats import Repeats
from shardwork.inference.models.whisper.network import Decoder, Rows

# Reading a token makes the host wait for the GPU. Between reads, finished rows run on in vain.
_GPU_STEPS_PER_READ = 8


class Banned(NamedTuple):
    always: Tensor
    at_first: Tensor


class Draft:
    """One row's tokens so far."""

    def __init__(self, end: int, room: int, longest_repeat: float = math.inf) -> None:
        self.tokens: list[int] = []
        self.open = True
        self.ended = False
        """Whether the model itself chose to stop."""
        self._end, self._room, self._longest_repeat = end, room, longest_repeat
        self._log_odds: list[float] = []
        self._repeats = Repeats()

    @property
    def confidence(self) -> float:
        """The geometric mean of the chosen tokens' probabilities."""
        return math.exp(sum(self._log_odds) / len(self._log_odds))

    def add(self, token: int, log_odds: float) -> None:
        if math.isnan(log_odds):
            raise FloatingPointError(NOT_FINITE)
        self._log_odds.append(log_odds)
        if token == self._end:
            self.open, self.ended = False, True
            return
        self.tokens.append(token)
        self._repeats.add(token)
        if (cut := self._repeats.loop_from) is not None:
            del self.tokens[cut:], self._log_odds[cut:]
            self.open = False
        elif len(self.tokens) >= self._room or self._repeats.longest > self._longest_repeat:
            self.open = False


def greedy(
    decoder: Decoder,
    rows: Rows,
    opening: Tensor,
    banned: Banned,
    drafts: Sequence[Draft],
    steps_per_read: int | None = None,
) -> None:
    """Feed the rows their `opening` tokens, and go on until every draft is closed."""
    steps = steps_per_read or (1 if opening.device.type == "cpu" else _GPU_STEPS_PER_READ)
    live, tokens, barred = list(drafts), opening, torch.cat(banned)
    while live:
        chosen: list[Tensor] = []
        while len(chosen) < steps and rows.position < decoder.longest:
            logits = decoder.logits(decoder.feed(rows, tokens)).index_fill_(1, barred, -torch.inf)
            log_odds, tokens = logits.log_softmax(-1).max(-1, keepdim=True)
            chosen.append(torch.cat([tokens.float(), log_odds], dim=1))
            barred = banned.always
        for draft, news in zip(live, torch.stack(chosen, dim=1).tolist(), strict=True):
            for token, odds in news:
                if draft.open:
                    draft.add(int(token), odds)
        if closed := [row for row, draft in enumerate(live) if not draft.open]:
            order = rows.drop(closed)
            live, tokens = [live[row] for row in order], tokens[order]
