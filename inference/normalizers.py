"""The ways in which texts are normalized before their words are compared."""

import sys
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Literal

Normalizer = Literal["basic", "english", "none"]

DESCRIPTIONS: dict[Normalizer, str] = {
    "basic": "in lower case and without punctuation",
    "english": "after Whisper's English normalizer",
    "none": "as they are",
}


def normalize(text: str | None, normalizer: Normalizer) -> str:
    """The text's words, with one space between them."""
    text = unicodedata.normalize("NFC", text or "")
    if normalizer == "basic":
        text = text.lower().translate(_punctuation())
    elif normalizer == "english":
        text = _english()(text)
    return " ".join(text.split())


@cache
def _english() -> Callable[[str], str]:
    from whisper_normalizer.english import EnglishTextNormalizer

    normalizer: Callable[[str], str] = EnglishTextNormalizer()
    return normalizer


@cache
def _punctuation() -> dict[int, None]:
    """A `str.translate` table that deletes all Unicode punctuation."""
    codes = range(sys.maxunicode + 1)
    return dict.fromkeys(code for code in codes if unicodedata.category(chr(code))[0] == "P")
