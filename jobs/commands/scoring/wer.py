"""Word errors against a kept field, as jiwer counts them."""

import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import jiwer
import numpy as np
import numpy.typing as npt

Counts = npt.NDArray[np.int64]

_Z = 1.96


@dataclass(frozen=True)
class Words:
    raw: bool = False
    """Case and punctuation count."""

    def normal(self, text: str | None) -> str:
        text = unicodedata.normalize("NFC", text or "")
        return " ".join((text if self.raw else text.lower().translate(_punctuation())).split())

    def errors(
        self, said: Sequence[str | None], heard: Sequence[str | None]
    ) -> tuple[Counts, Counts]:
        """For each row, its errors and the words of its reference."""
        references, texts = list(map(self.normal, said)), list(map(self.normal, heard))
        words = np.array([text.count(" ") + bool(text) for text in references], np.int64)
        errors = np.zeros_like(words)
        if rows := [row for row, text in enumerate(texts) if text != references[row]]:
            split = jiwer.ReduceToListOfListOfWords()
            pairs = [references[row] for row in rows], [texts[row] for row in rows]
            errors[rows] = [
                sum(
                    max(one.ref_end_idx - one.ref_start_idx, one.hyp_end_idx - one.hyp_start_idx)
                    for one in chunks
                    if one.type != "equal"
                )
                for chunks in jiwer.process_words(*pairs, split, split).alignments
            ]
        return errors, words

    def differences(self, said: str | None, heard: str | None) -> Iterator[tuple[str, str]]:
        """Stretches of words, each as `same`, `lost` or `added`."""
        split = jiwer.ReduceToListOfListOfWords()
        found = jiwer.process_words(self.normal(said), self.normal(heard), split, split)
        for one in found.alignments[0]:
            old = " ".join(found.references[0][one.ref_start_idx : one.ref_end_idx])
            new = " ".join(found.hypotheses[0][one.hyp_start_idx : one.hyp_end_idx])
            stretches = [("same", old)] if one.type == "equal" else [("lost", old), ("added", new)]
            yield from (stretch for stretch in stretches if stretch[1])


class Ratio:
    """A sum over a sum, such as errors over words, with the rows as the independent samples."""

    def __init__(self) -> None:
        self.rows, self._sums, self._products = 0, np.zeros(2), np.zeros((2, 2))

    def add(self, above: Counts, below: Counts) -> None:
        both = np.stack([above, below]).astype(np.float64)
        self.rows += len(above)
        self._sums += both.sum(axis=1)
        self._products += both @ both.T

    @property
    def value(self) -> float | None:
        return float(self._sums[0] / self._sums[1]) if self._sums[1] else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """At 95%, by the delta method."""
        if (value := self.value) is None or self.rows < 2:
            return None
        weights = np.array([1, -value])
        squares = max(weights @ self._products @ weights, 0) * self.rows / (self.rows - 1)
        margin = float(_Z * np.sqrt(squares) / self._sums[1])
        return value - margin, value + margin


@cache
def _punctuation() -> dict[int, None]:
    codes = range(sys.maxunicode + 1)
    return dict.fromkeys(code for code in codes if unicodedata.category(chr(code))[0] == "P")
