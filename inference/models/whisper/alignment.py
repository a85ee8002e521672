"""Word times, from where the decoder's alignment heads attend as it reads a transcript back."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.speech.recognizer import Word
from shardwork.inference.models.whisper.features import POSITION

_SMOOTHING = 7

Spell = Callable[[Iterable[int]], str]


def token_starts(scores: Tensor) -> list[float]:
    """Seconds, from attention scores of (heads, tokens, positions)."""
    attention = scores.float().softmax(-1)
    spread = attention.std(1, correction=0, keepdim=True).clamp(min=1e-12)
    standard = (attention - attention.mean(1, keepdim=True)) / spread
    padded = F.pad(standard, (_SMOOTHING // 2,) * 2, mode="replicate")
    smooth = padded.unfold(-1, _SMOOTHING, 1).median(-1).values.mean(0)
    return [start * POSITION / RATE for start in warp(smooth.double().cpu().numpy())]


def warp(gain: NDArray[np.float64]) -> list[int]:
    """Where the best path from corner to corner enters each row, moving only right and down."""
    sums = gain.cumsum(1)
    arriving = np.full(gain.shape[1], -np.inf)
    arriving[0] = 0
    entries, totals = [], []
    for row, running in zip(gain, sums, strict=True):
        entries.append(arriving - running + row)
        totals.append(np.maximum.accumulate(entries[-1]) + running)
        arriving = np.maximum(totals[-1], np.concatenate([[-np.inf], totals[-1][:-1]]))
    starts, column = [], gain.shape[1] - 1
    for index in reversed(range(len(gain))):
        column = int(entries[index][: column + 1].argmax())
        starts.append(column)
        if index and column and totals[index - 1][column - 1] >= totals[index - 1][column]:
            column -= 1
    return starts[::-1]


def timed_words(
    tokens: Sequence[int], starts: Sequence[float], spell: Spell, spaced: bool
) -> list[Word]:
    """`starts` has one more entry than `tokens`: the end of the last."""
    words: list[Word] = []
    for first, last, text in _whole_characters(tokens, spell):
        piece = Word(starts[first], starts[last], text)
        spoken = any(map(str.isalnum, text))
        if not words:
            words.append(piece)
        elif spoken and not any(map(str.isalnum, words[-1].text)):
            words[-1] = piece._replace(text=words[-1].text + text)
        elif text.startswith(" ") or (spoken and not spaced and not text.isascii()):
            words.append(piece)
        else:
            # Punctuation takes up the pause after a word, and is no part of its time.
            end = piece.end if spoken else words[-1].end
            words[-1] = Word(words[-1].start, end, words[-1].text + text)
    return [word for word in words if word.text.strip()]


def _whole_characters(tokens: Sequence[int], spell: Spell) -> Iterator[tuple[int, int, str]]:
    """The shortest runs of tokens that split no character, as a token is only bytes."""
    first = 0
    for last in range(1, len(tokens) + 1):
        text = spell(tokens[first:last])
        if not text.endswith("\ufffd") or last == len(tokens):
            yield first, last, text
            first = last
