"""What every speech model is given, and what it answers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from shardwork.inference.audio.recording import Samples

WRITTEN_WITHOUT_SPACES = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})


class Asked(NamedTuple):
    """What a job asks of a speech model."""

    fast: bool = False
    language: str | None = None
    timed: bool = False
    words: bool = False
    translate: bool = False
    prompt: str | None = None


class Voice:
    """The language of one track, as its windows are heard in order.

    A ring tone or music at the start must not decide it, or what follows would be translated. So
    each window may have its own, and an unsure one keeps the last that was sure.
    """

    def __init__(self, given: str | None) -> None:
        self.given = given
        self._last_sure: str | None = None

    def choose(self, likeliest: str, sure: bool) -> str:
        if sure:
            self._last_sure = likeliest
        return self.given or self._last_sure or likeliest


class Window(NamedTuple):
    samples: Samples
    voice: Voice


class Word(NamedTuple):
    start: float
    end: float
    text: str
    """With the space before it, if it has one."""


class Heard(NamedTuple):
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

    def __call__(self, batch: Sequence[Window]) -> list[Heard]: ...
