"""Word timestamps, by dynamic time warping over the decoder's cross-attention."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.speech.recognizer import Word
from shardwork.inference.models.speech.whisper.features import POSITION

_MEDIAN_FILTER_WIDTH = 7

Detokenizer = Callable[[Iterable[int]], str]


def token_starts(scores: Tensor) -> list[float]:
    """Return each token's start in seconds, from attention scores (heads, tokens, positions)."""
    attention = scores.float().softmax(-1)
    std = attention.std(1, correction=0, keepdim=True).clamp(min=1e-12)
    normalised = (attention - attention.mean(1, keepdim=True)) / std
    padded = F.pad(normalised, (_MEDIAN_FILTER_WIDTH // 2,) * 2, mode="replicate")
    smooth = padded.unfold(-1, _MEDIAN_FILTER_WIDTH, 1).median(-1).values.mean(0)
    return [start * POSITION / RATE for start in dynamic_time_warp(smooth.double().cpu().numpy())]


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
    """Group tokens into words with times, attaching punctuation to the adjacent word.

    `starts` has one more entry than `tokens`: the end of the last. `spaced` says whether the
    language puts spaces between words.
    """
    words: list[Word] = []
    for first, last, text in _character_groups(tokens, detokenize):
        fragment = Word(starts[first], starts[last], text)
        has_letters = any(map(str.isalnum, text))
        if not words:
            words.append(fragment)
        elif has_letters and not any(map(str.isalnum, words[-1].text)):
            words[-1] = fragment._replace(text=words[-1].text + text)
        elif text.startswith(" ") or (has_letters and not spaced and not text.isascii()):
            words.append(fragment)
        else:
            # Punctuation is aligned to the pause after a word, so it does not extend the word.
            end = fragment.end if has_letters else words[-1].end
            words[-1] = Word(words[-1].start, end, words[-1].text + text)
    return [word for word in words if word.text.strip()]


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
