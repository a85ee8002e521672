"""What every speech model is given, and what it answers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from shardwork.inference.media.audio.recording import Samples

WRITTEN_WITHOUT_SPACES = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})


class Asked(NamedTuple):
    """What a job asks of a speech model."""

    fast: bool = False
    language: str | None = None
    timed: bool = False
    words: bool = False
    translate: bool = False
    prompt: str | None = None


class LanguageTracker:
    """The language of one track, window by window.

    A ring tone or music at the start must not decide it, or what follows would be translated. So
    each window may have its own, and an unsure one keeps the last that was sure.
    """

    def __init__(self, given: str | None) -> None:
        self.given = given
        self._sure: dict[int, str] = {}

    def choose(self, offset: int, likeliest: str, sure: bool) -> str:
        """A window may be heard again, and then too only earlier ones count."""
        self._sure.pop(offset, None)
        if sure:
            self._sure[offset] = likeliest
        last = max((earlier for earlier in self._sure if earlier <= offset), default=offset)
        return self.given or self._sure.get(last, likeliest)


class Window(NamedTuple):
    samples: Samples
    voice: LanguageTracker
    offset: int = 0
    """Its first sample, among those of its track that are heard."""


class Word(NamedTuple):
    start: float
    end: float
    text: str
    """With the space before it, if it has one."""


class Hypothesis(NamedTuple):
    text: str
    language: str | None
    sure: bool = True
    """Of the language."""
    derailed: bool = False
    """The model ran out of room, or was stopped in a loop."""
    confidence: float | None = None
    words: Sequence[Word] | None = None
    """In seconds from the window's start, where times are asked for and the model has them."""


class Recognizer(Protocol):
    window: int
    """The most samples in one window."""

    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]: ...
