"""Word timestamps, by dynamic time warping over the decoder's cross-attention."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.speech.recognizer import Word
from shardwork.inference.models.speech.whisper.features import POSITION
from shardwork.inference.models.speech.words import join_fragments

_MEDIAN_FILTER_WIDTH = 7

Detokenizer = Callable[[Iterable[int]], str]


def token_starts(scores: Tensor, sizes: Sequence[tuple[int, int]]) -> list[list[float]]:
    """Return each token's start in seconds, from scores (rows, heads, tokens, positions).

    `sizes` has each row's own tokens and positions. The rest is padding.
    """
    tokens, positions = torch.tensor(sizes, device=scores.device).T[:, :, None, None, None]
    steps = torch.arange(scores.shape[3], device=scores.device)
    is_token = torch.arange(scores.shape[2], device=scores.device)[:, None] < tokens
    attention = scores.float().masked_fill(steps >= positions, -torch.inf).softmax(-1) * is_token
    centred = (attention - attention.sum(2, keepdim=True) / tokens) * is_token
    normalised = centred / (centred.square().sum(2, keepdim=True) / tokens).sqrt().clamp(min=1e-12)
    # The filter sees each row's first and last position repeated.
    reach = _MEDIAN_FILTER_WIDTH // 2
    sources = torch.arange(-reach, len(steps) + reach, device=scores.device).clamp(min=0)
    padded = normalised.take_along_dim(torch.minimum(sources, positions - 1), dim=3)
    smooth = _sliding_median(padded).mean(1).cpu().double().numpy()
    return [
        [start * POSITION / RATE for start in dynamic_time_warp(gain[:count, :length])]
        for gain, (count, length) in zip(smooth, sizes, strict=True)
    ]


def _sliding_median(x: Tensor) -> Tensor:
    """By a sorting network, which is many times faster than `median` on so few values."""
    values = list(x.unfold(-1, _MEDIAN_FILTER_WIDTH, 1).unbind(-1))
    # Each pass of a bubble sort puts the largest of the rest last.
    for last in range(_MEDIAN_FILTER_WIDTH - 1, _MEDIAN_FILTER_WIDTH // 2 - 1, -1):
        for index in range(last):
            pair = values[index : index + 2]
            values[index : index + 2] = torch.minimum(*pair), torch.maximum(*pair)
    return values[_MEDIAN_FILTER_WIDTH // 2]


def dynamic_time_warp(gain: NDArray[np.float64]) -> list[int]:
    """Return the column at which the best monotonic corner-to-corner path enters each row."""
    sums = gain.cumsum(1)
    arriving = np.full(gain.shape[1], -np.inf)
    arriving[0] = 0
    # Per row: the gain of entering at each column, and the best total on reaching each column.
    entries = []
    totals = []
    for row, running in zip(gain, sums, strict=True):
        entries.append(arriving - running + row)
        totals.append(np.maximum.accumulate(entries[-1]) + running)
        arriving = np.maximum(totals[-1], np.concatenate([[-np.inf], totals[-1][:-1]]))
    # Backtrack from the last corner.
    starts = []
    column = gain.shape[1] - 1
    for index in reversed(range(len(gain))):
        column = int(entries[index][: column + 1].argmax())
        starts.append(column)
        if index and column and totals[index - 1][column - 1] >= totals[index - 1][column]:
            column -= 1
    return starts[::-1]


def timed_words(
    tokens: Sequence[int], starts: Sequence[float], detokenize: Detokenizer, *, spaced: bool
) -> list[Word]:
    """Group tokens into words. `starts` has one more entry than `tokens`: the end of the last."""
    groups = _character_groups(tokens, detokenize)
    fragments = (Word(starts[first], starts[last], text) for first, last, text in groups)
    return join_fragments(fragments, spaced=spaced)


def _character_groups(
    tokens: Sequence[int], detokenize: Detokenizer
) -> Iterator[tuple[int, int, str]]:
    """Yield the shortest runs of tokens that split no UTF-8 character, with their text."""
    first = 0
    for last in range(1, len(tokens) + 1):
        text = detokenize(tokens[first:last])
        if not text.endswith("\ufffd") or last == len(tokens):
            yield first, last, text
            first = last
